//! A worker's calls to servers: for links, and for the memory of slices on the same host.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rowire_transport::shm::{self, ShmLink};
use rowire_transport::tcp::TcpLink;
use rowire_transport::{Budget, Link, Reader};

use super::handshake::{self, Hello};
use super::line::Line;
use super::socket;
use crate::api::LinkInfo;
use crate::config::{Config, Transport};
use crate::error::{Error, Peer, Result, Role, bail};
use crate::protocol::channel::Channel;
use crate::protocol::control::{Endpoint, Seat};
use crate::protocol::placement::Home;
use crate::protocol::table::TableInfo;
use crate::worker::route::Route;

/// A smaller slice is not worth a file and a mapping: its values fit in one answer.
pub(super) const SMALLEST_MAPPED: usize = 128 << 10;

pub(crate) struct Dialer {
    servers: Vec<Endpoint>,
    seat: Option<Seat>,
    transport: Transport,
    timeout: Duration,
    budget: Budget,
}

impl Dialer {
    pub fn new(
        mut servers: Vec<Endpoint>,
        line: &Line,
        seat: Option<Seat>,
        config: &Config,
    ) -> Dialer {
        for address in servers.iter_mut().flat_map(|server| &mut server.addresses) {
            if address.ip().is_unspecified() {
                address.set_ip(line.remote.ip());
            }
        }
        let budget = Budget::new(super::RING_BUDGET);
        Dialer { servers, seat, transport: config.transport, timeout: config.peer_timeout, budget }
    }

    /// Opens a link to a lane, on the fastest transport that is allowed and works.
    pub fn link(&self, home: Home) -> Result<(Route, LinkInfo)> {
        let server = &self.servers[home.server as usize];
        let Some(&address) = server.addresses.iter().cycle().nth(home.lane as usize) else {
            bail!(Io, "server {} has no address", home.server);
        };
        let peer = Peer { role: Role::Server, rank: home.server, address: address.to_string() };
        let lanes = self.servers.iter().map(|server| server.lanes as usize).sum();
        let grant = self
            .budget
            .grant(lanes, usize::MAX)
            .map_err(|error| Error::io("open a link", error))?;
        let hello = Hello::Link {
            server: server.nonce,
            lane: home.lane,
            seat: self.seat,
            ring: grant.ring() as u64,
        };
        let (link, transport, why) = match (
            self.transport,
            (self.transport != Transport::Tcp).then(|| self.call_unix(server)),
        ) {
            (_, Some(Ok(socket))) => {
                (link_shm(socket, &hello), Transport::Shm, "the server is on this host".to_owned())
            }
            (Transport::Shm, Some(Err(error))) => {
                bail!(Config, "transport is shm, but {peer} {}", no_shm(&error))
            }
            (_, unix) => {
                let why = unix.and_then(Result::err).map_or("transport is tcp".into(), |error| {
                    format!("the server {}", no_shm(&error))
                });
                (self.link_tcp(address, &hello), Transport::Tcp, why)
            }
        };
        let link =
            link.map_err(|error| Error::lost(&peer, format_args!("cannot be reached: {error}")))?;
        let channel = Channel::new(link.map_err(|refusal| refusal.within(&peer))?);
        let info = LinkInfo {
            server: home.server,
            address: peer.address.clone(),
            transport,
            nic: None,
            gpudirect: false,
            why,
        };
        Ok((Route::new(channel, peer, Some(grant)), info))
    }

    fn link_tcp(&self, address: SocketAddr, hello: &Hello) -> io::Result<Result<Box<dyn Link>>> {
        let socket = socket::dial(address, self.timeout)?;
        match handshake::call::<u64>(&socket, hello)? {
            Ok(ring) => Ok(Ok(Box::new(TcpLink::new(socket, checked(ring)?)?))),
            Err(refusal) => Ok(Err(refusal)),
        }
    }

    fn call_unix(&self, server: &Endpoint) -> io::Result<UnixStream> {
        let socket = shm::connect(&handshake::socket_name(server.nonce))?;
        socket.set_read_timeout(Some(self.timeout))?;
        socket.set_write_timeout(Some(self.timeout))?;
        Ok(socket)
    }

    /// Maps a slice of a server that is reached by shared memory. Without it, the lane is asked.
    pub fn map(&self, table: &TableInfo, slice: usize) -> Option<Reader> {
        let server = &self.servers[table.placement.homes()[slice].server as usize];
        let len = table.slice_len(slice) * table.spec.dtype.size();
        let hello = Hello::Map { server: server.nonce, table: table.id, slice: slice as u32 };
        let map = || -> io::Result<Option<Reader>> {
            let socket = self.call_unix(server)?;
            let offered = handshake::call::<bool>(&socket, &hello)?.unwrap_or(false);
            offered.then(|| Reader::map(shm::receive_file(&socket)?.as_fd(), len)).transpose()
        };
        let mapped = (len >= SMALLEST_MAPPED).then(map)?;
        mapped
            .inspect_err(|error| {
                tracing::debug!("cannot map a slice of {}: {error}", table.spec.key)
            })
            .ok()?
    }
}

fn link_shm(socket: UnixStream, hello: &Hello) -> io::Result<Result<Box<dyn Link>>> {
    match handshake::call::<u64>(&socket, hello)? {
        Ok(ring) => Ok(Ok(Box::new(ShmLink::accept(socket, checked(ring)?)?))),
        Err(refusal) => Ok(Err(refusal)),
    }
}

fn checked(ring: u64) -> io::Result<usize> {
    let fits = (4 << 10..=Budget::LARGEST_RING as u64).contains(&ring) && ring.is_power_of_two();
    fits.then_some(ring as usize)
        .ok_or_else(|| crate::protocol::violation("rings of an impossible size"))
}

/// Completes a sentence about a server whose Unix socket could not be called.
fn no_shm(error: &io::Error) -> String {
    match error.kind() {
        io::ErrorKind::ConnectionRefused => "is on another host, or offers no shared memory".into(),
        _ => format!("cannot share memory with us: {error}"),
    }
}
