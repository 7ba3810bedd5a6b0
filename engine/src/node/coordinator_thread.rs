//! The thread that runs the coordinator, and those that listen to its members.

use std::collections::{HashMap, HashSet};
use std::io::BufReader;
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::JoinHandle;

use crate::config::{Invitation, StartupPlan};
use crate::coordinator::Coordinator;
use crate::error::{Result, Role, bail, job_ended};
use crate::lock;
use crate::net::handshake::{self, Introduction};
use crate::net::heartbeat::Silence;
use crate::net::{interfaces, wire};
use crate::protocol::control::{Join, JoinAs, MemberId, Notice, Request};
use crate::protocol::sample::JobSnapshot;

/// The hub sits in the job as its first guest, and so is the first to hear of its end.
const HUB: MemberId = 0;

enum CoordinatorEvent {
    JobSnapshot(Sender<JobSnapshot>),
    Opened(MemberId, MemberConnection),
    Request(MemberId, Request),
    Closed(MemberId),
    Silent(MemberId, Silence),
    Stop,
}

/// Dropping it delivers what is still to be said, and closes every member's connection.
pub(super) struct CoordinatorThread {
    entrance: CoordinatorHandle,
    thread: Option<JoinHandle<()>>,
}

/// Leads new connections to a [`CoordinatorThread`].
#[derive(Clone)]
pub(super) struct CoordinatorHandle {
    introduction: Introduction,
    events: Sender<CoordinatorEvent>,
    members: Arc<AtomicU64>,
    ended: Arc<OnceLock<Result<()>>>,
    writing: Arc<Mutex<Writing>>,
}

/// A write to a member that is stopped may block, so its heartbeats' end must prevent or end that.
#[derive(Default)]
struct Writing {
    to: Option<(MemberId, Arc<TcpStream>)>,
    silent: HashSet<MemberId>,
}

impl CoordinatorThread {
    /// Starts the job of `plan`, in a process that is a `role` and listens at `address`.
    pub fn spawn(role: Role, plan: &StartupPlan, address: SocketAddr) -> Result<CoordinatorThread> {
        let (Some(workers), Some(servers @ 1..)) = (plan.workers, plan.servers) else {
            bail!(
                Config,
                "{role} 0 coordinates the job, so it needs workers, and servers of 1 or more"
            );
        };
        let (job, everywhere) = (crate::os::nonce()?, address.ip().is_unspecified());
        let ips = if everywhere { interfaces::all()? } else { vec![address.ip()] };
        let addresses = ips.into_iter().map(|ip| (ip, address.port()).into()).collect();
        let (events, inbox) = mpsc::channel();
        let entrance = CoordinatorHandle {
            introduction: Introduction {
                role,
                invitation: Invitation { job, addresses },
                everywhere,
                member: HUB,
            },
            events,
            members: Arc::new((HUB + 1).into()),
            ended: Arc::default(),
            writing: Arc::default(),
        };
        let (coordinator, CoordinatorHandle { ended, writing, .. }) =
            (Coordinator::new(job, workers, servers), entrance.clone());
        let thread =
            crate::os::spawn("hub", move || coordinate(coordinator, &inbox, &ended, &writing))?;
        Ok(CoordinatorThread { entrance, thread: Some(thread) })
    }

    pub fn invitation(&self) -> &Invitation {
        &self.entrance.introduction.invitation
    }

    /// How the job ended, if it has.
    pub fn ended(&self) -> Option<Result<()>> {
        self.entrance.ended.get().cloned()
    }

    pub fn entrance(&self) -> CoordinatorHandle {
        self.entrance.clone()
    }
}

impl Drop for CoordinatorThread {
    fn drop(&mut self) {
        self.entrance.events.send(CoordinatorEvent::Stop).ok();
        self.thread.take().map(JoinHandle::join);
    }
}

impl CoordinatorHandle {
    pub fn call_roll(&self) -> Receiver<JobSnapshot> {
        let (answer, roll) = mpsc::channel();
        self.events.send(CoordinatorEvent::JobSnapshot(answer)).ok();
        roll
    }

