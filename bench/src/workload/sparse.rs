//! Pulling rows of an embedding table, and training them.
//!
//! Values and the learning rate are multiples of 1/128 and every gradient is 1, so the arithmetic
//! is exact, and a row shows how many gradients it has had.

use std::ops::RangeInclusive;

use rowire::{DType, Init, Sgd, Store, Table};

use super::ids::Popularity;
use super::{Outcome, Traffic, agrees, floats};
use crate::Result;
use crate::timing::{Steps, Stopwatch};

pub(crate) const ROWS: usize = 2_000_000;
pub(crate) const WIDTH: usize = 128;
/// The ids in one step of one worker.
pub(crate) const BATCH: usize = 16_384;
pub(crate) const BATCH_BYTES: usize = BATCH * WIDTH * size_of::<f32>();
pub(crate) const LEARNING_RATE: f32 = 1.0 / 128.0;
/// The most popular row gets about 1,500 gradients a push, and `f32` counts exactly to 2^24.
pub(super) const MOST_PUSHES: usize = 10_000;

/// The table never changes, but the ids do, so a stale answer shows.
pub(super) fn pull(store: &Store, rows: usize, steps: Steps) -> Result<Outcome> {
    let table = make_table(store, rows)?;
    let mut out = store.empty(&[BATCH, WIDTH], DType::F32)?;
    let out = floats(&mut out);
    let (mut watch, mut wrong) = (Stopwatch::new(steps), 0);
    store.barrier()?;
    let before = Traffic::of(store)?;
    for ids in Popularity::uniform(rows).batches(rank(store)).take(steps.all().len()) {
        watch.time(|| table.pull_rows(&ids, &mut *out))?;
        wrong += count_wrong(&ids, out, |_| 0..=0);
    }
    let traffic = before.until_now(store, steps)?;
    store.delete(table.key())?;
    Ok(Outcome { seconds: watch.seconds(), wrong, traffic })
}

/// A push does not wait for its update, but the next pull does. So a timed step is the push of
/// one batch and then the pull of the next, and no server works for free while we check.
pub(super) fn step(store: &Store, rows: usize, steps: Steps) -> Result<Outcome> {
    let table = make_table(store, rows)?;
    let (popularity, pushes) = (Popularity::zipf(rows), steps.all().len());
    let batches: Vec<_> = popularity.batches(rank(store)).take(pushes + 1).collect();
    // The gradients of each row: ours so far, and all that the other workers will ever push.
    let (mut ours, mut theirs) = (vec![0; rows], vec![0; rows]);
    for other in (0..store.num_workers()).filter(|&other| other != rank(store)) {
        popularity.batches(other).take(pushes).for_each(|ids| tally(&mut theirs, &ids));
    }
    let mut gradients = store.empty(&[BATCH, WIDTH], DType::F32)?;
    let mut out = store.empty(&[BATCH, WIDTH], DType::F32)?;
    let (gradients, out) = (floats(&mut gradients), floats(&mut out));
    gradients.fill(1.0);

    let (mut watch, mut wrong) = (Stopwatch::new(steps), 0);
    store.barrier()?;
    let before = Traffic::of(store)?;
    for (trained, next) in batches.iter().zip(&batches[1..]) {
        watch.time(|| {
            table.push_rows(trained, &*gradients)?;
            table.pull_rows(next, &mut *out)
        })?;
        tally(&mut ours, trained);
        wrong += count_wrong(next, out, |row| ours[row]..=ours[row] + theirs[row]);
    }
    let traffic = before.until_now(store, steps)?;
    // Now that all have pushed, a row has only one right value.
    store.barrier()?;
    table.pull_rows(&batches[0], &mut *out)?;
    wrong += count_wrong(&batches[0], out, |row| ours[row] + theirs[row]..=ours[row] + theirs[row]);
    store.delete(table.key())?;
    Ok(Outcome { seconds: watch.seconds(), wrong, traffic })
}

fn rank(store: &Store) -> u32 {
    store.rank().unwrap_or(0)
}

/// Rank 0 writes the rows. The others see them after the next barrier.
fn make_table(store: &Store, rows: usize) -> Result<Table> {
    let init = Init::zeros(&[rows, WIDTH], DType::F32).update(Sgd::new(LEARNING_RATE.into()));
    let table = store.init("embedding", init)?;
    if rank(store) == 0 {
        let mut values = Vec::new();
        for start in (0..rows).step_by(BATCH) {
            let ids: Vec<u64> = (start as u64..rows as u64).take(BATCH).collect();
            values.clear();
            ids.iter().for_each(|&id| values.extend(row_after(id, 0)));
            table.write_rows(&ids, &values)?;
        }
    }
    Ok(table)
}

/// The values of row `id`, once it has had this many gradients.
fn row_after(id: u64, gradients: u32) -> impl Iterator<Item = f32> {
    let first = first_value(id) - LEARNING_RATE * gradients as f32;
    (0..WIDTH as i32).map(move |column| first + column as f32 / WIDTH as f32)
}

fn first_value(id: u64) -> f32 {
    (id % 4093) as f32
}

fn tally(gradients: &mut [u32], ids: &[u64]) {
    ids.iter().for_each(|&id| gradients[id as usize] += 1);
}

/// Counts the rows that are torn or damaged, or have had a number of gradients that is not
/// `possible` for them.
fn count_wrong(
    ids: &[u64],
    pulled: &[f32],
    possible: impl Fn(usize) -> RangeInclusive<u32>,
) -> u64 {
    let is_wrong = |&(&id, row): &(&u64, &[f32])| {
        let gradients = ((first_value(id) - row[0]) / LEARNING_RATE) as u32;
        !(possible(id as usize).contains(&gradients) && agrees(row, row_after(id, gradients)))
    };
    ids.iter().zip(pulled.chunks_exact(WIDTH)).filter(is_wrong).count() as u64
}

#[cfg(test)]
mod tests {
    use rowire::{Config, Kind};

    use super::*;

    #[test]
    fn damaged_torn_stale_and_misplaced_rows_are_counted() {
        let wrong = |row: Vec<f32>| count_wrong(&[7], &row, |_| 2..=3);
        assert_eq!(wrong(row_after(7, 2).collect()), 0);
        assert_eq!(wrong(row_after(7, 3).collect()), 0);

        assert_eq!(wrong(row_after(7, 1).collect()), 1, "a push was lost");
        assert_eq!(wrong(row_after(7, 4).collect()), 1, "a push was applied twice");
        assert_eq!(wrong(row_after(8, 2).collect()), 1, "it is another row");
        assert_eq!(wrong(row_after(7, 3).take(64).chain(row_after(7, 2).skip(64)).collect()), 1);
        for column in [0, WIDTH - 1] {
            let mut row: Vec<f32> = row_after(7, 2).collect();
            row[column] = f32::NAN;
            assert_eq!(wrong(row), 1);
        }
    }

    #[test]
    fn a_sound_store_passes_both_workloads() {
        let store = rowire::create(Kind::Local, &Config::default()).unwrap();
        for workload in [pull, step] {
            let outcome = workload(&store, 20_000, Steps { warmup: 1, timed: 2 }).unwrap();
            assert_eq!((outcome.wrong, outcome.seconds.len()), (0, 2));
        }
    }
}
