//! Pushing and pulling whole tables, as one exchange a step.
//!
//! The values are a window on a repeating pattern. Each step moves the window, so every element
//! differs from what it was in the steps before, and no input is rewritten between steps.

use rowire::{DType, Init, Store, Table};

use super::measure::{Measure, Timer};
use super::{Outcome, Traffic, agrees, floats};
use crate::{Result, Steps};

/// A prime, so that it divides neither the window's stride nor the size of any chunk.
const PERIOD: usize = 251;
/// The floats in a cache line, so that inputs keep their alignment.
const STRIDE: usize = 16;
/// How much longer than its window the pattern must be.
pub(crate) const SLACK: usize = PERIOD * STRIDE;
/// In a race, the first [`SAMPLE`] of every so many floats are checked.
const PIECE: usize = 16 << 10;
const SAMPLE: usize = 64;

pub(crate) fn pattern() -> impl Iterator<Item = f32> {
    (1..=PERIOD).cycle().map(|value| value as f32)
}

pub(crate) fn window_start(step: usize) -> usize {
    step % PERIOD * STRIDE
}

pub(crate) fn run(
    store: &Store,
    shapes: &[Vec<usize>],
    steps: Steps,
    measure: Measure,
) -> Result<Outcome> {
    let init = |(key, shape): (u32, &Vec<usize>)| store.init(key, Init::zeros(shape, DType::F32));
    let tables = (0..).zip(shapes).map(init).collect::<Result<Vec<_>, _>>()?;
    let outcome = exchange(store, &tables, steps, measure)?;
    tables.iter().try_for_each(|table| store.delete(table.key()))?;
    Ok(outcome)
}

fn exchange(store: &Store, tables: &[Table], steps: Steps, measure: Measure) -> Result<Outcome> {
    // Where each table lies in the window, and in the output.
    let (mut spans, mut len) = (Vec::new(), 0);
    for table in tables {
        let start = len;
        len += table.shape().iter().product::<usize>();
        spans.push(start..len);
    }
    let mut values = store.empty(&[len + SLACK], DType::F32)?;
    let mut out = store.empty(&[len], DType::F32)?;
    let (values, out) = (floats(&mut values), floats(&mut out));
    values.iter_mut().zip(pattern()).for_each(|(slot, value)| *slot = value);

    let (mut timer, mut wrong) = (Timer::new(store, steps, measure), 0);
    let before = Traffic::of(store)?;
    for step in steps.all() {
        let (pushed, mut rest) = (&values[window_start(step)..], &mut *out);
        let calls = tables.iter().zip(&spans).map(|(table, span)| {
            let out = rest.split_off_mut(..span.len()).unwrap_or_default();
            table.call().push(&pushed[span.clone()]).pull(out)
        });
        timer.time(2 * len * size_of::<f32>(), || store.run(calls))?;
        let checked = if timer.is_racing() { SAMPLE } else { PIECE };
        for span in &spans {
            let mut pieces =
                out[span.clone()].chunks(PIECE).zip(pushed[span.clone()].chunks(PIECE));
            wrong += u64::from(!pieces.all(|(pulled, pushed)| {
                is_sum(&pulled[..checked.min(pulled.len())], pushed, store.num_workers())
            }));
        }
    }
    Ok(timer.outcome(wrong, before.until_now(store, steps)?))
}

/// Every worker pushes the same values, and their sums are small whole numbers, so exact.
pub(crate) fn is_sum(pulled: &[f32], pushed: &[f32], workers: u32) -> bool {
    agrees(pulled, pushed.iter().map(|value| workers as f32 * value))
}

#[cfg(test)]
mod tests {
    use rowire::{Config, Kind, Update};

    use super::*;

    const STEPS: Steps = Steps { warmup: 2, timed: 3 };

    #[test]
    fn one_wrong_value_fails_its_tensor() {
        assert!(is_sum(&[2.0; 1000], &[1.0; 1000], 2));
        for (place, value) in [(0, 1.0), (500, f32::NAN), (999, 2.0f32.next_up())] {
            let mut pulled = [2.0; 1000];
            pulled[place] = value;
            assert!(!is_sum(&pulled, &[1.0; 1000], 2));
        }
    }

    #[test]
    fn every_stale_answer_is_counted() {
        // This rule takes the first push, and ignores the rest.
        let config = Config::default().updater("stale", |mut rows| {
            let pushed = rows.pushed.as_slice::<f32>().ok_or("not float32")?;
            let stored = rows.stored.as_mut_slice::<f32>().ok_or("not float32")?;
            if stored[0] == 0.0 {
                stored.copy_from_slice(pushed);
            }
            Ok(())
        });
        let store = rowire::create(Kind::Local, &config).unwrap();
        let init = || Init::zeros(&[3], DType::F32);
        for (key, measure) in [(0, Measure::Steps), (2, Measure::Throughput)] {
            let sound = store.init(key, init()).unwrap();
            let stale = store.init(key + 1, init().update(Update::named("stale"))).unwrap();
            let outcome = exchange(&store, &[sound, stale], STEPS, measure).unwrap();
            assert_eq!((outcome.wrong, outcome.seconds.len()), (4, 3));
        }
    }
}
