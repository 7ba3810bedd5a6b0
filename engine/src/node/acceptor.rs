//! A process's listeners: each new connection is greeted, and led to the hub or to a lane.

use std::collections::HashMap;
use std::io::ErrorKind::{PermissionDenied, QuotaExceeded, Unsupported};
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use rowire_transport::shm::{self, ShmLink};
use rowire_transport::tcp::TcpLink;
use rowire_transport::{Budget, Doorbell, Grant, Link, Sleep};
use socket2::{SockAddr, Socket};

use super::coordinator_thread::CoordinatorHandle;
use super::lane_thread::{LaneCommand, LaneHandle};
use super::status::inquiry::StatusSource;
use crate::config::{Config, Token};
use crate::error::{Error, ErrorKind, Result, bail};
use crate::lock;
use crate::net::fabric::Fabric;
use crate::net::greeting::Greeting;
use crate::net::handshake::{self, Hello};
use crate::net::heartbeat::Heartbeat;
use crate::net::pending_handshakes::{PendingHandshake, PendingHandshakes};
use crate::os::files;
use crate::protocol::channel::Channel;
use crate::protocol::control::RoundMember;
use crate::protocol::limits::MOST_WORKERS;
use crate::protocol::sample::Caller;
use crate::protocol::table::TableId;
use crate::protocol::transport::Transport;

/// Strangers must not fill the log.
const BETWEEN_WARNINGS: Duration = Duration::from_secs(10);

/// What is behind a door.
pub(super) struct AcceptorRoutes {
    hub: Option<CoordinatorHandle>,
    pub nonce: u64,
    pub lanes: Vec<LaneHandle>,
    /// The files of the slices that workers on this host may map.
    pub files: Mutex<HashMap<(TableId, u32), Arc<OwnedFd>>>,
    pulse: Heartbeat,
    budget: Budget,
    /// A scheduler has none.
    pub fabric: Option<Fabric>,
    /// About how many links each lane will have.
    links: AtomicUsize,
    transport: Transport,
    deterministic: bool,
    peer_timeout: Duration,
    token: Option<Token>,
    /// When a refusal was last logged.
    warned: Mutex<Option<Instant>>,
}

/// Dropping it closes the listeners.
pub(super) struct Acceptor {
    closing: Arc<Doorbell>,
    thread: Option<JoinHandle<()>>,
}

impl Acceptor {
    pub fn open(tcp: Vec<TcpListener>, rooms: Arc<AcceptorRoutes>) -> Result<Acceptor> {
        let mut addresses = tcp.iter().filter_map(|listener| listener.local_addr().ok());
        if let (None, Some(at)) = (&rooms.token, addresses.find(|at| !at.ip().is_loopback())) {
            let wide = if at.ip().is_unspecified() { " (every interface)" } else { "" };
            tracing::warn!(
                "listening at {at}{wide} without a token, so whoever reaches it can join the job; \
                 set token (ROWIRE_TOKEN)"
            );
        }
        let unix = rooms
            .transport
            .allows(Transport::Shm)
            .then(|| shm::listen(&handshake::socket_name(rooms.nonce)));
        let prepare = || {
            let unix = unix.transpose()?.map(Socket::from);
            let listeners = Vec::from_iter(tcp.into_iter().map(Socket::from).chain(unix));
            listeners.iter().try_for_each(|listener| listener.set_nonblocking(true))?;
            Ok((listeners, Arc::new(Doorbell::new()?)))
        };
        let (listeners, closing) = prepare().map_err(|error| Error::io("listen", error))?;
        let bell = closing.clone();
        let thread = crate::os::spawn("door", move || {
            let lobby = PendingHandshakes::new(rooms.peer_timeout);
            keep(&listeners, &bell, &lobby, &rooms);
            lobby.clear();
            // Closing would not do: a child that is being spawned has the listeners too.
            listeners.iter().for_each(|listener| _ = listener.shutdown(Shutdown::Both));
        })?;
        Ok(Acceptor { closing, thread: Some(thread) })
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        self.closing.ring();
        self.thread.take().map(JoinHandle::join);
    }
}

