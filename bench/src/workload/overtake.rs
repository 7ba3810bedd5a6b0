//! Small pulls from one table, while large pushes stream to another.
//!
//! Worker 0 pulls and the last worker pushes, so in a job of one worker they share its links.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use rowire::{DType, Init, Pending, Pinned, Store, Table, Update};

use super::dense::pattern;
use super::{Outcome, agrees, floats};
use crate::timing::{Interval, Stopwatch};
use crate::{Result, Size, Steps};

const PULLED: usize = 64;
/// Before each pull, so that the pulls meet the stream at every stage of a push.
const PAUSE: Duration = Duration::from_millis(1);
/// Enough that the stream does not run dry during a slow pull.
const IN_FLIGHT: usize = 4;

/// The outcome has the times of the pulls, and the interval of the stream.
pub(crate) fn run(store: &Store, pushed: Size, steps: Steps) -> Result<Outcome> {
    let (rank, len) = (store.rank().unwrap_or(0), pushed.0 / size_of::<f32>());
    let small = store.init("small", Init::value(&Vec::from_iter(pattern().take(PULLED))))?;
    let large = store.init("large", Init::zeros(&[len], DType::F32).update(Update::ADD))?;
    // Worker 0 sets it when it has pulled enough.
    let enough = store.init("enough", Init::zeros(&[1], DType::U8))?;
    let pushes = rank + 1 == store.num_workers();
    let mut stream = pushes.then(|| Stream::start(store, &large)).transpose()?;
    store.barrier()?;

    let (mut watch, mut wrong) = (Stopwatch::new(steps), 0);
    if rank == 0 {
        for _ in steps.all() {
            stream.iter_mut().try_for_each(Stream::refill)?;
            std::thread::sleep(PAUSE);
            let mut out = [0.0f32; PULLED];
            watch.time(|| small.pull(&mut out))?;
            wrong += u64::from(!agrees(&out, pattern()));
        }
        enough.write(&[1u8])?;
    }
    let mut outcome = Outcome { seconds: watch.seconds(), wrong, ..Outcome::default() };
    if let Some(stream) = stream {
        outcome.add(stream.run_until(&enough)?);
    }
    [small, large, enough].iter().try_for_each(|table| store.delete(table.key()))?;
    Ok(outcome)
}

/// Async pushes, each of which adds 1 to every element.
struct Stream<'a> {
    table: &'a Table,
    ones: Arc<Pinned>,
    flying: VecDeque<Pending<Arc<Pinned>>>,
    pushes: usize,
    interval: Interval,
}

impl<'a> Stream<'a> {
    /// Nothing is in flight until the first [`Stream::refill`].
    fn start(store: &Store, table: &'a Table) -> Result<Stream<'a>> {
        let mut ones = store.empty(table.shape(), DType::F32)?;
        floats(&mut ones).fill(1.0);
        // The table's pages are touched for the first time.
        table.push(&ones)?;
        let (ones, interval) = (Arc::new(ones), Interval::begin());
        Ok(Stream { table, ones, flying: VecDeque::new(), pushes: 1, interval })
    }

    fn refill(&mut self) -> Result<()> {
        while self.flying.front().is_some_and(Pending::is_done) {
            self.land()?;
        }
        while self.flying.len() < IN_FLIGHT {
            let push = self.table.start(self.ones.clone(), |call, ones| call.push(&**ones))?;
            self.flying.push_back(push);
            self.pushes += 1;
        }
        Ok(())
    }

    /// Waits for the oldest push.
    fn land(&mut self) -> Result<()> {
        if let Some(push) = self.flying.pop_front() {
            push.wait()?;
            self.interval = self.interval.extend(self.table.len() * size_of::<f32>());
        }
        Ok(())
    }

    /// Goes on until `flag` is set, and then sees that the table has had every push.
    fn run_until(mut self, flag: &Table) -> Result<Outcome> {
        let mut set = [0u8];
        while set == [0] {
            self.refill()?;
            self.land()?;
            flag.pull(&mut set)?;
        }
        (0..self.flying.len()).try_for_each(|_| self.land())?;
        let mut sums = vec![0.0f32; self.table.len()];
        self.table.pull(&mut sums)?;
        // Adding 1 to a float changes nothing from there on.
        let expected = self.pushes.min(1 << f32::MANTISSA_DIGITS) as f32;
        let wrong = u64::from(!agrees(&sums, std::iter::repeat(expected)));
        Ok(Outcome { wrong, interval: Some(self.interval), ..Outcome::default() })
    }
}
