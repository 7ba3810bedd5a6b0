//! Running a job: at each turn, one thread steps or one message arrives.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use fastrand::Rng;
use rowire_kernels::{DType, Fill, Tensor};
use rowire_transport::device::Gpus;

use super::link::{self, Awake, Pipe};
use super::program::{Call, Job, Partition, Place, Step};
use crate::error::{Peer, Role};
use crate::lock;
use crate::protocol::channel::Channel;
use crate::protocol::control::{Endpoint, Join, Notice, Part, Purpose, Request, Seat};
use crate::protocol::coordinator::Coordinator;
use crate::protocol::placement::Home;
use crate::protocol::table::{Rule, Source, Spread, TableSpec};
use crate::server::build::build;
use crate::server::lane::Lane;
use crate::server::updater::Updaters;
use crate::worker::Ticket;
use crate::worker::loan::{Input, Loan, Output};
use crate::worker::op::{Action, Op};
use crate::worker::queue::{Queue, Remote, TableState};
use crate::worker::route::Route;
use crate::worker::scheduler::{Mail, Scheduler};

/// Runs the job to its end, and returns what each step pulled.
pub fn run(job: &Job, random: &mut Rng) -> BTreeMap<Place, Vec<i64>> {
    let mut cluster = Cluster::new(job);
    // Some actors are far slower than others, and which ones changes from seed to seed.
    let actors: Vec<Actor> = cluster.actors().collect();
    let weighted = actors.iter().flat_map(|&actor| vec![actor; [1, 4, 20][random.usize(..3)]]);
    let (weighted, mut idle): (Vec<Actor>, usize) = (weighted.collect(), 0);
    while !cluster.ended {
        let moved = cluster.turn(weighted[random.usize(..weighted.len())], random);
        idle = if moved { 0 } else { idle + 1 };
        if idle > 100 {
            assert!(actors.iter().any(|&actor| cluster.turn(actor, random)), "deadlock");
            idle = 0;
        }
    }
    let pulled = cluster.workers.into_iter().enumerate().flat_map(|(rank, worker)| {
        assert!(worker.unfinished.is_empty());
        worker.outputs.into_iter().map(move |(step, values)| ((rank, step), values))
    });
    pulled.collect()
}

#[derive(Clone, Copy)]
enum Actor {
    Worker(usize),
    Port(usize),
    Pipe(usize),
    /// The way to the coordinator and the way back, of a worker.
    Requests(usize),
    Notices(usize),
}

#[derive(Default)]
struct Worker {
    scheduler: Scheduler,
    awake: Awake,
    notices: VecDeque<Notice>,
    tables: Vec<Arc<TableState>>,
    /// Counts the inits, the program's steps and the close. A step's number is its ticket.
    next: usize,
    unfinished: BTreeSet<Ticket>,
    blocked_on: BTreeSet<Ticket>,
    inputs: Vec<Vec<i64>>,
    outputs: BTreeMap<usize, Vec<i64>>,
}

/// A lane's end of a link.
struct Port {
    lane: usize,
    client: usize,
    channel: Channel,
    awake: Awake,
}

struct Cluster<'a> {
    job: &'a Job,
    /// Workers are its first members, and servers follow.
    coordinator: Coordinator,
    workers: Vec<Worker>,
    homes: Vec<Home>,
    lanes: Vec<Lane>,
    ports: Vec<Port>,
    pipes: Vec<Arc<Mutex<Pipe>>>,
    ended: bool,
}

