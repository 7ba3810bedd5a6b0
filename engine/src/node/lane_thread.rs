//! The thread that runs a lane: it polls the links that are busy, and sleeps on the rest.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::time::{Duration, Instant};

use rowire_transport::{Doorbell, Grant, Spinner};
use smallvec::SmallVec;

use crate::error::Error;
use crate::protocol::channel::Channel;
use crate::protocol::control::RoundMember;
use crate::protocol::sample::{Caller, LinkSample, Sample};
use crate::server::lane::Lane;

/// While some links are busy, the others are looked at this often, and less often by so much for
/// each link, since a look costs time for each.
const GLANCE: Duration = Duration::from_micros(50);
const GLANCE_PER_LINK: Duration = Duration::from_micros(2);
/// Requests for a sample stop piling up here, before a lane that is stuck.
const MOST_INQUIRIES: usize = 256;

pub(crate) enum LaneCommand {
    Connect {
        channel: Channel,
        seat: Option<RoundMember>,
        grant: Grant,
        caller: Caller,
    },
    /// It holds a copy of [`LaneHandle::inquiries`] until it is answered.
    Sample(Sender<Sample>, Arc<()>),
    /// Runs on the lane's thread, between frames.
    Run(Box<dyn FnOnce(&mut Lane) + Send>),
    Stop,
}

/// Reaches a lane's thread.
#[derive(Clone)]
pub(crate) struct LaneHandle {
    commands: Sender<LaneCommand>,
    /// Its copies count the handles, and the requests for a sample that wait.
    inquiries: Arc<()>,
    doorbell: Arc<Doorbell>,
}

impl LaneHandle {
    /// Starts a thread for `lane`. It calls `failed` if it stops without being told to.
    pub fn spawn(
        lane: Lane,
        failed: impl FnOnce(Error) + Send + 'static,
    ) -> io::Result<(LaneHandle, std::thread::JoinHandle<()>)> {
        let ((commands, inbox), doorbell) = (mpsc::channel(), Arc::new(Doorbell::new()?));
        let mut thread = LaneThread {
            lane,
            links: Vec::new(),
            opened: 0,
            began: Instant::now(),
            inbox,
            doorbell: doorbell.clone(),
        };
        let run = move || match catch_unwind(AssertUnwindSafe(|| thread.run())) {
            Ok(Ok(())) => {}
            Ok(Err(error)) => failed(Error::io("wait for frames", error)),
            Err(panic) => failed(Error::panicked("a lane", &*panic)),
        };
        Ok((
            LaneHandle { commands, inquiries: Arc::default(), doorbell },
            std::thread::Builder::new().name("rowire-lane".into()).spawn(run)?,
        ))
    }

    /// Asks for the lane's counters, which it gives between two frames.
    pub fn sample(&self) -> Receiver<Sample> {
        let (answer, sample) = mpsc::channel();
        if Arc::strong_count(&self.inquiries) < MOST_INQUIRIES {
            self.send(LaneCommand::Sample(answer, self.inquiries.clone()));
        }
        sample
    }

    /// A lane that has stopped drops the command.
    pub fn send(&self, command: LaneCommand) {
        self.commands.send(command).ok();
        self.doorbell.ring();
    }
}

struct LaneLink {
    client: usize,
    /// Unlike `client`, never reused.
    number: u64,
    caller: Caller,
    channel: Channel,
    _grant: Grant,
    /// It is polled. Otherwise it is armed, and its descriptor wakes it.
    awake: bool,
    /// The glances since anything moved on it.
    quiet: u32,
}

struct LaneThread {
    lane: Lane,
    links: Vec<LaneLink>,
    /// How many links it has ever had.
    opened: u64,
    began: Instant,
    inbox: Receiver<LaneCommand>,
    doorbell: Arc<Doorbell>,
}

