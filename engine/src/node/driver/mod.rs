//! Who runs the scheduler: a thread that waits for a call, or else the background thread.
//!
//! The scheduler is a baton. Whoever takes it off the desk steps it, without any lock, until their
//! own ticket is done. Other threads leave mail and sleep until their ticket is, or it is back.

mod callbacks;
#[cfg(test)]
mod tests;

use std::any::Any;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use rowire_transport::{Doorbell, Helper, Spinner};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use self::callbacks::Callbacks;
use crate::checkpoint::progress::ProgressMeter;
use crate::error::{Error, ErrorKind, Result, bail, job_ended};
use crate::lock;
use crate::os::timeouts::Timeouts;
use crate::protocol::control::{Control, Notice, Outcome, Purpose};
use crate::protocol::table::TableId;
use crate::worker::Ticket;
use crate::worker::op::Op;
use crate::worker::scheduler::{Command, Finished, OpScheduler};
use crate::worker::selection::SelectionPool;
use crate::worker::table::TableState;

/// How long a push that has begun, or a barrier that timed out, may still take to end.
const GRACE: Duration = Duration::from_secs(1);
/// How long a broken link waits for the coordinator to name the first cause.
const VERDICT: Duration = Duration::from_millis(300);
/// How often a sleeping wait looks at a GPU.
const GPU_POLL: Duration = Duration::from_micros(50);

/// The scheduler, and what only its driver touches.
struct DriverState {
    scheduler: OpScheduler,
    control: Option<Box<dyn Control>>,
    mail: Vec<Command>,
    spinner: Spinner,
    /// Takes pieces of large copies from shared memory.
    helper: Helper,
}

/// The state of a ticket.
struct TicketState {
    unfinished: usize,
    outcome: Outcome,
    /// Each with the table that it belongs to, in case nobody waits.
    errors: Vec<(Error, Option<Arc<TableState>>)>,
    /// The buffers of a call whose handle was dropped.
    orphan: Option<Box<dyn Any + Send>>,
}

impl TicketState {
    fn defer_errors(&mut self) {
        for (error, table) in self.errors.drain(..) {
            table.inspect(|table| table.defer(error.within("an earlier call failed")));
        }
    }
}

#[derive(Default)]
struct Shared {
    baton: Option<Box<DriverState>>,
    holder: Option<ThreadId>,
    mail: Vec<Command>,
    slots: FxHashMap<Ticket, TicketState>,
    last_ticket: Ticket,
    callbacks: Callbacks,
    /// Each table's async calls that may be unfinished, with their bytes.
    backlogs: FxHashMap<TableId, VecDeque<(Ticket, usize)>>,
    /// The threads that sleep until the baton is back or a ticket done.
    waiters: usize,
    stopped: bool,
    /// Why the job has ended, if the coordinator has said so.
    verdict: Option<Error>,
}

impl Shared {
    fn is_done(&self, ticket: Ticket) -> bool {
        self.slots.get(&ticket).is_none_or(|slot| slot.unfinished == 0)
    }

    fn issue(&mut self, parts: usize) -> Ticket {
        self.last_ticket += 1;
        let slot = TicketState {
            unfinished: parts,
            outcome: Outcome::Done,
            errors: Vec::new(),
            orphan: None,
        };
        self.slots.insert(self.last_ticket, slot);
        self.last_ticket
    }

    fn needs_background(&self) -> bool {
        let has_work = |baton: &DriverState| baton.scheduler.has_work() || !self.mail.is_empty();
        self.waiters == 0 && self.baton.as_deref().is_some_and(has_work)
    }
}

pub(crate) struct WorkerDriver {
    desk: Mutex<Shared>,
    changed: Condvar,
    work: Condvar,
    /// A callback has been added, is due, or has returned.
    calling: Condvar,
    /// The desk has something for the holder of the baton.
    knock: AtomicBool,
    asleep: AtomicBool,
    doorbell: Doorbell,
    pub selections: SelectionPool,
    pub timeouts: Timeouts,
    pub meter: ProgressMeter,
}

