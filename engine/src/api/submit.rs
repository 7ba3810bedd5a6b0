//! Handing calls to the driver: blocking ones borrow their buffers, and async ones own them.

use std::fmt;
use std::sync::Arc;

use rowire_kernels::cpu::Cache;
use smallvec::SmallVec;

use super::session::Session;
use super::{Call, Store};
use crate::error::{Error, Result, bail};
use crate::worker::Ticket;
use crate::worker::borrow::{Loan, OwnedBuffers};
use crate::worker::op::Op;

pub(super) type Ops = SmallVec<[Op; 1]>;

/// Outputs that add up to more would only push each other out of the cache.
const CACHED_OUTPUT: usize = 4 << 20;

impl Store {
    /// [`Store::start`] with a callback in place of a handle. `then` is called exactly once if this
    /// returns `Ok`, even if the calls fail or the store closes, and otherwise never.
    ///
    /// A store's callbacks run one at a time on a thread of their own, in the order in which their
    /// calls end, and may call the store. The `timeout` setting applies to the oldest such call.
    ///
    /// ```
    /// # use rowire::*;
    /// # let store = create(Kind::Local, &Config::default())?;
    /// let table = store.init(0, Init::value(&[1.0f32, 2.0]))?;
    /// let (report, results) = std::sync::mpsc::channel();
    /// let then = move |out, result: Result<()>| drop(report.send(result.map(|()| out)));
    /// store.start_then([0.0f32; 2], |out| vec![table.call().pull(out)], then)?;
    /// store.await_callbacks()?;
    /// assert_eq!(results.try_recv(), Ok(Ok([1.0, 2.0])));
    /// # Ok::<(), Error>(())
    /// ```
    pub fn start_then<B: Send + 'static>(
        &self,
        buffers: B,
        describe: impl for<'a> FnOnce(&'a mut B) -> Vec<Call<'a>>,
        then: impl FnOnce(B, Result<()>) + Send + 'static,
    ) -> Result<()> {
        // The calls can borrow only from `buffers`, which the driver keeps until the ops are gone.
        let mut buffers = OwnedBuffers::new(buffers);
        let ops = self.session.compile(describe(buffers.get_mut()), &Loan::until_finished())?;
        let callback = Box::new(move |result| then(buffers.into_inner(), result));
        self.session.driver.start_then(callback, ops)
    }

    /// Blocks until every callback of [`Store::start_then`] has returned. It also works after
    /// [`Store::close`], which ends the calls but does not wait for their callbacks.
    pub fn await_callbacks(&self) -> Result<()> {
        self.session.check_process()?;
        self.session.driver.await_callbacks()
    }
}

impl Session {
    pub(super) fn run<'a>(
        self: &Arc<Session>,
        calls: impl IntoIterator<Item = Call<'a>>,
    ) -> Result<()> {
        // `WorkerDriver::run` returns only when the ops are gone, and `'a` lasts until we do.
        let ops = self.compile(calls, &Loan::until_finished())?;
        self.driver.run(ops.into_iter())
    }

    pub(super) fn start<B: Send + 'static>(
        self: &Arc<Session>,
        buffers: B,
        describe: impl for<'a> FnOnce(&'a mut B) -> SmallVec<[Call<'a>; 1]>,
    ) -> Result<Pending<B>> {
        // The calls can borrow only from `buffers`, which the handle, or failing that the driver,
        // keeps in place until the ops are gone.
        let mut buffers = OwnedBuffers::new(buffers);
        let ops = self.compile(describe(buffers.get_mut()), &Loan::until_finished())?;
        Ok(Pending {
            ticket: self.driver.start(ops)?,
            session: self.clone(),
            buffers: Some(buffers),
        })
    }

    /// Nothing is sent unless every call is good.
    fn compile<'a>(
        self: &Arc<Session>,
        calls: impl IntoIterator<Item = Call<'a>>,
        loan: &Loan,
    ) -> Result<Ops> {
        self.check_process()?;
        let mut ops = Ops::new();
        for call in calls {
            if !Arc::ptr_eq(&call.table.session, self) {
                bail!(Invalid, "the table {} belongs to another store", call.table.key());
            }
            Error::catching("checking a call", || call.compile(loan, &mut ops))?;
        }
        for op in &mut ops {
            op.find_registrable(&self.registry);
            let home = self.resident_on(&op.table.info.spec);
            Error::catching("queueing work on a GPU", || op.stage(&self.gpus, home, loan))
                .map_err(|error| error.within(op.describe()))?;
        }
        if ops.iter().map(|op| op.bytes() * op.outputs.len()).sum::<usize>() > CACHED_OUTPUT {
            ops.iter_mut().for_each(|op| op.cache = Cache::Bypass);
        }
        Ok(ops)
    }
}

/// An async call, which owns its buffers until [`Pending::wait`] gives them back.
///
/// Dropping it lets the call run on. The buffers are then dropped when it ends, and if it fails,
/// the next call on its table raises the error.
pub struct Pending<B: Send + 'static> {
    session: Arc<Session>,
    ticket: Ticket,
    buffers: Option<OwnedBuffers<B>>,
}

impl<B: Send + 'static> Pending<B> {
    /// Whether [`Pending::wait`] would return at once.
    pub fn is_done(&self) -> bool {
        self.session.check_process().is_err() || self.session.driver.is_done(self.ticket)
    }

    /// Blocks until the call has ended, and returns its buffers with the outputs ready.
    pub fn wait(mut self) -> Result<B> {
        self.session.check_process()?;
        self.session.driver.check_caller()?;
        let result = self.session.driver.wait(self.ticket);
        match self.buffers.take() {
            Some(buffers) => result.map(|()| buffers.into_inner()),
            None => unreachable!("only `wait` and `drop` take the buffers"),
        }
    }
}

impl<B: Send + 'static> Drop for Pending<B> {
    fn drop(&mut self) {
        // In a forked child no thread drives the call, and the driver's lock may be held for ever.
        if let Some(buffers) = self.buffers.take().filter(|_| self.session.check_process().is_ok())
        {
            self.session.driver.abandon(self.ticket, Box::new(buffers));
        }
    }
}

impl<B: Send + 'static> fmt::Debug for Pending<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").field("is_done", &self.is_done()).finish_non_exhaustive()
    }
}
