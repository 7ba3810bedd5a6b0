//! Heartbeats, on connections and a thread of their own.
//!
//! The thread takes no interpreter's lock, writes no log, and never waits for a socket. So a
//! process sends heartbeats whatever its other threads do, unless it is stopped, dead or cut off.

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
use crate::config::Token;
use crate::error::{Error, Result};

/// Each end asks at its own pace, and answers the other, so their timeouts need not agree.
const PING: u8 = 0;
const PONG: u8 = 1;
/// Pings in one `peer_timeout`. A peer is given up one short of that, to leave time to tell the
/// job.
const PINGS_PER_TIMEOUT: u32 = 8;

/// Dropping it closes its connections.
pub(crate) struct Heartbeat {
    peers: Option<Sender<WatchedPeer>>,
    doorbell: Arc<Doorbell>,
    timeout: Duration,
    token: Option<Token>,
}

/// Completes a sentence about a peer whose heartbeats have stopped.
pub(crate) struct Silence(Duration);

struct WatchedPeer {
    /// `None` once it has closed. The peer's other connections then tell more, and sooner.
    socket: Option<TcpStream>,
    /// Counted and not timed: a job that is suspended as a whole has missed nothing when it
    /// resumes.
    missed: u32,
    /// `None` if it only answers, for as long as the socket is open.
    on_silence: Option<Box<dyn FnOnce(Silence) + Send>>,
}

impl Heartbeat {
    pub fn spawn(timeout: Duration, token: Option<Token>) -> Result<Heartbeat> {
        let doorbell =
            Arc::new(Doorbell::new().map_err(|error| Error::io("make an eventfd", error))?);
        let (peers, inbox) = mpsc::channel();
        let thread_doorbell = doorbell.clone();
        crate::os::spawn("heartbeat", move || run(&inbox, &thread_doorbell, timeout))?;
        Ok(Heartbeat { peers: Some(peers), doorbell, timeout, token })
    }

    /// Exchanges heartbeats on `socket`, and calls `on_silence`, which must not block, when they
    /// stop.
    pub fn watch(&self, socket: TcpStream, on_silence: impl FnOnce(Silence) + Send + 'static) {
        self.add(WatchedPeer {
            socket: Some(socket),
            missed: 0,
            on_silence: Some(Box::new(on_silence)),
        });
    }

    /// Answers the heartbeats on `socket`, and does nothing if they stop.
    pub fn answer(&self, socket: TcpStream) {
        self.add(WatchedPeer { socket: Some(socket), missed: 0, on_silence: None });
    }

    fn add(&self, peer: WatchedPeer) {
        if let Some(peers) = &self.peers {
            peers.send(peer).ok();
        }
        self.doorbell.ring();
    }

    /// Opens a connection to watch, with a [`Hello::Heartbeat`].
    pub fn call(
        &self,
        address: SocketAddr,
        hello: &Hello,
        on_silence: impl FnOnce(Silence) + Send + 'static,
    ) -> io::Result<()> {
        let socket = socket::dial(address, self.timeout)?;
        handshake::call::<()>(&socket, hello, self.token.as_ref())?.map_err(io::Error::other)?;
        self.watch(socket, on_silence);
        Ok(())
    }
}

impl Drop for Heartbeat {
    fn drop(&mut self) {
        self.peers = None;
        self.doorbell.ring();
    }
}

fn run(inbox: &Receiver<WatchedPeer>, doorbell: &Doorbell, timeout: Duration) {
    let interval = timeout / PINGS_PER_TIMEOUT;
    let mut peers = Vec::<WatchedPeer>::new();
    let mut last_ping = Instant::now();
    loop {
        let sockets = peers.iter().enumerate().filter_map(|(index, peer)| {
            Some((Some(index), Sleep::until_readable(peer.socket.as_ref()?.as_fd())))
        });
        let sleeps = sockets.chain([(None, doorbell.sleep())]);
        let left = interval.saturating_sub(last_ping.elapsed());
        let mut readable = Vec::new();
        rowire_transport::sleep(sleeps, Some(left), |index| readable.extend(index)).ok();
        for index in readable {
            peers[index].receive();
        }
        if last_ping.elapsed() >= interval {
            last_ping = Instant::now();
            let lost = peers.extract_if(.., |peer| !peer.ping());
            for on_silence in lost.filter_map(|peer| peer.on_silence) {
                on_silence(Silence(timeout));
            }
        }
        doorbell.silence();
        loop {
            match inbox.try_recv() {
                Ok(peer) => peers.push(peer),
                Err(TryRecvError::Empty) => break,
                Err(TryRecvError::Disconnected) => return,
            }
        }
    }
}

impl WatchedPeer {
    fn receive(&mut self) {
        let Some(socket) = &self.socket else { return };
        let mut bytes = [PONG; 64];
        match net::recv(socket, &mut bytes, RecvFlags::DONTWAIT) {
            Ok((1.., _)) => self.missed = 0,
            Err(Errno::AGAIN | Errno::INTR) => {}
            Ok(_) | Err(_) => self.socket = None,
        }
        if bytes.contains(&PING) {
            self.send(PONG);
        }
    }

    /// Sends a ping, and says whether to keep the peer.
    fn ping(&mut self) -> bool {
        if self.on_silence.is_none() {
            return self.socket.is_some();
        }
        self.send(PING);
        self.missed += 1;
        self.missed < PINGS_PER_TIMEOUT - 1
    }

    /// A socket that is full or broken shows as silence.
    fn send(&self, byte: u8) {
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        if let Some(socket) = &self.socket {
            net::send(socket, &[byte], flags).ok();
        }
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
