//! A run between two hosts. The one that listens starts the servers for the one that connects.
//!
//! They share one TCP connection, on which each request has one answer, as a line of JSON. A request
//! holds only numbers: it cannot name a program, a file or an address.

use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use rustix::rand::{GetRandomFlags, getrandom};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use socket2::{SockRef, TcpKeepalive};

use super::message::{Task, send};
use super::{Cluster, Job, Launcher};
use crate::nics::Nics;
use crate::perftest::{self, Writes};
use crate::{Error, Medium, Result};

const GREETING: &str = concat!("rowire bench ", env!("CARGO_PKG_VERSION"));
/// How long the other host has to start listening, and either has to greet.
const PATIENCE: Duration = Duration::from_secs(10);
const LONGEST_LINE: u64 = 64 << 10;
/// More servers than `--servers` takes.
const TOO_MANY: u32 = 1025;

/// Each has a `Result<_, String>` for its answer.
#[derive(Debug, Serialize, Deserialize)]
enum Request {
    /// Give the [`Nics`] of the servers.
    Nics,
    /// Start servers in place of any others, and give their root and their token.
    Serve(Cluster, Medium),
    /// Wait for the servers to end, and give their peak memory.
    Finish,
    /// Start `ib_write_bw` on the NIC of this lane, and give its port.
    Write(usize, Writes),
}

/// The host that listens, as the one that connects sees it.
#[derive(Debug)]
pub struct Remote {
    stream: TcpStream,
    address: SocketAddr,
}

impl Remote {
    /// Calls the `host:port` of a [`listen`], whose answers may each take `timeout`.
    pub fn connect(address: &str, timeout: Duration) -> Result<Remote> {
        let (stream, reached) =
            call(&resolve(address)?, PATIENCE.min(timeout)).map_err(|error| {
                Error::Child(format!(
                    "cannot connect to {address}: {error}; start `rowire bench --listen` there"
                ))
            })?;
        greet(&stream, PATIENCE.min(timeout))
            .and_then(|()| stream.set_read_timeout(Some(timeout)))
            .map_err(Error::io(format!("run with {address}")))?;
        Ok(Remote { stream, address: reached })
    }

    pub(super) fn nics(&self) -> Result<Nics, String> {
        self.ask(&Request::Nics)
    }

    pub(super) fn serve(&self, cluster: Cluster, medium: Medium) -> Result<(SocketAddr, String)> {
        self.ask(&Request::Serve(cluster, medium)).map_err(Error::Child)
    }

    pub(super) fn finish(&self) -> Result<Option<usize>> {
        self.ask(&Request::Finish).map_err(Error::Child)
    }

    pub(super) fn write(&self, lane: usize, writes: Writes) -> Result<SocketAddr, String> {
        self.ask(&Request::Write(lane, writes)).map(|port| SocketAddr::new(self.address.ip(), port))
    }

    fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T, String> {
        match send(&self.stream, request).and_then(|()| receive(&self.stream)) {
            Ok(Ok(answer)) => Ok(answer),
            Ok::<Result<T, String>, _>(Err(why)) => Err(format!("on {}: {why}", self.address.ip())),
            Err(error) => Err(format!("no answer from {}: {error}", self.address)),
        }
    }
}

/// Waits at a `host:port` for one run from another host, and is its servers' side. Port 0 picks a
/// free one, which is printed.
pub fn listen(address: &str, launcher: &Launcher) -> Result<()> {
    if launcher.nic.is_some() {
        launcher.nics().map_err(Error::Verbs)?;
    }
    let listening = TcpListener::bind(&*resolve(address)?)
        .and_then(|listener| Ok((listener.local_addr()?, listener)));
    let (address, listener) = listening.map_err(Error::io(format!("listen at {address}")))?;
    crate::report::print(&format!("Listening at {address} for one `rowire bench --connect`."))?;
    let (stream, caller) = loop {
        let (stream, caller) = listener.accept().map_err(Error::io("accept a connection"))?;
        match greet(&stream, PATIENCE) {
            Ok(()) => break (stream, caller),
            Err(error) => tracing::warn!("ignoring a call from {caller}: {error}"),
        }
    };
    drop(listener);
    answer(&stream, launcher).map_err(Error::io(format!("serve the run of {caller}")))
}