impl WorkerDriver {
    /// `control` is given the driver, to which it posts the coordinator's notices.
    pub fn new(
        timeouts: Timeouts,
        control: impl FnOnce(&Arc<WorkerDriver>) -> Result<Box<dyn Control>>,
    ) -> Result<Arc<WorkerDriver>> {
        let doorbell = Doorbell::new().map_err(|error| Error::io("make an eventfd", error))?;
        let (desk, changed, work, calling, knock, asleep, selections, meter) = Default::default();
        let driver = Arc::new(WorkerDriver {
            desk,
            changed,
            work,
            calling,
            knock,
            asleep,
            doorbell,
            selections,
            timeouts,
            meter,
        });
        let (scheduler, mail, spinner, helper) = Default::default();
        let baton =
            DriverState { scheduler, control: Some(control(&driver)?), mail, spinner, helper };
        lock(&driver.desk).baton = Some(Box::new(baton));
        let background = driver.clone();
        let spawned = thread::Builder::new()
            .name("rowire-worker".into())
            .spawn(move || background.run_background());
        spawned.map_err(|error| Error::io("start a thread", error))?;
        Ok(driver)
    }

    /// Leaves mail that nobody waits for.
    pub fn post(&self, mail: Command) {
        let mut desk = lock(&self.desk);
        match &mail {
            Command::Notice(Notice::Delete(table)) => drop(desk.backlogs.remove(table)),
            Command::Notice(Notice::Ended(result)) => {
                desk.verdict = Some(result.clone().err().unwrap_or_else(job_ended));
            }
            _ => {}
        }
        desk.mail.push(mail);
        self.alert(&desk, true);
        if desk.waiters > 0 || desk.verdict.is_some() || desk.holder.is_some() {
            self.changed.notify_all();
        }
    }

    fn alert(&self, desk: &Shared, background: bool) {
        // SeqCst, here and in `sleep`: either the holder sees the knock, or we see that it sleeps.
        self.knock.store(true, SeqCst);
        if self.asleep.load(SeqCst) {
            self.doorbell.ring();
        }
        if background && desk.needs_background() {
            self.work.notify_one();
        }
    }

    /// Refuses a call from inside an updater, which would wait for itself.
    pub fn check_caller(&self) -> Result<()> {
        self.enter().map(drop)
    }

