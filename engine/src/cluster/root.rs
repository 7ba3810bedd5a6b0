//! The address at which a job is coordinated.

use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::time::Duration;

use socket2::{Domain, Socket, Type};

use crate::error::{Error, ErrorKind, Result};

pub(crate) fn resolve(root: &str) -> Result<Vec<SocketAddr>> {
    let unusable = |why| {
        Error::new(ErrorKind::Config, format!("root {root:?} is not a usable host:port: {why}"))
    };
    Ok(root.to_socket_addrs().map_err(unusable)?.collect())
}

/// Listens at `root`.
pub(crate) fn listen(root: &str) -> Result<TcpListener> {
    let mut failure = io::Error::from(io::ErrorKind::AddrNotAvailable);
    for address in resolve(root)? {
        match bind(address) {
            Ok(listener) => return Ok(listener),
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                let message = format!(
                    "cannot listen at {address}: the port is in use; choose another with root (ROWIRE_ROOT)"
                );
                return Err(Error::new(ErrorKind::Config, message));
            }
            Err(error) => failure = error,
        }
    }
    Err(Error::io(
        format!("listen at root {root}, which must be an address of server 0's host"),
        failure,
    ))
}

/// A listener that a restarted job can have again at once, with room for a whole job's calls.
pub(crate) fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    socket.listen(4096)?;
    Ok(socket.into())
}

/// A connection on which no read or write takes longer than `timeout`.
pub(super) fn dial(address: SocketAddr, timeout: Duration) -> io::Result<TcpStream> {
    let socket = TcpStream::connect_timeout(&address, timeout)?;
    // Calling a free port of one's own host can reach the calling socket itself.
    if socket.local_addr()? == address {
        socket2::SockRef::from(&socket).set_linger(Some(Duration::ZERO))?;
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    prepare(&socket, timeout)?;
    Ok(socket)
}

pub(super) fn prepare(socket: &TcpStream, timeout: Duration) -> io::Result<()> {
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(timeout))?;
    socket.set_write_timeout(Some(timeout))
}