/// Accepts connections until `closing` rings.
fn keep(
    listeners: &[Socket],
    closing: &Doorbell,
    lobby: &Arc<PendingHandshakes>,
    rooms: &Arc<AcceptorRoutes>,
) {
    let knocks = listeners.iter().map(|at| (Some(at), Sleep::until_readable(at.as_fd())));
    let sleeps: Vec<_> = knocks.chain([(None, closing.sleep())]).collect();
    loop {
        let mut knocks = Vec::new();
        let slept = rowire_transport::sleep(sleeps.iter().copied(), lobby.expire(), |knock| {
            knocks.push(knock)
        });
        let mut trouble = slept.err();
        for knock in knocks {
            let Some(listener) = knock else { return };
            if !lobby.make_room() {
                std::thread::sleep(Duration::from_millis(2));
                continue;
            }
            let accepted = listener.accept().and_then(|caller| usher(rooms, lobby, caller));
            trouble = trouble
                .or(accepted.err().filter(|error| error.kind() != io::ErrorKind::WouldBlock));
        }
        if let Some(error) = trouble {
            rooms.warn(format_args!("cannot accept a connection: {error}"));
            std::thread::sleep(Duration::from_millis(200));
        }
    }
}

/// Each connection gets a thread, so that a slow or foreign one costs nobody else anything.
fn usher(
    rooms: &Arc<AcceptorRoutes>,
    lobby: &Arc<PendingHandshakes>,
    caller: (Socket, SockAddr),
) -> io::Result<()> {
    let (rooms, socket, from) = (rooms.clone(), Arc::new(caller.0), caller.1.as_socket());
    let ticket = lobby.enter(socket.clone());
    let usher = move || {
        let taken = match rooms.hear(socket, ticket, from.is_none()) {
            Ok((socket, hello)) if from.is_none() => rooms.take_unix(socket.into(), hello),
            Ok((socket, hello)) => rooms.take_tcp(socket.into(), hello),
            // These are Rowire's own processes, which somebody has set up wrongly.
            Err(error)
                if matches!(error.kind(), PermissionDenied | Unsupported | QuotaExceeded) =>
            {
                let from =
                    from.map_or("this host".into(), |from| from.ip().to_canonical().to_string());
                return rooms.warn(format_args!("refused a call from {from}: {error}"));
            }
            Err(error) => Err(error),
        };
        taken.unwrap_or_else(|error| tracing::debug!("dropped a connection: {error}"))
    };
    crate::os::spawn("usher", usher).map(drop).map_err(io::Error::other)
}

impl AcceptorRoutes {
    pub fn new(
        hub: Option<CoordinatorHandle>,
        lanes: Vec<LaneHandle>,
        fabric: Option<Fabric>,
        config: &Config,
    ) -> Result<Arc<AcceptorRoutes>> {
        Ok(Arc::new(AcceptorRoutes {
            hub,
            nonce: crate::os::nonce()?,
            links: 1.into(),
            lanes,
            fabric,
            files: Mutex::default(),
            pulse: Heartbeat::spawn(config)?,
            budget: Budget::new(super::RING_BUDGET),
            transport: config.transport,
            deterministic: config.deterministic,
            peer_timeout: config.peer_timeout,
            token: config.token.clone(),
            warned: Mutex::default(),
        }))
    }

    /// Plans the rings and the files for so many workers.
    pub fn expect(&self, workers: u32) {
        self.links.store(workers.max(1) as usize, Relaxed);
        // Lines, heartbeats and links, with as many again for a worker that embeds this server.
        files::allow(u64::from(workers) * (6 + 2 * self.lanes.len() as u64));
    }

    fn warn(&self, what: std::fmt::Arguments<'_>) {
        let mut warned = lock(&self.warned);
        if warned.is_none_or(|warned| warned.elapsed() >= BETWEEN_WARNINGS) {
            *warned = Some(Instant::now());
            drop(warned);
            tracing::warn!("{what}");
        }
    }

