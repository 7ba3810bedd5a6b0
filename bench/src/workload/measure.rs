//! What a worker's steps are timed for.

use rowire::Store;

use super::{Outcome, Traffic};
use crate::Result;
use crate::timing::{Interval, Steps, Stopwatch};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Measure {
    /// The time of each step. All of every answer is checked, between the steps.
    Steps,
    /// The payload of all workers over the time from the first's start to the last's end. The timed
    /// steps are a *race* between two barriers. Checks within it count as time, so they sample.
    Throughput,
}

pub(super) struct Timer<'a> {
    store: &'a Store,
    steps: Steps,
    measure: Measure,
    watch: Stopwatch,
    taken: usize,
    race: Option<Interval>,
}

impl Timer<'_> {
    pub fn new(store: &Store, steps: Steps, measure: Measure) -> Timer<'_> {
        Timer { store, steps, measure, watch: Stopwatch::new(steps), taken: 0, race: None }
    }

    /// Takes the next step, which moves `bytes` of payload.
    pub fn time(&mut self, bytes: usize, step: impl FnOnce() -> rowire::Result<()>) -> Result<()> {
        if self.measure == Measure::Throughput && self.taken == self.steps.warmup {
            self.store.barrier()?;
            self.race = Some(Interval::begin());
        }
        self.watch.time(step)?;
        self.taken += 1;
        if let Some(race) = &mut self.race {
            *race = race.extend(bytes);
            if self.taken == self.steps.all().end {
                self.store.barrier()?;
            }
        }
        Ok(())
    }

    /// Whether some worker's clock may be running.
    pub fn is_racing(&self) -> bool {
        self.race.is_some() && self.taken < self.steps.all().end
    }

    pub fn outcome(self, wrong: u64, traffic: Traffic) -> Outcome {
        Outcome { seconds: self.watch.seconds(), wrong, traffic, interval: self.race }
    }
}