/// Answers requests until the caller hangs up. Whatever still runs then is killed.
fn answer(stream: &TcpStream, launcher: &Launcher) -> io::Result<()> {
    // A job may take any time, so only the kernel can tell that the caller's host has gone.
    stream.set_read_timeout(None)?;
    SockRef::from(stream).set_tcp_keepalive(&TcpKeepalive::new().with_time(PATIENCE))?;
    let host = stream.local_addr()?.ip().to_canonical();
    let (mut job, mut writer): (Option<Job>, _) = (None, None);
    loop {
        let request = match receive(stream) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(()),
            request => request?,
        };
        drop(writer.take());
        match request {
            Request::Nics => send(stream, &Nics::find(launcher.nic.as_deref())),
            Request::Serve(Cluster { servers: 0 | TOO_MANY.., .. }, _) => {
                Err(io::Error::other("it asks for no servers, or for too many"))
            }
            Request::Serve(cluster, medium) => {
                drop(job.take());
                let token = new_token()?;
                let started =
                    launcher.start_servers(host, cluster, medium, Task::Idle, Some(token.clone()));
                let root = started.map(|(servers, assignment)| {
                    job = Some(servers);
                    (assignment.root, token)
                });
                send(stream, &root.map_err(|error| error.to_string()))
            }
            Request::Finish => {
                let peak = job.take().map_or(Ok(None), |job| job.finish(drop));
                send(stream, &peak.map_err(|error| error.to_string()))
            }
            Request::Write(lane, writes) => {
                let port = Nics::find(launcher.nic.as_deref()).and_then(|nics| {
                    let rail = nics.rails.get(lane).ok_or("a NIC has gone")?;
                    let (end, port) = perftest::listen(rail, writes, launcher.timeout)?;
                    writer = Some(end);
                    Ok(port)
                });
                send(stream, &port)
            }
        }?;
    }
}

/// The two hosts may have different users' keys.
fn new_token() -> io::Result<String> {
    let mut bytes = [0; 32];
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))?;
    Ok(bytes.iter().map(|byte| format!("{byte:02x}")).collect())
}

fn resolve(address: &str) -> Result<Vec<SocketAddr>> {
    let found = address.to_socket_addrs().map(Iterator::collect);
    found.map_err(|error| Error::Invalid(format!("cannot use {address:?} as HOST:PORT: {error}")))
}

/// Tries again while the call is refused, so that the two hosts may be started together.
fn call(addresses: &[SocketAddr], patience: Duration) -> io::Result<(TcpStream, SocketAddr)> {
    let (start, mut failure) = (Instant::now(), io::Error::from(ErrorKind::AddrNotAvailable));
    while start.elapsed() < patience {
        for address in addresses {
            match TcpStream::connect_timeout(address, patience) {
                Ok(stream) => return Ok((stream, *address)),
                Err(error) => failure = error,
            }
        }
        std::thread::sleep(Duration::from_millis(100));
    }
    Err(failure)
}

/// Both sides speak first, so each learns the other's version.
fn greet(stream: &TcpStream, patience: Duration) -> io::Result<()> {
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(patience))?;
    send(stream, &GREETING)?;
    match receive::<String>(stream) {
        Ok(theirs) if theirs == GREETING => Ok(()),
        Ok(theirs) => Err(io::Error::other(format!("it is {theirs:?}, and this is {GREETING:?}"))),
        Err(error) => Err(io::Error::other(format!("it does not greet as {GREETING}: {error}"))),
    }
}

/// Takes one line and no more, since a request may follow right behind a greeting.
fn receive<T: DeserializeOwned>(stream: &TcpStream) -> io::Result<T> {
    let mut line = Vec::new();
    match BufReader::with_capacity(1, stream.take(LONGEST_LINE)).read_until(b'\n', &mut line) {
        Ok(0) => Err(io::Error::new(ErrorKind::UnexpectedEof, "it hung up")),
        Ok(_) => Ok(serde_json::from_slice(&line)?),
        Err(error) if error.kind() == ErrorKind::WouldBlock => {
            Err(io::Error::new(ErrorKind::TimedOut, "it is silent"))
        }
        Err(error) => Err(error),
    }
}
