//! A process's listeners: each new connection is greeted, and led to the hub or to a lane.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use rowire_transport::shm::{self, ShmLink};
use rowire_transport::tcp::TcpLink;
use rowire_transport::{Budget, Doorbell, Grant, Link, Sleep};

use super::fabric::Fabric;
use super::handshake::{self, Hello};
use super::hub::Entrance;
use super::inquiry::Window;
use super::pulse::Pulse;
use crate::config::{Config, Transport};
use crate::error::{Error, Result, bail};
use crate::lock;
use crate::protocol::channel::Channel;
use crate::protocol::control::Seat;
use crate::protocol::table::TableId;
use crate::server::thread::{Command, LaneHandle};
use crate::status::sample::Caller;

/// What is behind a door.
pub(super) struct Rooms {
    hub: Option<Entrance>,
    pub nonce: u64,
    pub lanes: Vec<LaneHandle>,
    /// The files of the slices that workers on this host may map.
    pub files: Mutex<HashMap<(TableId, u32), Arc<OwnedFd>>>,
    pulse: Pulse,
    budget: Budget,
    /// A scheduler has none.
    pub fabric: Option<Fabric>,
    /// About how many links each lane will have.
    links: usize,
    transport: Transport,
    deterministic: bool,
    peer_timeout: Duration,
}

/// Dropping it closes the listeners.
pub(super) struct Door {
    closing: Arc<Doorbell>,
    thread: Option<JoinHandle<()>>,
}

impl Door {
    pub fn open(tcp: Vec<TcpListener>, rooms: Arc<Rooms>) -> Result<Door> {
        let unix = rooms
            .transport
            .allows(Transport::Shm)
            .then(|| shm::listen(&handshake::socket_name(rooms.nonce)));
        let prepare = || {
            let unix = unix.transpose()?;
            tcp.iter().try_for_each(|listener| listener.set_nonblocking(true))?;
            unix.iter().try_for_each(|listener| listener.set_nonblocking(true))?;
            Ok((unix, Arc::new(Doorbell::new()?)))
        };
        let (unix, closing) = prepare().map_err(|error| Error::io("listen", error))?;
        let bell = closing.clone();
        let thread = super::spawn("door", move || {
            keep(&tcp, unix.as_ref(), &bell, &rooms);
            // Closing would not do: a child that is being spawned has the listeners too.
            let listeners = tcp.iter().map(AsFd::as_fd).chain(unix.iter().map(AsFd::as_fd));
            listeners.for_each(|listener| {
                _ = rustix::net::shutdown(listener, rustix::net::Shutdown::Both)
            });
        })?;
        Ok(Door { closing, thread: Some(thread) })
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        self.closing.ring();
        self.thread.take().map(JoinHandle::join);
    }
}

#[derive(Clone, Copy)]
enum Knock<'a> {
    Tcp(&'a TcpListener),
    Unix(&'a UnixListener),
    Closing,
}

fn keep(tcp: &[TcpListener], unix: Option<&UnixListener>, closing: &Doorbell, rooms: &Arc<Rooms>) {
    let sleeps =
        tcp.iter().map(|listener| (Knock::Tcp(listener), Sleep::until_readable(listener.as_fd())));
    let sleeps = sleeps.chain(
        unix.map(|listener| (Knock::Unix(listener), Sleep::until_readable(listener.as_fd()))),
    );
    let sleeps: Vec<_> = sleeps.chain([(Knock::Closing, closing.sleep())]).collect();
    loop {
        let mut knocks = Vec::new();
        let slept =
            rowire_transport::sleep(sleeps.iter().copied(), None, |knock| knocks.push(knock));
        let mut trouble = slept.err();
        for knock in knocks {
            let accepted = match knock {
                Knock::Tcp(listener) => {
                    listener.accept().and_then(|(socket, _)| usher(rooms, socket, Rooms::take_tcp))
                }
                Knock::Unix(listener) => {
                    listener.accept().and_then(|(socket, _)| usher(rooms, socket, Rooms::take_unix))
                }
                Knock::Closing => return,
            };
            trouble = trouble
                .or(accepted.err().filter(|error| error.kind() != io::ErrorKind::WouldBlock));
        }
        if let Some(error) = trouble {
            tracing::warn!("cannot accept a connection: {error}");
            std::thread::sleep(Duration::from_millis(200));
        }
    }
}

/// Each connection gets a thread, so that a slow or foreign one costs nobody else anything.
fn usher<S: Send + 'static>(
    rooms: &Arc<Rooms>,
    socket: S,
    take: fn(&Rooms, S) -> io::Result<()>,
) -> io::Result<()> {
    let rooms = rooms.clone();
    let usher = move || {
        take(&rooms, socket)
            .unwrap_or_else(|error| tracing::debug!("dropped a connection: {error}"))
    };
    super::spawn("usher", usher).map(drop).map_err(io::Error::other)
}

