//! Heartbeats, on connections and a thread of their own.
//!
//! The thread takes no interpreter's lock, writes no log, and never waits for a socket. So a process
//! has a pulse whatever its other threads do, unless it is stopped, dead or cut off.

use std::fmt;
use std::io;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::time::{Duration, Instant};

use rowire_transport::{Doorbell, Sleep};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};

use super::handshake::{self, Hello};
use super::socket;
use crate::config::{Config, Token};
use crate::error::{Error, Result};

/// Each end asks at its own pace, and answers the other, so their timeouts need not agree.
const PING: u8 = 0;
const PONG: u8 = 1;
/// Pings in one `peer_timeout`. A peer is given up one short of that, to leave time for the news.
const BEATS: u32 = 8;

/// Dropping it closes its connections.
pub(crate) struct Heartbeat {
    watches: Option<Sender<WatchedPeer>>,
    doorbell: Arc<Doorbell>,
    timeout: Duration,
    token: Option<Token>,
}

/// Completes a sentence about a peer that has no pulse.
pub(crate) struct Silence(Duration);

struct WatchedPeer {
    /// `None` once it has closed. The peer's other connections then tell more, and sooner.
    socket: Option<TcpStream>,
    /// Counted and not timed: a job that is suspended as a whole has missed nothing when it resumes.
    missed: u32,
    /// `None` if it only answers, for as long as the socket is open.
    silent: Option<Box<dyn FnOnce(Silence) + Send>>,
}

impl Heartbeat {
    pub fn spawn(config: &Config) -> Result<Heartbeat> {
        let (timeout, token) = (config.peer_timeout, config.token.clone());
        let doorbell =
            Arc::new(Doorbell::new().map_err(|error| Error::io("make an eventfd", error))?);
        let ((watches, inbox), bell) = (mpsc::channel(), doorbell.clone());
        crate::os::spawn("pulse", move || beat(&inbox, &bell, timeout))?;
        Ok(Heartbeat { watches: Some(watches), doorbell, timeout, token })
    }

    /// Exchanges heartbeats on `socket`, and calls `silent`, which must not block, when they stop.
    pub fn watch(&self, socket: TcpStream, silent: impl FnOnce(Silence) + Send + 'static) {
        self.add(WatchedPeer { socket: Some(socket), missed: 0, silent: Some(Box::new(silent)) });
    }

    /// Answers the heartbeats on `socket`, and leaves the judging to others.
    pub fn answer(&self, socket: TcpStream) {
        self.add(WatchedPeer { socket: Some(socket), missed: 0, silent: None });
    }

    fn add(&self, watch: WatchedPeer) {
        self.watches.as_ref().map(|watches| watches.send(watch));
        self.doorbell.ring();
    }

    /// Opens a connection to watch, with a [`Hello::Heartbeat`].
    pub(crate) fn call(
        &self,
        address: SocketAddr,
        hello: &Hello,
        silent: impl FnOnce(Silence) + Send + 'static,
    ) -> io::Result<()> {
        let socket = socket::dial(address, self.timeout)?;
        handshake::call::<()>(&socket, hello, self.token.as_ref())?.map_err(io::Error::other)?;
        self.watch(socket, silent);
        Ok(())
    }
}

impl Drop for Heartbeat {
    fn drop(&mut self) {
        self.watches = None;
        self.doorbell.ring();
    }
}

fn beat(inbox: &Receiver<WatchedPeer>, doorbell: &Doorbell, timeout: Duration) {
    let (mut watches, mut last_beat) = (Vec::<WatchedPeer>::new(), Instant::now());
    loop {
        let open = watches.iter().enumerate().filter_map(|(index, watch)| {
            Some((Some(index), Sleep::until_readable(watch.socket.as_ref()?.as_fd())))
        });
        let (left, mut heard) = ((timeout / BEATS).saturating_sub(last_beat.elapsed()), Vec::new());
        let sleeps = open.chain([(None, doorbell.sleep())]);
        rowire_transport::sleep(sleeps, Some(left), |index| heard.extend(index)).ok();
        heard.into_iter().for_each(|index| watches[index].listen());
        if last_beat.elapsed() >= timeout / BEATS {
            last_beat = Instant::now();
            let lost = watches.extract_if(.., |watch| !watch.ping());
            lost.filter_map(|watch| watch.silent).for_each(|silent| silent(Silence(timeout)));
        }
        doorbell.silence();
        loop {
            match inbox.try_recv() {
                Ok(watch) => watches.push(watch),
                Err(TryRecvError::Empty) => break,
                Err(TryRecvError::Disconnected) => return,
            }
        }
    }
}

impl WatchedPeer {
    fn listen(&mut self) {
        let (Some(socket), mut bytes) = (&self.socket, [PONG; 64]) else { return };
        match net::recv(socket, &mut bytes, RecvFlags::DONTWAIT) {
            Ok((1.., _)) => self.missed = 0,
            Err(Errno::AGAIN | Errno::INTR) => {}
            Ok(_) | Err(_) => self.socket = None,
        }
        if bytes.contains(&PING) {
            self.send(PONG);
        }
    }

    /// Says whether the peer is still waited for.
    fn ping(&mut self) -> bool {
        if self.silent.is_none() {
            return self.socket.is_some();
        }
        self.send(PING);
        self.missed += 1;
        self.missed < BEATS - 1
    }

    /// A socket that is full or broken shows as silence.
    fn send(&self, byte: u8) {
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        self.socket.as_ref().map(|socket| net::send(socket, &[byte], flags));
    }
}

impl fmt::Display for Silence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "is stopped or cut off: it was silent for about {:?} (the peer_timeout setting)",
            self.0
        )
    }
}