    /// Takes a caller through the lobby, and returns what it wants.
    fn hear(
        &self,
        socket: Arc<Socket>,
        ticket: PendingHandshake,
        unix: bool,
    ) -> io::Result<(Socket, Hello)> {
        rowire_transport::keep_from_children(&*socket);
        if unix {
            shm::check_user(&*socket)?;
        }
        let job = self.hub.as_ref().map(CoordinatorHandle::job);
        let greeting = Greeting::exchange(&*socket, self.token.as_ref(), job)?;
        ticket.greeted();
        let hello = handshake::take_call(&*socket, greeting)?;
        drop(ticket);
        let socket = Arc::into_inner(socket).ok_or(io::ErrorKind::TimedOut)?;
        // Nobody announces guests.
        files::allow_more(&socket);
        // Heartbeats belong to a connection that has been let in.
        if !matches!(hello, Hello::Heartbeat { .. })
            && let Err(error) = files::check_spare(&socket)
        {
            handshake::answer::<()>(
                &socket,
                &Err(Error::new(ErrorKind::Config, error.to_string())),
            )?;
            return Err(error);
        }
        Ok((socket, hello))
    }

    fn take_tcp(&self, socket: TcpStream, hello: Hello) -> io::Result<()> {
        crate::net::socket::prepare(&socket, self.peer_timeout)?;
        match (hello, &self.hub) {
            (Hello::Control { job }, Some(hub)) => hub.admit(socket, job),
            (Hello::Heartbeat { to, member: Some(member) }, Some(hub)) if hub.is_job(to) => {
                handshake::answer(&socket, &Ok(()))
                    .map(|()| self.pulse.watch(socket, hub.obituary(member)))
            }
            // It is the worker that judges, and the coordinator that judges the worker.
            (Hello::Heartbeat { to, member: None }, _) if to == self.nonce => {
                handshake::answer(&socket, &Ok(())).map(|()| self.pulse.answer(socket))
            }
            (hello @ Hello::Link { lane, verbs: true, .. }, _) => {
                self.link(socket, hello, Transport::Verbs, |socket, ring| {
                    self.connect_nic(socket, lane, ring)
                })
            }
            (Hello::Status { server, timeouts }, _) => {
                self.window().show(&socket, server, timeouts)
            }
            (hello, _) => self.link(socket, hello, Transport::Tcp, |socket, ring| {
                Ok(Box::new(TcpLink::new(socket, ring)?))
            }),
        }
    }

    pub fn window(&self) -> StatusSource {
        StatusSource { hub: self.hub.clone(), nonce: self.nonce, lanes: self.lanes.clone() }
    }

    fn connect_nic(&self, socket: TcpStream, lane: u32, ring: usize) -> io::Result<Box<dyn Link>> {
        let rail = self.fabric.as_ref().and_then(|fabric| Some((fabric, fabric.rail(lane)?)));
        let (fabric, rail) = rail.ok_or(io::ErrorKind::Unsupported)?;
        // This thread ends with the handshake, and allocates the lane's rings before that.
        fabric.affinity(lane).inspect(|affinity| affinity.bind_thread());
        fabric.connect(socket, rail, (lane, self.links.load(Relaxed)), ring)
    }

    fn take_unix(&self, socket: UnixStream, hello: Hello) -> io::Result<()> {
        socket.set_read_timeout(Some(self.peer_timeout))?;
        socket.set_write_timeout(Some(self.peer_timeout))?;
        match hello {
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
        let (lane, round_member, grant) = admitted.map_err(io::Error::other)?;
        let channel = Channel::new(make(socket, grant.ring())?);
        lane.send(LaneCommand::Connect {
            channel,
            round_member,
            grant,
            caller: Caller { rank, transport },
        });
        Ok(())
    }

    fn admit(
        &self,
        hello: Hello,
        transport: Transport,
    ) -> Result<(&LaneHandle, Option<RoundMember>, Grant)> {
        let Hello::Link { server, lane, round_member, ring, .. } = hello else {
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
        if round_member.is_some_and(|round_member| {
            round_member.rank >= round_member.workers || round_member.workers > MOST_WORKERS
        }) {
            bail!(Io, "no job has the seat {round_member:?}");
        }
        let round_member = round_member.map(|round_member| RoundMember {
            ordered: round_member.ordered || self.deterministic,
            ..round_member
        });
        let grant = self
            .budget
            .grant(self.links.load(Relaxed) * self.lanes.len(), ring as usize)
            .map_err(|error| Error::io("open a link", error))?;
        Ok((lane, round_member, grant))
    }
}
