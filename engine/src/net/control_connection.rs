//! A member's connection to the coordinator.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Shutdown, SocketAddr, TcpStream};
use std::os::fd::AsFd;
use std::sync::{Arc, OnceLock};

use rowire_transport::Sleep;

use super::handshake::{self, Hello, Introduction};
use super::heartbeat::Heartbeat;
use super::{socket, wire};
use crate::config::{Config, Invitation};
use crate::error::{Error, ErrorKind, Peer, Result, bail, job_ended};
use crate::os::timeouts::{Timeouts, WaitTimer};
use crate::protocol::control::{Control, Join, JoinAs, Notice, Request, Welcome};

#[derive(Clone)]
pub(crate) struct ControlConnection {
    socket: Arc<TcpStream>,
    coordinator: Peer,
    /// Why the socket was shut, if the coordinator fell silent.
    silence: Arc<OnceLock<Error>>,
    pub(crate) pulse: Arc<Heartbeat>,
    pub remote: SocketAddr,
    /// Where the job's other members can reach this host. Unspecified means "where they reach the
    /// coordinator", which is all that is known on its host if it listens everywhere.
    pub routed: IpAddr,
    /// The coordinator's, with the address that worked for us first.
    pub invitation: Invitation,
}

impl ControlConnection {
    /// Calls `remote` once, for `job` or for any. [`ErrorKind::Closed`] means that it is not there,
    /// and another kind that something else is.
    pub(crate) fn call(
        remote: SocketAddr,
        job: Option<u64>,
        config: &Config,
    ) -> Result<ControlConnection> {
        let (remote, timeout) = (socket::callable(remote), config.peer_timeout);
        let call = || {
            let socket = socket::dial(remote, timeout)?;
            let answer = handshake::call(&socket, &Hello::Control { job }, config.token.as_ref())?;
            socket.set_read_timeout(None)?;
            Ok((answer, socket.local_addr()?.ip(), socket))
        };
        let (answer, local, socket) = call().map_err(|error: io::Error| match error.kind() {
            io::ErrorKind::InvalidData | io::ErrorKind::Unsupported => {
                Error::io(format!("join the job at {remote}"), error)
            }
            _ => Error::new(ErrorKind::Closed, error.to_string()),
        })?;
        let answer = answer.map_err(|refusal| match refusal.kind() {
            ErrorKind::Closed => refusal,
            _ => refusal.within(format_args!("cannot join the job at {remote}")),
        });
        let Introduction { role, mut invitation, everywhere, member } = answer?;
        invitation.addresses.retain(|&address| address != remote);
        invitation.addresses.insert(0, remote);
        let beside = everywhere && (local.is_loopback() || local == remote.ip());
        let line = ControlConnection {
            socket: Arc::new(socket),
            coordinator: Peer { role, rank: 0, address: remote.to_string() },
            silence: Arc::default(),
            pulse: Heartbeat::spawn(config)?.into(),
            remote,
            routed: if beside { Ipv4Addr::UNSPECIFIED.into() } else { local },
            invitation,
        };
        let ControlConnection { socket, coordinator, silence, .. } = line.clone();
        let hello = Hello::Heartbeat { to: line.invitation.job, member: Some(member) };
        let watched = line.pulse.call(remote, &hello, move |silent| {
            silence.get_or_init(|| Error::lost(&coordinator, silent));
            socket.shutdown(Shutdown::Both).ok();
        });
        watched.map(|()| line).map_err(|error| Error::new(ErrorKind::Closed, error.to_string()))
    }

    /// Joins the job, and waits to be let in.
    pub fn join(&mut self, join: Join, timeouts: &Timeouts) -> Result<Welcome> {
        let is_server = matches!(join.part, JoinAs::Server { .. });
        self.send(Request::Join(join));
        let (mut wait, mut finding) =
            (timeouts.begin(), format!("joining the job at {}", self.remote));
        loop {
            match self.next(&mut wait).map_err(|error| error.within(&finding))? {
                None => self.send(Request::Who),
                Some(Notice::Welcome(welcome)) => {
                    return welcome.check(is_server).map(|()| welcome);
                }
                Some(Notice::Missing(who)) => {
                    finding = format!("the job at {} waits for {who}", self.remote);
                    tracing::warn!("still waiting: {finding}");
                }
                Some(Notice::Ended(result)) => {
                    return Err(result.err().unwrap_or_else(job_ended).within(finding));
                }
                Some(other) => bail!(Io, "{} sent {other:?} before its welcome", self.coordinator),
            }
        }
    }

    /// The next notice, or `None` when `wait` is overdue.
    pub fn next(&self, wait: &mut WaitTimer<'_>) -> Result<Option<Notice>> {
        loop {
            let (sleep, mut readable) = (Sleep::until_readable(self.socket.as_fd()), false);
            let slept =
                rowire_transport::sleep([((), sleep)], Some(wait.until_next_check()), |()| {
                    readable = true
                });
            slept.map_err(|error| Error::io("wait for the coordinator", error))?;
            if readable {
                return Ok(Some(self.receive()));
            } else if wait.check()? {
                return Ok(None);
            }
        }
    }

    /// Blocks for the next notice. A broken connection is the end of the job.
    pub fn receive(&self) -> Notice {
        let lost = |error| {
            let gone = || Error::lost(&self.coordinator, format_args!("is gone: {error}"));
            Notice::Ended(Err(self.silence.get().cloned().unwrap_or_else(gone)))
        };
        wire::receive(&*self.socket, wire::LONG).unwrap_or_else(lost)
    }

    /// Makes [`ControlConnection::receive`] return, and leaves the way open for a last request.
    pub fn stop_listening(&self) {
        self.socket.shutdown(Shutdown::Read).ok();
    }
}

impl Control for ControlConnection {
    fn send(&mut self, request: Request) {
        if wire::send(&*self.socket, &request).is_err() {
            self.hang_up();
        }
    }

    fn hang_up(&mut self) {
        self.socket.shutdown(Shutdown::Both).ok();
    }
}