impl LaneThread {
    fn run(&mut self) -> io::Result<()> {
        let (mut spinner, mut glanced) = (Spinner::roaming(), Instant::now());
        for pass in (0..16).cycle() {
            let busy = self.serve();
            if busy {
                spinner.worked();
            }
            let drowsy = !busy && !spinner.spin();
            let pause = || GLANCE + GLANCE_PER_LINK * self.links.len() as u32;
            if drowsy || (busy || pass == 0) && glanced.elapsed() > pause() {
                if self.listen(drowsy)? && !self.obey() {
                    break;
                }
                glanced = Instant::now();
            }
        }
        Ok(())
    }

    /// Gives each waking link a turn, and says whether anything moved.
    fn serve(&mut self) -> bool {
        let (lane, mut busy) = (&mut self.lane, false);
        self.links.retain_mut(|link| {
            match link.awake.then(|| lane.serve(link.client, &mut link.channel)) {
                None | Some(Ok(false)) => true,
                Some(Ok(true)) => {
                    (busy, link.quiet) = (true, 0);
                    true
                }
                Some(Err(error)) => {
                    if error.kind() == io::ErrorKind::InvalidData {
                        tracing::warn!("dropping a link: {error}");
                    }
                    lane.disconnect(link.client);
                    false
                }
            }
        });
        if lane.take_broadcast() {
            self.links
                .iter_mut()
                .filter(|link| lane.has_notes(link.client))
                .for_each(LaneLink::wake);
        }
        busy
    }

    /// Arms the quiet links, or all if `drowsy`, and wakes those that have something. It blocks only
    /// if all are armed. Returns whether the doorbell rang.
    fn listen(&mut self, drowsy: bool) -> io::Result<bool> {
        let mut sleeps = SmallVec::<[_; 64]>::new();
        let [mut woken, mut stirred] = <[SmallVec<[usize; 64]>; 2]>::default();
        let count = self.links.len();
        for (index, link) in self.links.iter_mut().enumerate() {
            link.quiet = link.quiet.saturating_add(1);
            if drowsy || !link.awake || link.quiet > 8 {
                link.awake = false;
                match link.channel.arm(self.lane.is_listening(link.client)) {
                    Some(sleep) => sleeps.push((Some(index), sleep)),
                    None => woken.push(index),
                }
            }
        }
        let timeout = (!drowsy || sleeps.len() < count).then_some(Duration::ZERO);
        let mut rang = false;
        sleeps.push((None, self.doorbell.sleep()));
        rowire_transport::sleep(sleeps, timeout, |label| match label {
            Some(index) => stirred.push(index),
            None => rang = true,
        })?;
        woken.into_iter().for_each(|index| self.links[index].wake());
        for index in stirred {
            let link = &mut self.links[index];
            if link.channel.disarm() {
                (link.awake, link.quiet) = (true, 0);
            }
        }
        Ok(rang)
    }

    fn sample(&self) -> Sample {
        let links = self.links.iter().map(|link| {
            let nic = link.channel.nic().map(|nic| nic.name().to_owned());
            let traffic = self.lane.traffic(link.client);
            (link.number, LinkSample { caller: link.caller, nic, traffic })
        });
        Sample {
            age: self.began.elapsed(),
            links: links.collect(),
            slices: self.lane.sample_slices(),
        }
    }

    /// Carries out the commands that wait, and says whether to go on.
    fn obey(&mut self) -> bool {
        self.doorbell.silence();
        loop {
            match self.inbox.try_recv() {
                Ok(LaneCommand::Connect { channel, seat, grant, caller }) => {
                    let (client, number) = (self.lane.connect(seat), self.opened);
                    self.opened += 1;
                    self.links.push(LaneLink {
                        client,
                        number,
                        caller,
                        channel,
                        _grant: grant,
                        awake: true,
                        quiet: 0,
                    });
                }
                Ok(LaneCommand::Sample(answer, _counted)) => drop(answer.send(self.sample())),
                Ok(LaneCommand::Run(task)) => task(&mut self.lane),
                Ok(LaneCommand::Stop) | Err(TryRecvError::Disconnected) => return false,
                Err(TryRecvError::Empty) => return true,
            }
        }
    }
}

impl LaneLink {
    fn wake(&mut self) {
        if !std::mem::replace(&mut self.awake, true) {
            self.channel.disarm();
        }
        self.quiet = 0;
    }
}