    fn enter(&self) -> Result<MutexGuard<'_, Shared>> {
        let desk = lock(&self.desk);
        if desk.holder.is_some_and(|holder| holder == thread::current().id()) {
            bail!(Invalid, "an updater cannot call the store that it belongs to");
        }
        Ok(desk)
    }

    /// Runs ops to their end. On return, no thread touches their buffers.
    pub fn run(&self, ops: impl ExactSizeIterator<Item = Op>) -> Result<()> {
        let mut desk = self.enter()?;
        let ticket = WorkerDriver::queue(&mut desk, ops);
        self.finish(desk, ticket).map(drop)
    }

    /// Holds a barrier of some kind, or with `None` leaves the job.
    pub fn meet(&self, purpose: Option<Purpose>) -> Result<Outcome> {
        let mut desk = self.enter()?;
        let ticket = desk.issue(1);
        desk.mail.push(Command::Meet(ticket, purpose));
        self.finish(desk, ticket)
    }

    /// Starts ops in the background, once their tables have room for more.
    pub fn start(&self, ops: SmallVec<[Op; 1]>) -> Result<Ticket> {
        let mut desk = self.admit(&ops)?;
        Ok(self.launch(&mut desk, ops))
    }

    fn admit(&self, ops: &[Op]) -> Result<MutexGuard<'_, Shared>> {
        let mut desk = self.enter()?;
        for table in ops.iter().map(|op| op.table.info.id) {
            while let Some(oldest) = WorkerDriver::crowding(&mut desk, table) {
                let waited;
                (desk, waited) = self.await_done(desk, oldest);
                waited?;
            }
        }
        if desk.stopped {
            bail!(Closed, "the store is closed");
        }
        Ok(desk)
    }

    fn launch(&self, desk: &mut Shared, ops: SmallVec<[Op; 1]>) -> Ticket {
        let next = desk.last_ticket + 1;
        for op in &ops {
            desk.backlogs.entry(op.table.info.id).or_default().push_back((next, op.bytes()));
        }
        let ticket = WorkerDriver::queue(desk, ops.into_iter());
        self.alert(desk, true);
        ticket
    }

    /// The oldest unfinished call on a table that has too many. The limit is a table's own, so that
    /// no table's admission depends on another's.
    fn crowding(desk: &mut Shared, table: TableId) -> Option<Ticket> {
        let Shared { backlogs, slots, .. } = desk;
        let backlog = backlogs.get_mut(&table)?;
        backlog.retain(|(ticket, _)| slots.get(ticket).is_some_and(|slot| slot.unfinished > 0));
        let bytes: usize = backlog.iter().map(|(_, bytes)| bytes).sum();
        let full = backlog.len() >= 64 || (backlog.len() >= 4 && bytes > 64 << 20);
        backlog.front().filter(|_| full).map(|&(ticket, _)| ticket)
    }

    fn queue(desk: &mut Shared, ops: impl ExactSizeIterator<Item = Op>) -> Ticket {
        let ticket = desk.issue(ops.len());
        desk.mail.extend(ops.map(|mut op| {
            op.ticket = ticket;
            Command::Op(op)
        }));
        ticket
    }

    pub fn is_done(&self, ticket: Ticket) -> bool {
        lock(&self.desk).is_done(ticket)
    }

    /// Waits for a started ticket, as [`WorkerDriver::run`] does. [`WorkerDriver::check_caller`] comes first.
    pub fn wait(&self, ticket: Ticket) -> Result<()> {
        self.finish(lock(&self.desk), ticket).map(drop)
    }

    /// Keeps the buffers of a ticket that nobody will wait for, until it is done.
    pub fn abandon(&self, ticket: Ticket, buffers: Box<dyn Any + Send>) {
        let mut desk = lock(&self.desk);
        match desk.slots.get_mut(&ticket) {
            Some(slot) if slot.unfinished > 0 => {
                slot.orphan = Some(buffers);
                slot.defer_errors();
            }
            _ => desk.slots.remove(&ticket).iter_mut().for_each(TicketState::defer_errors),
        }
    }

    /// Ends our threads, once every callback has run. The scheduler must have failed or closed.
    pub fn stop(&self) {
        lock(&self.desk).stopped = true;
        self.work.notify_one();
        self.calling.notify_all();
    }

    fn finish<'a>(&'a self, desk: MutexGuard<'a, Shared>, ticket: Ticket) -> Result<Outcome> {
        let mut desk = self.see_through(desk, ticket);
        let Some(mut slot) = desk.slots.remove(&ticket) else { return Ok(Outcome::Done) };
        if slot.errors.is_empty() {
            return Ok(slot.outcome);
        }
        // Only one error is raised now. What else the servers reported must not be forgotten.
        let (first, _) = slot.errors.remove(0);
        slot.errors.retain(|(error, _)| error.kind() == ErrorKind::Server);
        slot.defer_errors();
        Err(first)
    }

    /// Waits until the ticket is done, and cancels it if the wait times out or is interrupted.
    fn see_through<'a>(
        &'a self,
        desk: MutexGuard<'a, Shared>,
        ticket: Ticket,
    ) -> MutexGuard<'a, Shared> {
        let desk = match self.await_done(desk, ticket) {
            (desk, Ok(())) => desk,
            (desk, Err(error)) => self.cancel(desk, ticket, &error),
        };
        if desk.needs_background() {
            self.work.notify_one();
        }
        desk
    }

    /// Returns when the ticket is done, even if that takes failing the store.
    fn cancel<'a>(
        &'a self,
        mut desk: MutexGuard<'a, Shared>,
        ticket: Ticket,
        error: &Error,
    ) -> MutexGuard<'a, Shared> {
        desk.mail.push(Command::Cancel(ticket, error.clone()));
        desk = self.attend(desk, ticket, Instant::now() + GRACE);
        while !desk.is_done(ticket) {
            // Its grace begins only when the scheduler has seen it cancelled.
            if desk.mail.is_empty() {
                desk.mail.push(Command::GiveUp(ticket, error.clone()));
            }
            desk = self.attend(desk, ticket, Instant::now() + GRACE);
        }
        desk
    }

    /// Waits until the ticket is done, or the wait times out or is interrupted.
    fn await_done<'a>(
        &'a self,
        mut desk: MutexGuard<'a, Shared>,
        ticket: Ticket,
    ) -> (MutexGuard<'a, Shared>, Result<()>) {
        let mut wait = self.timeouts.begin();
        desk = self.attend(desk, ticket, wait.next_check());
        if desk.is_done(ticket) {
            return (desk, Ok(()));
        }
        desk.mail.push(Command::Watch(ticket, true));
        let (mut result, mut notes) = (Ok(()), self.meter.notes());
        while result.is_ok() && !desk.is_done(ticket) {
            self.alert(&desk, false);
            drop(desk);
            // A save or a load is waited for as long as it moves.
            if std::mem::replace(&mut notes, self.meter.notes()) != notes {
                wait = self.timeouts.begin();
            }
            let checked = wait.check();
            desk = lock(&self.desk);
            match checked {
                Ok(overdue) => {
                    desk.mail.extend(overdue.then_some(Command::Inquire(ticket)));
                    desk = self.attend(desk, ticket, wait.next_check());
                }
                Err(error) => result = Err(error),
            }
        }
        desk.mail.push(Command::Watch(ticket, false));
        self.alert(&desk, true);
        (desk, result)
    }

    /// Drives, or sleeps while another thread does, until the ticket is done or `until`.
    fn attend<'a>(
        &'a self,
        mut desk: MutexGuard<'a, Shared>,
        ticket: Ticket,
        until: Instant,
    ) -> MutexGuard<'a, Shared> {
        while !desk.is_done(ticket) {
            let Some(left) = until.checked_duration_since(Instant::now()) else { break };
            if desk.baton.is_some() {
                desk = self.drive(desk, Some(until), |desk, _| desk.is_done(ticket));
            } else {
                desk.waiters += 1;
                self.alert(&desk, false);
                desk =
                    self.changed.wait_timeout(desk, left).unwrap_or_else(PoisonError::into_inner).0;
                desk.waiters -= 1;
            }
        }
        desk
    }

    fn run_background(&self) {
        let mut desk = lock(&self.desk);
        loop {
            desk = match desk.needs_background() {
                true => self.drive(desk, None, |desk, has_work| desk.waiters > 0 || !has_work),
                false if desk.stopped && desk.baton.is_some() => return,
                false => self.work.wait(desk).unwrap_or_else(PoisonError::into_inner),
            };
        }
    }

    /// Takes the baton, and runs with it until `enough` says so or `until`.
    fn drive<'a>(
        &'a self,
        mut desk: MutexGuard<'a, Shared>,
        until: Option<Instant>,
        enough: impl Fn(&Shared, bool) -> bool,
    ) -> MutexGuard<'a, Shared> {
        let Some(mut baton) = desk.baton.take() else { return desk };
        desk.holder = Some(thread::current().id());
        loop {
            self.knock.store(false, Relaxed);
            std::mem::swap(&mut desk.mail, &mut baton.mail);
            drop(desk);
            if let Err(panic) =
                catch_unwind(AssertUnwindSafe(|| self.step_until_news(&mut baton, until)))
            {
                baton.scheduler.fail(Error::panicked("the worker", &*panic));
                baton.speak();
            }
            desk = lock(&self.desk);
            let orphans = self.hand_in(&mut desk, &mut baton.scheduler.finished);
            let is_late = || until.is_some_and(|until| Instant::now() >= until);
            if !orphans.is_empty() || enough(&desk, baton.scheduler.has_work()) || is_late() {
                return self.put_down(desk, baton, orphans);
            }
        }
    }

    fn put_down<'a>(
        &'a self,
        mut desk: MutexGuard<'a, Shared>,
        baton: Box<DriverState>,
        orphans: Vec<TicketState>,
    ) -> MutexGuard<'a, Shared> {
        (desk.baton, desk.holder) = (Some(baton), None);
        if desk.waiters > 0 {
            self.changed.notify_all();
        }
        if desk.stopped {
            self.work.notify_one();
        }
        if orphans.is_empty() {
            return desk;
        }
        // Dropping buffers runs their owner's code, which may take locks, close the store, or panic.
        drop(desk);
        catch_unwind(AssertUnwindSafe(|| drop(orphans))).ok();
        lock(&self.desk)
    }

    /// Steps until there is something for the desk or from it, nothing left to do, or `until`.
    fn step_until_news(&self, baton: &mut DriverState, until: Option<Instant>) {
        baton.mail.drain(..).for_each(|mail| baton.scheduler.handle(mail));
        baton.spinner.reset();
        for step in (0..32).cycle() {
            let busy = baton.scheduler.step(&mut baton.helper).unwrap_or_else(|broken| {
                baton.scheduler.fail(self.first_cause(broken));
                true
            });
            baton.speak();
            if !baton.scheduler.finished.is_empty()
                || self.knock.load(Relaxed)
                || !baton.scheduler.has_work()
            {
                return;
            }
            if busy {
                baton.spinner.worked();
            }
            let drowsy = !busy && !baton.spinner.spin();
            if drowsy || step == 31 {
                let left = until.map(|until| until.saturating_duration_since(Instant::now()));
                if left.is_some_and(|left| left.is_zero()) {
                    return;
                } else if drowsy {
                    self.sleep(&mut baton.scheduler, left);
                }
            }
        }
    }

    fn sleep(&self, scheduler: &mut OpScheduler, timeout: Option<Duration>) {
        let timeout = if scheduler.take_polling() { Some(GPU_POLL) } else { timeout };
        self.asleep.store(true, SeqCst);
        let sleeps: Option<SmallVec<[_; 64]>> =
            scheduler.arm().chain([Some(self.doorbell.sleep())]).collect();
        let slept = match sleeps.filter(|_| !self.knock.load(SeqCst)) {
            Some(sleeps) => {
                rowire_transport::sleep(sleeps.into_iter().map(|sleep| ((), sleep)), timeout, drop)
            }
            None => Ok(()),
        };
        self.asleep.store(false, Relaxed);
        self.doorbell.silence();
        scheduler.disarm();
        if let Err(error) = slept {
            scheduler.fail(Error::io("wait for the links", error));
        }
    }

    /// When one process dies, others stop, and more links break. The coordinator knows the first.
    pub fn first_cause(&self, broken: Error) -> Error {
        let waited = self
            .changed
            .wait_timeout_while(lock(&self.desk), VERDICT, |desk| desk.verdict.is_none());
        waited.unwrap_or_else(PoisonError::into_inner).0.verdict.clone().unwrap_or(broken)
    }

    /// Records what has finished, and returns the slots of calls that nobody waits for.
    fn hand_in(&self, desk: &mut Shared, finished: &mut Vec<Finished>) -> Vec<TicketState> {
        let mut orphans = Vec::new();
        let any = !finished.is_empty();
        for Finished { ticket, result, op } in finished.drain(..) {
            let (table, plan) = op.unzip();
            plan.into_iter().for_each(|plan| self.selections.give(plan));
            let Some(slot) = desk.slots.get_mut(&ticket) else { continue };
            slot.unfinished -= 1;
            match result {
                Ok(outcome) => slot.outcome = outcome,
                Err(error) => slot.errors.push((error, table)),
            }
            if slot.orphan.is_some() {
                slot.defer_errors();
                if slot.unfinished == 0 {
                    orphans.extend(desk.slots.remove(&ticket));
                }
            } else if slot.unfinished == 0 && desk.callbacks.make_due(ticket) {
                self.calling.notify_all();
            }
        }
        if any && desk.waiters > 0 {
            self.changed.notify_all();
        }
        orphans
    }
}

impl DriverState {
    /// Passes the scheduler's requests to the coordinator.
    fn speak(&mut self) {
        let Some(control) = &mut self.control else { return };
        while let Some(request) = self.scheduler.requests.pop_front() {
            control.send(request);
        }
        if self.scheduler.has_failed() {
            control.hang_up();
            self.control = None;
            // Ends its thread.
            self.helper = Helper::default();
        }
    }
}
