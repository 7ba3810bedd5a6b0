//! An observer's connections: both ends of a call for the roll, or for a server's samples.

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::exporter::Exporter;
use crate::config::{Config, HostPort, Root};
use crate::error::{Error, ErrorKind, Result, bail};
use crate::net::handshake::{self, Hello};
use crate::net::{address_exchange, socket, wire};
use crate::node::coordinator_thread::CoordinatorHandle;
use crate::node::lane_thread::LaneHandle;
use crate::protocol::report::{MemberReport, MemberRole, MemberState};
use crate::protocol::sample::{JobSnapshot, Samples};

/// What an observer sees of one process. Its methods block only the thread that calls them.
#[derive(Clone)]
pub(crate) struct StatusSource {
    pub(crate) hub: Option<CoordinatorHandle>,
    pub(crate) nonce: u64,
    pub(crate) lanes: Vec<LaneHandle>,
}

impl StatusSource {
    pub fn roll(&self, timeouts: Duration) -> Result<JobSnapshot> {
        let Some(hub) = &self.hub else {
            bail!(
                Config,
                "this process does not coordinate a job; root must be the address of server 0, or of the scheduler"
            );
        };
        let Ok(mut roll) = hub.call_roll().recv_timeout(timeouts) else {
            bail!(Timeout, "its process answers, but its coordinator does not");
        };
        if self.lanes.is_empty() {
            let (role, state) = (MemberRole::Scheduler, MemberState::Running);
            roll.report
                .members
                .insert(0, MemberReport { role, rank: None, address: None, state, why: None });
        }
        Ok(roll)
    }

    pub fn samples(&self, timeouts: Duration) -> Samples {
        let (asked, began): (Vec<_>, _) =
            (self.lanes.iter().map(LaneHandle::sample).collect(), Instant::now());
        let left = || timeouts.saturating_sub(began.elapsed());
        asked.into_iter().map(|answer| answer.recv_timeout(left()).ok()).collect()
    }

    /// Answers a [`Hello::Status`].
    pub(crate) fn show(
        &self,
        socket: &TcpStream,
        server: Option<u64>,
        timeouts: Duration,
    ) -> io::Result<()> {
        let timeouts = timeouts.min(Duration::from_secs(60));
        match server {
            None => reply(socket, self.roll(timeouts)),
            Some(nonce) if nonce == self.nonce => reply(socket, Ok(self.samples(timeouts))),
            Some(_) => reply::<()>(
                socket,
                Err(Error::new(ErrorKind::Closed, "another process has its address")),
            ),
        }
    }

    /// Serves metrics if `config` asks for them, so many ports above the one that it gives.
    pub(crate) fn export(self, config: &Config, offset: u32) -> Result<Option<Exporter>> {
        let Some(HostPort { host, port, setting }) = config.metrics_address()? else {
            return Ok(None);
        };
        let Ok(port) = u16::try_from(if port == 0 { 0 } else { u32::from(port) + offset }) else {
            bail!(
                Config,
                "this process serves metrics at port {port} + {offset}, which is past 65535; lower {setting}"
            );
        };
        let bound = socket::resolve(&host, port).and_then(|addresses| {
            let none = Err(io::ErrorKind::AddrNotAvailable.into());
            addresses.into_iter().fold(none, |bound, at| bound.or_else(|_| socket::bind(at)))
        });
        match bound {
            Ok(listener) => Exporter::start(listener, self).map(Some),
            Err(error) => bail!(
                Config,
                "cannot serve metrics at {}: {error}; choose another address with {setting}, to \
                 whose port each server adds its id",
                HostPort { host, port, setting }
            ),
        }
    }
}

/// The answer to a hello is short, so what was asked for follows it.
fn reply<T: Serialize>(socket: &TcpStream, answer: Result<T>) -> io::Result<()> {
    handshake::answer(socket, &answer.as_ref().map(drop).map_err(Error::clone))?;
    answer.map_or(Ok(()), |answer| wire::send(socket, &answer))
}