impl Rooms {
    pub fn new(
        hub: Option<Entrance>,
        lanes: Vec<LaneHandle>,
        fabric: Option<Fabric>,
        workers: Option<u32>,
        config: &Config,
    ) -> Result<Arc<Rooms>> {
        Ok(Arc::new(Rooms {
            hub,
            nonce: super::nonce()?,
            links: workers.unwrap_or(0).max(1) as usize,
            lanes,
            fabric,
            files: Mutex::default(),
            pulse: Pulse::spawn(config.peer_timeout)?,
            budget: Budget::new(super::RING_BUDGET),
            transport: config.transport,
            deterministic: config.deterministic,
            peer_timeout: config.peer_timeout,
        }))
    }

    fn take_tcp(&self, socket: TcpStream) -> io::Result<()> {
        super::socket::prepare(&socket, self.peer_timeout)?;
        match (handshake::take_call(&socket)?, &self.hub) {
            (Hello::Control { job }, Some(hub)) => hub.admit(socket, job),
            (Hello::Pulse { to, member: Some(member) }, Some(hub)) if hub.is_job(to) => {
                handshake::answer(&socket, &Ok(()))
                    .map(|()| self.pulse.watch(socket, hub.obituary(member)))
            }
            // It is the worker that judges, and the coordinator that judges the worker.
            (Hello::Pulse { to, member: None }, _) if to == self.nonce => {
                handshake::answer(&socket, &Ok(())).map(|()| self.pulse.watch(socket, drop))
            }
            (hello @ Hello::Link { lane, verbs: true, .. }, _) => {
                self.link(socket, hello, Transport::Verbs, |socket, ring| {
                    self.connect_nic(socket, lane, ring)
                })
            }
            (Hello::Status { server, patience }, _) => {
                self.window().show(&socket, server, patience)
            }
            (hello, _) => self.link(socket, hello, Transport::Tcp, |socket, ring| {
                Ok(Box::new(TcpLink::new(socket, ring)?))
            }),
        }
    }

    pub fn window(&self) -> Window {
        Window { hub: self.hub.clone(), nonce: self.nonce, lanes: self.lanes.clone() }
    }

    fn connect_nic(&self, socket: TcpStream, lane: u32, ring: usize) -> io::Result<Box<dyn Link>> {
        let rail = self.fabric.as_ref().and_then(|fabric| Some((fabric, fabric.rail(lane)?)));
        let (fabric, rail) = rail.ok_or(io::ErrorKind::Unsupported)?;
        // This thread ends with the handshake, and allocates the lane's rings before that.
        fabric.affinity(lane).inspect(|affinity| affinity.bind_thread());
        fabric.connect(socket, rail, (lane, self.links), ring)
    }

    fn take_unix(&self, socket: UnixStream) -> io::Result<()> {
        rowire_transport::keep_from_children(&socket);
        shm::check_user(&socket)?;
        socket.set_read_timeout(Some(self.peer_timeout))?;
        socket.set_write_timeout(Some(self.peer_timeout))?;
        match handshake::take_call(&socket)? {
            Hello::Map { server, table, slice } if server == self.nonce => {
                let file = lock(&self.files).get(&(table, slice)).cloned();
                handshake::answer(&socket, &Ok(file.is_some()))?;
                file.map_or(Ok(()), |file| shm::send_file(&socket, file.as_fd()))
            }
            hello => self.link(socket, hello, Transport::Shm, |socket, ring| {
                Ok(Box::new(ShmLink::offer(socket, ring)?))
            }),
        }
    }

    fn link<S: Read + Write>(
        &self,
        mut socket: S,
        hello: Hello,
        transport: Transport,
        make: impl FnOnce(S, usize) -> io::Result<Box<dyn Link>>,
    ) -> io::Result<()> {
        let rank = if let Hello::Link { rank, .. } = hello { rank } else { None };
        let admitted = self.admit(hello, transport);
        handshake::answer(
            &mut socket,
            &admitted.as_ref().map(|(.., grant)| grant.ring() as u64).map_err(Error::clone),
        )?;
        let (lane, seat, grant) = admitted.map_err(io::Error::other)?;
        let channel = Channel::new(make(socket, grant.ring())?);
        lane.send(Command::Connect { channel, seat, grant, caller: Caller { rank, transport } });
        Ok(())
    }

    fn admit(
        &self,
        hello: Hello,
        transport: Transport,
    ) -> Result<(&LaneHandle, Option<Seat>, Grant)> {
        let Hello::Link { server, lane, seat, ring, .. } = hello else {
            bail!(
                Config,
                "this process does not coordinate a job; root must be the address of server 0, or of the scheduler"
            );
        };
        let Some(lane) = self.lanes.get(lane as usize).filter(|_| server == self.nonce) else {
            bail!(Closed, "the job has ended, and another has its address");
        };
        if !self.transport.allows(transport) {
            bail!(Config, "the server's transport is {}, not {transport}", self.transport);
        }
        if seat.is_some_and(|seat| seat.rank >= seat.workers || seat.workers > 1 << 16) {
            bail!(Io, "no job has the seat {seat:?}");
        }
        let seat = seat.map(|seat| Seat { ordered: seat.ordered || self.deterministic, ..seat });
        let grant = self
            .budget
            .grant(self.links * self.lanes.len(), ring as usize)
            .map_err(|error| Error::io("open a link", error))?;
        Ok((lane, seat, grant))
    }
}
