//! Async calls that report to a callback, on a thread that runs nothing else.
//!
//! That thread never holds the baton while a callback runs, so a callback may call its store, and a
//! slow one delays only other callbacks. Since no caller waits for these calls, it also times them.

use std::collections::{BTreeMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};

use smallvec::SmallVec;

use super::{Command, Op, Shared, Ticket, WorkerDriver};
use crate::error::{Result, bail};
use crate::lock;
use crate::os::spawn;
use crate::os::timeouts::{Timeouts, Wait};

/// It owns the buffers of its call.
type Callback = Box<dyn FnOnce(Result<()>) + Send>;

#[derive(Default)]
pub(super) struct Callbacks {
    /// Those whose calls have not ended.
    waiting: BTreeMap<Ticket, Callback>,
    /// The others, in the order in which their calls ended.
    due: VecDeque<(Ticket, Callback)>,
    running: bool,
    thread: Option<ThreadId>,
}

impl Callbacks {
    /// Notes that a ticket is done, and says whether it has a callback.
    pub fn make_due(&mut self, ticket: Ticket) -> bool {
        self.waiting.remove_entry(&ticket).map(|entry| self.due.push_back(entry)).is_some()
    }

    fn oldest(&self) -> Option<Ticket> {
        self.waiting.keys().next().copied()
    }
}

impl WorkerDriver {
    /// [`WorkerDriver::start`] for ops that nobody will wait for. `callback` runs if and only if this
    /// succeeds, and only when no thread touches their buffers any more.
    pub fn start_then(self: &Arc<Self>, callback: Callback, ops: SmallVec<[Op; 1]>) -> Result<()> {
        // On an error the lock is dropped first, then the ops, and last the owner of their buffers.
        let mut desk = self.admit(&ops)?;
        if desk.callbacks.thread.is_none() {
            let driver = self.clone();
            let thread = spawn("callback", move || driver.run_callbacks())?;
            desk.callbacks.thread = Some(thread.thread().id());
        }
        let ticket = self.launch(&mut desk, ops);
        desk.callbacks.waiting.insert(ticket, callback);
        if desk.is_done(ticket) {
            desk.callbacks.make_due(ticket);
        }
        self.calling.notify_all();
        Ok(())
    }

    /// Waits until every callback has returned.
    pub fn await_callbacks(&self) -> Result<()> {
        let mut desk = self.enter()?;
        if desk.callbacks.thread == Some(thread::current().id()) {
            bail!(Invalid, "a callback cannot wait for callbacks, since it is one of them");
        }
        loop {
            if let Some(ticket) = desk.callbacks.oldest() {
                desk = self.see_through(desk, ticket);
            } else if desk.callbacks.running || !desk.callbacks.due.is_empty() {
                desk = self.calling.wait(desk).unwrap_or_else(PoisonError::into_inner);
            } else {
                return Ok(());
            }
        }
    }

    fn run_callbacks(&self) {
        // Only the program's own threads may be interrupted.
        let timeouts = Timeouts { interrupt: None, ..self.timeouts.clone() };
        let (mut desk, mut timed) = (lock(&self.desk), None::<(Ticket, Wait<'_>)>);
        loop {
            if let Some((ticket, callback)) = desk.callbacks.due.pop_front() {
                desk = self.call_back(desk, ticket, callback);
                continue;
            }
            desk = match desk.callbacks.oldest() {
                None if desk.stopped => return,
                None => self.calling.wait(desk).unwrap_or_else(PoisonError::into_inner),
                // The background thread may have gone.
                Some(ticket) if desk.stopped => self.see_through(desk, ticket),
                Some(ticket) => {
                    timed.take_if(|(other, _)| *other != ticket);
                    let (_, wait) = timed.get_or_insert_with(|| (ticket, timeouts.begin()));
                    self.time(desk, ticket, wait)
                }
            };
        }
    }

    fn call_back<'a>(
        &'a self,
        mut desk: MutexGuard<'a, Shared>,
        ticket: Ticket,
        callback: Callback,
    ) -> MutexGuard<'a, Shared> {
        desk.callbacks.running = true;
        let result = self.finish(desk, ticket).map(drop);
        catch_unwind(AssertUnwindSafe(|| callback(result))).ok();
        let mut desk = lock(&self.desk);
        desk.callbacks.running = false;
        self.calling.notify_all();
        desk
    }

    /// Does for the oldest call what a waiting caller would, and then sleeps until there is news.
    fn time<'a>(
        &'a self,
        mut desk: MutexGuard<'a, Shared>,
        ticket: Ticket,
        wait: &mut Wait<'_>,
    ) -> MutexGuard<'a, Shared> {
        match wait.check() {
            Err(error) => return self.cancel(desk, ticket, &error),
            Ok(true) => {
                desk.mail.push(Command::Inquire(ticket));
                self.alert(&desk, true);
            }
            Ok(false) => {}
        }
        let slept = self.calling.wait_timeout(desk, wait.until_next_check());
        slept.unwrap_or_else(PoisonError::into_inner).0
    }
}
