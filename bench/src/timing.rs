//! Timing steps, and summing the times up.

use std::ops::Range;
use std::time::Instant;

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
    fn percentiles_interpolate() {
        assert_eq!(percentile(&mut [4.0, 1.0, 2.0, 9.0], 50.0), 3.0);
        assert_eq!(percentile(&mut [100.0, 0.0], 99.0), 99.0);
        assert_eq!(percentile(&mut [7.0], 99.0), 7.0);
        assert!(percentile(&mut [], 50.0).is_nan());
    }
}