/// Asks the coordinator at `root`, once.
pub(crate) fn roll(root: &Root, config: &Config, timeout: Duration) -> Result<JobSnapshot> {
    let call = || {
        let (addresses, job) = match root {
            Root::Address(HostPort { host, port, .. }) => {
                let found = socket::resolve(host, *port);
                (found.map_err(|error| Error::io("find the host", error))?, None)
            }
            Root::Invitation(invitation) => (invitation.addresses.clone(), Some(invitation.job)),
            Root::AddressExchange(board) => match address_exchange::read(board)? {
                Some(invitation) => (invitation.addresses, Some(invitation.job)),
                None => bail!(Closed, "no address is posted"),
            },
        };
        let (remote, roll): (_, JobSnapshot) = call_any(&addresses, None, config, timeout)?;
        if job.is_some_and(|job| roll.report.job != format!("{job:016x}")) {
            bail!(Closed, "the job has ended, and another has its address");
        }
        Ok((remote, roll))
    };
    let (remote, mut roll) =
        call().map_err(|error| error.within(format!("no job answers at {root}")))?;
    roll.report.root = remote.to_string();
    for address in roll.servers.values_mut().flat_map(|(_, addresses)| addresses) {
        if address.ip().is_unspecified() {
            address.set_ip(remote.ip());
        }
    }
    for member in &mut roll.report.members {
        match (member.role, member.rank.and_then(|id| roll.servers.get(&id)?.1.first())) {
            (MemberRole::Scheduler, _) => member.address = Some(remote.to_string()),
            (MemberRole::Server, Some(address)) => member.address = Some(address.to_string()),
            _ => {}
        }
    }
    Ok(roll)
}

/// Asks the server that has `nonce`, once.
pub(crate) fn samples(
    nonce: u64,
    addresses: &[SocketAddr],
    config: &Config,
    timeout: Duration,
) -> Result<Samples> {
    call_any(addresses, Some(nonce), config, timeout).map(|(_, samples)| samples)
}

/// Calls the addresses of one process side by side, and takes the first answer within `timeout`.
fn call_any<T: DeserializeOwned + Send + 'static>(
    addresses: &[SocketAddr],
    server: Option<u64>,
    config: &Config,
    timeout: Duration,
) -> Result<(SocketAddr, T)> {
    let ((report, reports), began) = (mpsc::channel(), Instant::now());
    for address in addresses.iter().copied().map(socket::callable) {
        let (report, config) = (report.clone(), config.clone());
        let call = move || -> io::Result<Result<T>> {
            // The socket's limit is the later one, and only ends this thread.
            let socket = socket::dial(address, timeout.saturating_mul(2))?;
            // A process has time left to say that one of its threads is silent.
            let hello = Hello::Status { server, timeouts: timeout / 2 };
            match handshake::call::<()>(&socket, &hello, config.token.as_ref())? {
                Ok(()) => wire::receive(&socket, wire::LONG).map(Ok),
                Err(refusal) => Ok(Err(refusal)),
            }
        };
        crate::os::spawn("call", move || report.send((address, call())).ok())?;
    }
    let mut failure = Error::new(ErrorKind::Closed, "it has no address");
    for _ in addresses {
        match reports.recv_timeout(timeout.saturating_sub(began.elapsed())) {
            Ok((address, Ok(Ok(answer)))) => return Ok((address, answer)),
            Ok((_, Ok(Err(refusal)))) => failure = refusal,
            // A refusal says more than a dead end.
            _ if failure.kind() != ErrorKind::Closed => {}
            Ok((_, Err(error))) => failure = Error::new(ErrorKind::Closed, error.to_string()),
            Err(_) => bail!(Timeout, "it was silent for {timeout:?}"),
        }
    }
    Err(failure)
}