    /// Answers a caller that is looking for `job`, or for any. One that is turned away may be
    /// early for the next job at this address.
    pub fn admit(&self, socket: TcpStream, job: Option<u64>) -> std::io::Result<()> {
        let other = job.is_some_and(|job| !self.is_job(job));
        if other || self.ended.get().is_some() {
            return handshake::answer::<Introduction>(&socket, &Err(job_ended()));
        }
        let member = self.members.fetch_add(1, Relaxed);
        handshake::answer(&socket, &Ok(Introduction { member, ..self.introduction.clone() }))?;
        self.listen(member, socket)
    }

    pub fn job(&self) -> u64 {
        self.introduction.invitation.job
    }

    pub fn is_job(&self, job: u64) -> bool {
        job == self.introduction.invitation.job
    }

    /// What to do when a member's heartbeats stop.
    pub fn obituary(&self, member: MemberId) -> impl FnOnce(Silence) + Send + use<> {
        let CoordinatorHandle { events, writing, .. } = self.clone();
        move |silence| {
            let mut writing = lock(&writing);
            writing.silent.insert(member);
            events.send(CoordinatorEvent::Silent(member, silence)).ok();
            if let Some((_, socket)) = writing.to.as_ref().filter(|(to, _)| *to == member) {
                socket.shutdown(Shutdown::Both).ok();
            }
        }
    }

    /// Passes on a connection's requests until it closes.
    fn listen(&self, id: MemberId, socket: TcpStream) -> std::io::Result<()> {
        socket.set_read_timeout(None)?;
        let (peer, socket) = (socket.peer_addr()?, Arc::new(socket));
        let address = SocketAddr::new(peer.ip().to_canonical(), peer.port());
        let (mut event, mut reader) = (
            CoordinatorEvent::Opened(id, MemberConnection(socket.clone(), address.to_string())),
            BufReader::new(&*socket),
        );
        while self.events.send(event).is_ok() {
            match wire::receive(&mut reader, wire::LONG) {
                Ok(request) => event = CoordinatorEvent::Request(id, request),
                Err(_) => break,
            }
        }
        self.events.send(CoordinatorEvent::Closed(id)).ok();
        Ok(())
    }
}

/// Closes when dropped, even though its listener shares it.
struct MemberConnection(Arc<TcpStream>, String);

impl Drop for MemberConnection {
    fn drop(&mut self) {
        self.0.shutdown(Shutdown::Both).ok();
    }
}

fn coordinate(
    mut coordinator: Coordinator,
    inbox: &Receiver<CoordinatorEvent>,
    ended: &OnceLock<Result<()>>,
    writing: &Mutex<Writing>,
) {
    let guest = Join { workers: None, servers: None, part: JoinAs::Guest { job: None } };
    coordinator.handle(HUB, "the hub", Request::Join(guest));
    let mut connections = HashMap::new();
    for event in inbox {
        let mut given_up = None;
        match event {
            CoordinatorEvent::JobSnapshot(answer) => drop(answer.send(coordinator.roll(HUB))),
            CoordinatorEvent::Opened(id, connection) => drop(connections.insert(id, connection)),
            CoordinatorEvent::Request(id, request) => {
                if let Some(MemberConnection(_, address)) = connections.get(&id) {
                    coordinator.handle(id, address, request);
                }
            }
            CoordinatorEvent::Closed(id) => {
                connections.remove(&id);
                coordinator.disconnect(id);
            }
            CoordinatorEvent::Silent(id, silence) => {
                coordinator.expel(id, format_args!("{silence}"));
                given_up = Some(id);
            }
            CoordinatorEvent::Stop => break,
        }
        while let Some((id, notice)) = coordinator.poll() {
            if let (HUB, Notice::Ended(result)) = (id, &notice) {
                ended.get_or_init(|| result.clone());
            }
            // Its listener still passes on what the member said before it went, and then `Closed`.
            if let Some(MemberConnection(socket, _)) = connections.get(&id) {
                lock(writing).to = Some((id, socket.clone()));
                if lock(writing).silent.contains(&id) {
                    // It is told why in case it wakes up, but is not waited for.
                    socket.set_nonblocking(true).ok();
                }
                if wire::send(&**socket, &notice).is_err() {
                    socket.shutdown(Shutdown::Both).ok();
                }
                lock(writing).to = None;
            }
        }
        if let Some(id) = given_up {
            connections.remove(&id);
            lock(writing).silent.remove(&id);
        }
    }
}