impl<'a> Cluster<'a> {
    fn new(job: &'a Job) -> Cluster<'a> {
        let (count, servers) = (job.programs.len() as u32, job.lanes.len() as u32);
        let homes: Vec<Home> = (0..servers)
            .flat_map(|server| {
                (0..job.lanes[server as usize]).map(move |lane| Home { server, lane })
            })
            .collect();
        let lanes = homes.iter().map(|_| Lane::new(Updaters::default(), false)).collect();
        let workers = (0..count)
            .map(|_| Worker { awake: Arc::new(true.into()), ..Worker::default() })
            .collect();
        let coordinator = Coordinator::new(0, count, servers);
        let mut cluster = Cluster {
            job,
            coordinator,
            workers,
            homes,
            lanes,
            ports: Vec::new(),
            pipes: Vec::new(),
            ended: false,
        };
        for (id, &lanes) in (0..).zip(&job.lanes) {
            let endpoint = Endpoint::nowhere(lanes);
            cluster.join(count + id, Part::Server { id: Some(id), endpoint, shards: Vec::new() });
        }
        for rank in 0..count {
            cluster.join(rank, Part::Worker { rank: Some(rank), mode: job.mode });
            (0..cluster.lanes.len()).for_each(|lane| cluster.connect(rank, lane));
        }
        cluster
    }

    fn join(&mut self, member: u32, part: Part) {
        self.request(member as usize, Request::Join(Join { workers: None, servers: None, part }));
    }

    fn seat(&self, rank: u32) -> Option<Seat> {
        Seat::of(rank, self.workers.len() as u32, self.job.mode)
    }

    fn connect(&mut self, rank: u32, lane: usize) {
        let (seat, awake) = (self.seat(rank), Awake::new(true.into()));
        let worker = &mut self.workers[rank as usize];
        let ([near, far], pipes) = link::pair(self.job.ring, [worker.awake.clone(), awake.clone()]);
        let server =
            Peer { role: Role::Server, rank: self.homes[lane].server, address: String::new() };
        worker.scheduler.handle(Mail::Route(Route::new(near, server, None)));
        self.ports.push(Port { lane, client: self.lanes[lane].connect(seat), channel: far, awake });
        self.pipes.extend(pipes);
    }

    fn actors(&self) -> impl Iterator<Item = Actor> + use<> {
        let of_worker = |rank| [Actor::Worker(rank), Actor::Requests(rank), Actor::Notices(rank)];
        let workers = (0..self.workers.len()).flat_map(of_worker);
        workers
            .chain((0..self.ports.len()).map(Actor::Port))
            .chain((0..self.pipes.len()).map(Actor::Pipe))
    }

    /// Says whether the actor had anything to do.
    fn turn(&mut self, actor: Actor, random: &mut Rng) -> bool {
        match actor {
            Actor::Worker(rank) => {
                let may_call = self.may_call(rank);
                self.workers[rank].turn(self.job, rank, may_call)
            }
            Actor::Port(port) => self.serve(port),
            Actor::Pipe(pipe) => lock(&self.pipes[pipe]).deliver(random.usize(1..=self.job.ring)),
            Actor::Requests(rank) => {
                let request = self.workers[rank].scheduler.requests.pop_front();
                request.map(|request| self.request(rank, request)).is_some()
            }
            Actor::Notices(rank) => {
                let notice = self.workers[rank].notices.pop_front();
                notice.map(|notice| self.notify(rank, notice, random)).is_some()
            }
        }
    }

    fn may_call(&self, rank: usize) -> bool {
        let inits = self.job.tables.len();
        let step = self.workers[rank]
            .next
            .checked_sub(inits)
            .and_then(|step| self.job.programs[rank].get(step));
        let trails = matches!(step, Some(&Step::Trail((leader, step))) if self.workers[leader].next <= inits + step);
        self.workers[rank].blocked_on.is_empty() && !trails
    }

    fn serve(&mut self, index: usize) -> bool {
        let port = &mut self.ports[index];
        if !port.awake.load(Relaxed) {
            return false;
        }
        let (number, lane) = (port.lane, &mut self.lanes[port.lane]);
        if !lane.serve(port.client, &mut port.channel).unwrap() {
            port.awake.store(port.channel.arm(lane.is_listening(port.client)).is_none(), Relaxed);
        }
        if lane.take_broadcast() {
            let told =
                self.ports.iter().filter(|port| port.lane == number && lane.has_notes(port.client));
            told.for_each(|port| port.awake.store(true, Relaxed));
        }
        true
    }

    /// Servers obey at once; workers hear later.
    fn request(&mut self, member: usize, request: Request) {
        self.coordinator.handle(member as u64, "", request);
        while let Some((member, notice)) = self.coordinator.poll() {
            match ((member as usize).checked_sub(self.workers.len()), notice) {
                (None, notice) => self.workers[member as usize].notices.push_back(notice),
                (Some(server), Notice::Create(table)) => {
                    for (slice, home) in table
                        .placement
                        .homes()
                        .iter()
                        .enumerate()
                        .filter(|(_, home)| home.server as usize == server)
                    {
                        let (weights, _) = build(
                            &table,
                            slice,
                            false,
                            None,
                            &Updaters::default(),
                            &Gpus::new(false),
                        )
                        .unwrap();
                        let lane = self.lane_at(home);
                        self.lanes[lane].install(weights);
                    }
                    self.coordinator.handle(member, "", Request::Done(Ok(())));
                }
                (Some(_), Notice::Ended(result)) => self.ended = result.map(|()| true).unwrap(),
                (Some(_), _) => {}
            }
        }
    }

    fn lane_at(&self, home: &Home) -> usize {
        self.homes.iter().position(|other| other == home).unwrap()
    }

    fn notify(&mut self, rank: usize, notice: Notice, random: &mut Rng) {
        let mail = match notice {
            Notice::Create(info) => {
                // Each slice is read directly or through its lane, as a coin decides.
                let lanes = info.placement.homes().iter().map(|home| self.lane_at(home));
                let slices = lanes
                    .map(|lane| {
                        Remote::new(
                            lane,
                            self.lanes[lane].reader(info.id).filter(|_| random.bool()),
                        )
                    })
                    .collect();
                let table = TableState::new(info);
                self.workers[rank].tables.push(table.clone());
                Mail::Open(Queue::new(table, slices, self.seat(rank as u32).is_some()))
            }
            notice => Mail::Notice(notice),
        };
        self.workers[rank].scheduler.handle(mail);
        self.workers[rank].awake.store(true, Relaxed);
    }
}

impl Worker {
    fn turn(&mut self, job: &Job, rank: usize, may_call: bool) -> bool {
        if may_call && self.call(job, rank) {
            self.awake.store(true, Relaxed);
        } else if !self.awake.load(Relaxed) {
            return false;
        }
        if !self.scheduler.step().unwrap() {
            let sleeps = self.scheduler.arm().fold(true, |sleeps, sleep| sleeps & sleep.is_some());
            self.awake.store(!sleeps, Relaxed);
        }
        for finished in std::mem::take(&mut self.scheduler.finished) {
            finished.result.unwrap();
            self.unfinished.remove(&finished.ticket);
            if self.blocked_on.remove(&finished.ticket) {
                self.scheduler.handle(Mail::Watch(finished.ticket, false));
                self.awake.store(true, Relaxed);
            }
        }
        true
    }

