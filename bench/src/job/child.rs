//! The life of a child: a server or a worker that answers to the parent.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Duration;

use rowire::{Config, Init, Kind, Server, Store};
use rustix::time::{ClockId, clock_gettime};

use super::message::{self, Assignment, News, Order, Role, Task};
use crate::{Error, Outcome, Result};

/// Plays the part that a [`Launcher`](super::Launcher) gave this process, and says whether that
/// went well. If not, the parent has been told why.
///
/// When the parent goes, this returns at once and leaves threads running: the caller should exit.
pub fn child(assignment: &str) -> Result<bool> {
    let assignment: Assignment = serde_json::from_str(assignment)
        .map_err(|error| Error::Invalid(format!("this is no assignment from a bench: {error}")))?;
    let ((resume, resumed), (end, ended)) = (mpsc::channel(), mpsc::channel());
    let orphaned = end.clone();
    spawn("orders", move || {
        obey(&resume);
        orphaned.send(false).ok();
    })?;
    spawn("bench", move || {
        let played = catch_unwind(AssertUnwindSafe(|| play(&assignment, &resumed)))
            .unwrap_or_else(|_| Err(Error::Child("it panicked".into())));
        if let Err(error) = &played {
            tell(&News::Failed(error.to_string()));
        }
        end.send(played.is_ok()).ok();
    })?;
    Ok(ended.recv().unwrap_or(false))
}

fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<()> {
    let thread = thread::Builder::new().name(name.into());
    thread.spawn(body).map(drop).map_err(Error::io("start a thread"))
}

/// Follows orders until the parent has gone.
fn obey(resume: &Sender<()>) {
    let orders = serde_json::Deserializer::from_reader(io::stdin()).into_iter();
    for order in orders.map_while(Result::ok) {
        match order {
            Order::TellCpuTime => tell(&News::CpuTime(cpu_time())),
            Order::Resume => resume.send(()).unwrap_or_default(),
        }
    }
}

/// If the parent cannot hear, it has gone, and `obey` is about to return.
fn tell(news: &News) {
    message::send(io::stdout(), news).ok();
}

fn play(assignment: &Assignment, resumed: &Receiver<()>) -> Result<()> {
    let config = assignment.config()?;
    match assignment.role {
        Role::Server(id) => serve(&config.server_id(id)),
        Role::Worker(rank) => work(&config.rank(rank), &assignment.task, resumed),
    }
}

fn serve(config: &Config) -> Result<()> {
    let server = Server::bind(config)?;
    tell(&News::Listening(server.address()));
    server.run()?;
    if let Some(bytes) = peak_memory() {
        tell(&News::PeakMemory(bytes));
    }
    Ok(())
}

fn work(config: &Config, task: &Task, resumed: &Receiver<()>) -> Result<()> {
    let kind = match task {
        Task::Run(workloads) => workloads.first().map(|(workload, _)| workload.kind()),
        Task::Grow(case, _) => Some(case.kind()),
        Task::Idle => None,
    };
    let store = rowire::create(kind.unwrap_or(Kind::DistSync), config)?;
    let worked = match task {
        Task::Run(workloads) => {
            tell_each(workloads.iter().map(|&(workload, steps)| workload.run(&store, steps)))
        }
        Task::Grow(case, steps) => {
            case.run(&store, *steps).and_then(|outcomes| tell_each(outcomes.into_iter().map(Ok)))
        }
        Task::Idle => idle(&store, resumed),
    };
    // Closing would wait for workers that are waiting for us.
    worked.inspect_err(|error| store.abort(&error.to_string()))?;
    Ok(store.close()?)
}

fn tell_each(outcomes: impl Iterator<Item = Result<Outcome>>) -> Result<()> {
    outcomes.zip(0..).try_for_each(|(outcome, at)| outcome.map(|it| tell(&News::Outcome(at, it))))
}

/// Links open and threads start on first use, so the job is idle only after some work.
fn idle(store: &Store, resumed: &Receiver<()>) -> Result<()> {
    let mut values = vec![1.0f32; 1 << 20];
    let table = store.init(0, Init::value(&values))?;
    values = table.pushpull_async(values)?.wait()?;
    table.pull(&mut values)?;
    store.barrier()?;
    tell(&News::Idling);
    resumed.recv().ok();
    Ok(())
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}

/// The high-water mark of resident bytes, shared ones included.
fn peak_memory() -> Option<usize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let mut fields = status.split_whitespace().skip_while(|&field| field != "VmHWM:");
    Some(fields.nth(1)?.parse::<usize>().ok()? << 10)
}
