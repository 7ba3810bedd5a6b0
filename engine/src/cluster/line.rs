//! A member's connection to the coordinator.

use std::io;
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::os::fd::AsFd;
use std::sync::Arc;

use rowire_transport::Sleep;

use super::handshake::{self, Hello};
use super::{root, wire};
use crate::config::{Config, Patience, Wait};
use crate::error::{Error, Peer, Result, bail};
use crate::protocol::control::{Join, Notice, Request, Welcome};
use crate::protocol::coordinator::job_ended;
use crate::worker::driver::Control;

#[derive(Clone)]
pub(crate) struct Line {
    socket: Arc<TcpStream>,
    coordinator: Peer,
    /// The two ends.
    pub local: SocketAddr,
    pub remote: SocketAddr,
}

impl Line {
    /// Calls `root` until it answers: processes may start in any order.
    pub fn open(root: &str, config: &Config) -> Result<Line> {
        let mut wait = config.patience.begin();
        loop {
            let mut failure = io::Error::from(io::ErrorKind::AddrNotAvailable);
            for address in root::resolve(root)? {
                match Line::try_open(address, config) {
                    Ok(line) => return line,
                    Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                        return Err(Error::io(format!("join the job at {root}"), error));
                    }
                    Err(error) => failure = error,
                }
            }
            if config.job.is_some() {
                bail!(Closed, "the job has ended: nothing answers at {root} ({failure})");
            }
            let finding = format!(
                "no job answers at {root} ({failure}): it has not started, or it has ended"
            );
            std::thread::sleep(wait.until_next_check());
            if wait.check().map_err(|error| error.within(&finding))? {
                tracing::warn!("still waiting: {finding}");
            }
        }
    }

    /// Calls once. The outer error is the connection's, and the inner one a refusal.
    pub fn try_open(remote: SocketAddr, config: &Config) -> io::Result<Result<Line>> {
        let socket = root::dial(remote, config.peer_timeout)?;
        let (role, local) = (handshake::call(&socket, &Hello::Control)?, socket.local_addr()?);
        socket.set_read_timeout(None)?;
        let coordinator = |role| Peer { role, rank: 0, address: remote.to_string() };
        Ok(role.map(|role| Line {
            socket: Arc::new(socket),
            coordinator: coordinator(role),
            local,
            remote,
        }))
    }

    /// Joins the job, and waits to be let in.
    pub fn join(&mut self, join: Join, patience: &Patience) -> Result<Welcome> {
        self.send(Request::Join(join));
        let (mut wait, mut finding) =
            (patience.begin(), format!("joining the job at {}", self.remote));
        loop {
            match self.next(&mut wait).map_err(|error| error.within(&finding))? {
                None => self.send(Request::Who),
                Some(Notice::Welcome(welcome)) => return Ok(welcome),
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
    pub fn next(&self, wait: &mut Wait<'_>) -> Result<Option<Notice>> {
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
            Notice::Ended(Err(Error::lost(&self.coordinator, format_args!("is gone: {error}"))))
        };
        wire::receive(&*self.socket, wire::LONG).unwrap_or_else(lost)
    }

    /// Makes [`Line::receive`] return, and leaves the way open for a last request.
    pub fn stop_listening(&self) {
        self.socket.shutdown(Shutdown::Read).ok();
    }
}

impl Control for Line {
    fn send(&mut self, request: Request) {
        if wire::send(&*self.socket, &request).is_err() {
            self.hang_up();
        }
    }

    fn hang_up(&mut self) {
        self.socket.shutdown(Shutdown::Both).ok();
    }
}
