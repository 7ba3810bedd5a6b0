//! Timing steps, and summing the times up.

use std::ops::Range;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// How often a workload's step is repeated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Steps {
    /// The first steps, which are checked but whose times are dropped.
    pub warmup: usize,
    /// The steps that count.
    pub timed: usize,
}

impl Steps {
    pub(crate) fn all(self) -> Range<usize> {
        0..self.warmup + self.timed
    }
}

/// Times every step of a run. What happens between steps is free.
pub(crate) struct Stopwatch {
    warmup: usize,
    seconds: Vec<f64>,
}

impl Stopwatch {
    pub fn new(steps: Steps) -> Stopwatch {
        Stopwatch { warmup: steps.warmup, seconds: Vec::with_capacity(steps.all().len()) }
    }

    pub fn time<T>(&mut self, step: impl FnOnce() -> T) -> T {
        let start = Instant::now();
        let result = step();
        self.seconds.push(start.elapsed().as_secs_f64());
        result
    }

    /// The time of each step after the warm-up.
    pub fn seconds(self) -> Vec<f64> {
        self.seconds.into_iter().skip(self.warmup).collect()
    }

    pub fn median(self) -> f64 {
        percentile(&mut self.seconds(), 50.0)
    }
}

/// A stretch of wall-clock time, and the payload that moved in it. Those of one host's processes
/// can be joined.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Interval {
    start: Duration,
    end: Duration,
    bytes: usize,
}

impl Interval {
    pub fn begin() -> Interval {
        let now = clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default();
        Interval { start: now, end: now, bytes: 0 }
    }

    /// Until now, with `bytes` more.
    pub fn extend(self, bytes: usize) -> Interval {
        self.join(Interval { bytes, ..Interval::begin() })
    }

    /// From the first start to the last end.
    pub fn join(self, other: Interval) -> Interval {
        let (start, end) = (self.start.min(other.start), self.end.max(other.end));
        Interval { start, end, bytes: self.bytes + other.bytes }
    }

    pub fn gigabytes_per_second(self) -> f64 {
        self.bytes as f64 / (self.end - self.start).as_secs_f64() / 1e9
    }
}

/// Interpolates between the two nearest values, as NumPy does. Of no values it is NaN.
pub(crate) fn percentile(values: &mut [f64], percent: f64) -> f64 {
    values.sort_unstable_by(f64::total_cmp);
    let place = values.len().saturating_sub(1) as f64 * percent / 100.0;
    match (values.get(place as usize), values.get(place.ceil() as usize)) {
        (Some(below), Some(above)) => below + (above - below) * place.fract(),
        _ => f64::NAN,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn workers_that_take_turns_are_no_faster_than_one() {
        let turn = |start, end| {
            let [start, end] = [start, end].map(Duration::from_secs);
            Interval { start, end, bytes: 2_000_000_000 }
        };
        assert_eq!(turn(6, 7).join(turn(5, 6)).gigabytes_per_second(), 2.0);
        assert_eq!(turn(5, 6).join(turn(5, 6)).gigabytes_per_second(), 4.0);
    }

    #[test]
    fn percentiles_interpolate() {
        assert_eq!(percentile(&mut [4.0, 1.0, 2.0, 9.0], 50.0), 3.0);
        assert_eq!(percentile(&mut [100.0, 0.0], 99.0), 99.0);
        assert_eq!(percentile(&mut [7.0], 99.0), 7.0);
        assert!(percentile(&mut [], 50.0).is_nan());
    }
}