    /// Makes the next call, if there is one. Every wait is reported, and none may pass for a deadlock.
    fn call(&mut self, job: &Job, rank: usize) -> bool {
        let (ticket, program) = (self.next as Ticket, &job.programs[rank]);
        let (mail, blocks) =
            match self.next.checked_sub(job.tables.len()).map(|step| (step, program.get(step))) {
                None => (Some(Mail::Meet(ticket, Some(init(job, self.next)))), true),
                Some((step, Some(Step::Call(call)))) => {
                    (Some(Mail::Op(self.op(job, step, call))), call.blocks)
                }
                Some((_, Some(Step::Barrier))) => {
                    (Some(Mail::Meet(ticket, Some(Purpose::Barrier))), true)
                }
                Some((_, Some(Step::Wait | Step::Trail(_)))) => (None, false),
                Some((step, None)) if step == program.len() => {
                    (Some(Mail::Meet(ticket, None)), true)
                }
                Some(_) => return false,
            };
        self.next += 1;
        match mail {
            Some(mail) => {
                self.unfinished.insert(ticket);
                self.blocked_on.extend(blocks.then_some(ticket));
                self.scheduler.handle(mail);
            }
            None => self.blocked_on.clone_from(&self.unfinished),
        }
        self.blocked_on.iter().for_each(|&ticket| self.scheduler.handle(Mail::Watch(ticket, true)));
        true
    }

    fn op(&mut self, job: &Job, step: usize, call: &Call) -> Op {
        // The buffers stay in the worker, unmoved on the heap, until the job has ended.
        let (state, table, loan) =
            (&self.tables[call.table], &job.tables[call.table], Loan::until_finished());
        let action = (!call.inputs.is_empty()).then_some(if call.writes {
            Action::Write
        } else {
            Action::Push
        });
        let mut op = Op::new(state.clone(), Box::default(), action, call.priority);
        op.ticket = self.next as Ticket;
        for (ids, numbers) in &call.inputs {
            let values: Vec<i64> = numbers
                .iter()
                .flat_map(|number| (1..=table.width as i64).map(move |column| number * column))
                .collect();
            op.inputs.push(Input::new(&Tensor::from(&values), &loan).unwrap());
            op.plan.ids.extend(ids.iter().flatten());
            self.inputs.push(values);
        }
        if let Some(ids) = &call.pull {
            let out = self.outputs.entry(step).or_insert(vec![
                -1;
                ids.as_ref()
                    .map_or(table.rows, Vec::len)
                    * table.width
            ]);
            op.outputs.push(Output::new(out.into(), &loan).unwrap());
            op.plan.ids.extend(ids.iter().flatten());
        }
        match (call.inputs.first(), &call.pull) {
            (Some((Some(_), _)), _) => op.plan.sort(&state.info, call.writes),
            (None, Some(Some(_))) => op.plan.list(&state.info),
            _ => op.plan.all(&state.info),
        }
        op
    }
}

fn init(job: &Job, index: usize) -> Purpose {
    let table = &job.tables[index];
    let (spread, book) = match &table.partition {
        Partition::Auto => (Spread::Auto, None),
        Partition::Range => (Spread::Range, None),
        Partition::Hash => (Spread::Hash, None),
        Partition::Book(book) => (Spread::Book { hash: 0 }, Some(book.clone())),
    };
    let spec = TableSpec {
        key: (index as i64).into(),
        dtype: DType::I64,
        shape: vec![table.rows, table.width],
        context: crate::Context::Cpu,
        source: Source::Fill(Fill::Constant(0.0)),
        rule: if table.adds { Rule::Add } else { Rule::Assign },
        own_rule: true,
        mean: false,
        spread,
    };
    Purpose::Init { spec, exist_ok: false, book }
}
