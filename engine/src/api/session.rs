//! What all handles of one store share.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, OnceLock};

use rowire_gpu::Gpus;
use rowire_kernels::{Context, DType};
use rowire_transport::{ForkDetector, Registry};

use super::Table;
use super::start::Embedded;
use super::submit::Ops;
use super::turn::Turn;
use crate::config::Kind;
use crate::error::{Error, ErrorKind, Result, bail};
use crate::lock;
use crate::node::catalog::KnownTables;
use crate::node::dialer::Dialer;
use crate::node::driver::WorkerDriver;
use crate::node::link_info::LinkInfo;
use crate::protocol::control::{Outcome, Purpose};
use crate::protocol::key::Key;
use crate::protocol::placement::Home;
use crate::protocol::table::{Rule, TableSpec};
use crate::protocol::updater::Updaters;
use crate::server::lane::Lane;
use crate::worker::op::{Action, Op};
use crate::worker::queue::{Queue, SliceState, TableState};
use crate::worker::scheduler::Command;

#[derive(Debug)]
pub(super) struct Identity {
    pub kind: Option<Kind>,
    pub rank: Option<u32>,
    pub workers: u32,
    pub servers: u32,
    /// Rounds are shared with other workers.
    pub shared: bool,
    pub invitation: Option<String>,
}

/// The way to the lanes.
pub(super) enum Reach {
    /// Route 0 leads to it.
    Local(Arc<Mutex<Lane>>),
    Remote(Box<Dialer>),
    Closed,
}

pub(super) struct Session {
    pub identity: Identity,
    pub driver: Arc<WorkerDriver>,
    /// A local store's.
    pub updaters: Option<Updaters>,
    pub gpus: Arc<Gpus>,
    /// The memory from `empty`.
    pub registry: Registry,
    catalog: Arc<KnownTables>,
    reach: Mutex<Reach>,
    embedded: Mutex<Option<Embedded>>,
    /// The rules of later tables that are given none: for floats, and for the rest.
    default_rules: Mutex<(Rule, Rule)>,
    may_push: AtomicBool,
    closed: AtomicBool,
    aborted: OnceLock<Error>,
    /// Held through a barrier of any kind, since an `init` is two of them with a write between.
    meeting: Turn,
    /// Held through `close`, so that a second one returns no sooner than the first.
    closing: Turn,
    fork: ForkDetector,
}

impl Session {
    pub fn new(
        identity: Identity,
        driver: Arc<WorkerDriver>,
        catalog: Arc<KnownTables>,
        reach: Reach,
        updaters: Option<Updaters>,
        embedded: Option<Embedded>,
        gpus: Arc<Gpus>,
    ) -> Arc<Session> {
        Arc::new(Session {
            may_push: identity.rank.is_some().into(),
            identity,
            driver,
            updaters,
            gpus,
            registry: Registry::default(),
            catalog,
            reach: reach.into(),
            embedded: embedded.into(),
            default_rules: Mutex::default(),
            closed: false.into(),
            aborted: OnceLock::new(),
            meeting: Turn::default(),
            closing: Turn::default(),
            fork: ForkDetector::default(),
        })
    }

    /// A forked child has none of our threads, and must leave its parent's links alone.
    pub fn check_process(&self) -> Result<()> {
        if self.fork.is_forked() {
            bail!(
                Closed,
                "the store belongs to the process that this one was forked from; connect as a guest"
            );
        }
        Ok(())
    }

    /// Runs `meetings` while no other thread holds any.
    pub fn in_turn<T>(&self, meetings: impl FnOnce() -> Result<T>) -> Result<T> {
        self.check_process()?;
        self.driver.check_caller()?;
        let Some(_turn) = self.meeting.take(&self.driver.timeouts)? else {
            bail!(
                Invalid,
                "this thread is in the middle of a barrier, an init, a delete, a save or a load"
            );
        };
        meetings()
    }

    pub fn meet(&self, purpose: Purpose) -> Result<Outcome> {
        self.check_process()?;
        self.driver.meet(Some(purpose))
    }

    /// The GPU on which this very process keeps a table, if it does.
    pub fn resident_on(&self, table: &TableSpec) -> Option<u32> {
        match table.context {
            Context::Cuda(ordinal) if self.updaters.is_some() => Some(ordinal),
            _ => None,
        }
    }

    /// Tells the coordinator that the table being made will not get its value.
    pub fn withdraw(&self) {
        self.driver.post(Command::Withdraw);
    }

    pub fn check_may_push(&self) -> Result<()> {
        if !self.may_push.load(Relaxed) {
            self.meet(Purpose::MayPush)?;
            self.may_push.store(true, Relaxed);
        }
        Ok(())
    }

    /// Workers make every change to the catalog together, but a guest may be behind.
    fn catch_up(&self) -> Result<()> {
        self.check_process()?;
        self.identity.rank.map_or_else(|| self.meet(Purpose::CatchUp).map(drop), |_| Ok(()))
    }

    pub fn keys(&self) -> Result<Vec<Key>> {
        self.catch_up().map(|()| self.catalog.keys())
    }

    pub fn find(&self, key: &Key) -> Result<Arc<TableState>> {
        self.catch_up()?;
        self.catalog
            .get(key)
            .map_or_else(|| bail!(UnknownKey, "there is no table {key}; init it first"), Ok)
    }

    pub fn table_if_open(&self, key: &Key) -> Option<Arc<TableState>> {
        self.check_process().ok()?;
        self.catalog.get(key).filter(|table| table.open.load(Acquire))
    }

    /// Finds a table, and on first use opens the links to its lanes and maps what can be mapped.
    pub fn table(&self, key: &Key) -> Result<Arc<TableState>> {
        let table = self.find(key)?;
        if table.open.load(Acquire) {
            return Ok(table);
        }
        self.driver.check_caller()?;
        let (mut reach, info) = (lock(&self.reach), &table.info);
        if !table.open.load(Relaxed) {
            let slices =
                info.placement.homes().iter().enumerate().map(|(slice, &home)| match &mut *reach {
                    Reach::Local(lane) => Ok(SliceState::new(0, lock(lane).reader(info.id))),
                    Reach::Remote(dialer) => Ok(SliceState::new(
                        dialer.route(home, &self.driver)?,
                        dialer.map(info, slice),
                    )),
                    Reach::Closed => bail!(Closed, "the store is closed"),
                });
            let slices = slices.collect::<Result<_>>()?;
            let mut queue = Queue::new(table.clone(), slices, self.identity.shared);
            if let (Reach::Local(lane), Some(_)) = (&*reach, self.resident_on(&info.spec)) {
                queue.resident = Some(lane.clone());
            }
            self.driver.post(Command::Open(queue));
            // Release: whoever sees this posts their ops after the queue.
            table.open.store(true, Release);
        }
        Ok(table)
    }

    pub fn links(&self) -> Result<Vec<LinkInfo>> {
        self.check_process()?;
        match &mut *lock(&self.reach) {
            Reach::Local(_) => Ok(Vec::new()),
            Reach::Closed => bail!(Closed, "the store is closed"),
            Reach::Remote(dialer) => (0..self.identity.servers)
                .map(|server| {
                    dialer.route(Home { server, lane: 0 }, &self.driver)?;
                    let link = dialer.describe(server);
                    let mut nics = link.nic.iter().flat_map(|nics| nics.split(','));
                    Ok(LinkInfo { gpudirect: nics.any(|nic| self.gpus.is_direct(nic)), ..link })
                })
                .collect(),
        }
    }

    pub fn default_rule(&self, dtype: DType) -> Rule {
        let (floats, others) = &*lock(&self.default_rules);
        if dtype.is_float() { floats } else { others }.clone()
    }

    pub fn set_default_rule(&self, rule: Rule) {
        let (floats, others) = &mut *lock(&self.default_rules);
        if !matches!(rule, Rule::Optimizer(_)) {
            others.clone_from(&rule);
        }
        *floats = rule;
    }

    pub fn set_rule(&self, tables: &[Table], rule: &Rule) -> Result<()> {
        self.check_process()?;
        let op = |table: &Table| {
            let mut op = Op::new(
                table.state.clone(),
                self.driver.selections.take(),
                Some(Action::SetRule(rule.clone())),
                0,
            );
            op.plan.none(&table.state.info);
            rule.check(table.dtype()).map_err(|error| error.within(op.describe())).map(|()| op)
        };
        let ops: Ops = tables.iter().map(op).collect::<Result<_>>()?;
        self.check_may_push()?;
        self.driver.run(ops.into_iter())?;
        tables.iter().for_each(|table| lock(&table.state.rule).clone_from(rule));
        Ok(())
    }

    pub fn close(&self) -> Result<()> {
        if self.check_process().is_err() {
            return Ok(());
        }
        self.driver.check_caller()?;
        let _closing = self.closing.take(&self.driver.timeouts.endless())?;
        if self.closed.swap(true, Relaxed) {
            return Ok(());
        }
        let left = match self.driver.meet(None) {
            // A guest's job may end before the guest does.
            Err(error) if error.kind() == ErrorKind::Closed => Ok(()),
            other => other.map(drop),
        };
        let gave_up = left.as_ref().is_err_and(|error| {
            matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::Timeout)
        });
        let served = self
            .release()
            .filter(|_| !gave_up)
            .map_or(Ok(()), |embedded| embedded.finish(&self.aborted));
        left.and(served)
    }

    pub fn abort(&self, why: &str) {
        if self.check_process().is_err() {
            return;
        }
        // A close that another thread has begun ends with this, and frees the rest.
        let why = self.aborted.get_or_init(|| Error::new(ErrorKind::Interrupted, why)).clone();
        let is_first = !self.closed.swap(true, Relaxed);
        self.driver.post(Command::Fail(why.clone()));
        if is_first {
            // A meeting after the failure returns once the coordinator has been told.
            self.driver.meet(None).ok();
            if let Some(embedded) = self.release() {
                embedded.abort(why);
            }
        }
    }

    /// Frees all but the embedded server, which it returns.
    fn release(&self) -> Option<Embedded> {
        self.driver.stop();
        let _reach = std::mem::replace(&mut *lock(&self.reach), Reach::Closed);
        lock(&self.embedded).take()
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if self.check_process().is_err() {
            // Dropping these would stop the parent's server, or wait for threads that are not here.
            std::mem::forget((
                self.driver.clone(),
                self.gpus.clone(),
                self.embedded.get_mut().ok().and_then(Option::take),
            ));
        } else if std::thread::panicking() {
            self.abort("its thread panicked");
        } else if let Err(error) = self.close() {
            tracing::warn!("close: {error}");
            self.abort("its store was dropped from inside a call");
        }
    }
}
