//! What the contract allows each pull to return, worked out without links, lanes or chunks.

use std::collections::BTreeMap;

use super::program::{Call, Ids, Job, Place, Step};
use crate::protocol::WHOLE_ROW_BYTES;

/// A value that a row had, and the calls that gave it that value.
struct Version {
    value: i64,
    calls: Vec<Place>,
}

pub fn check(job: &Job, pulled: &BTreeMap<Place, Vec<i64>>) {
    for (index, table) in job.tables.iter().enumerate().filter(|(_, table)| table.width > 0) {
        let history = history(job, index);
        for (place, call) in calls(job, index) {
            let Some(ids) = &call.pull else { continue };
            for (row, values) in
                rows(ids, table.rows).into_iter().zip(pulled[&place].chunks(table.width))
            {
                let allowed = allowed(job, place, &history[row]);
                let is = |column: usize, version: &Version| {
                    values[column] == version.value * (column as i64 + 1)
                };
                let good = match table.width * size_of::<i64>() > WHOLE_ROW_BYTES {
                    true => (0..table.width)
                        .all(|column| allowed.iter().any(|version| is(column, version))),
                    false => allowed
                        .iter()
                        .any(|version| (0..table.width).all(|column| is(column, version))),
                };
                let allowed: Vec<i64> = allowed.iter().map(|version| version.value).collect();
                assert!(
                    good,
                    "step {place:?} read {} in row {row} of table {index}, not one of {allowed:?}",
                    values[0]
                );
            }
        }
    }
}

/// A pull sees its worker's earlier calls and none of its later ones, and all before a barrier.
fn allowed<'a>(job: &Job, (rank, step): Place, history: &'a [Version]) -> &'a [Version] {
    let barriers = |(rank, step): Place| {
        job.programs[rank][..step].iter().filter(|step| matches!(step, Step::Barrier)).count()
    };
    let own =
        |version: &Version| version.calls.iter().find(|call| call.0 == rank).map(|call| call.1);
    let seen = |version: &Version| match own(version) {
        Some(own) => own <= step,
        None => version.calls.iter().all(|&call| barriers(call) < barriers((rank, step))),
    };
    let first = history.iter().rposition(seen).unwrap();
    let end = history.iter().position(|version| own(version).is_some_and(|own| own > step));
    &history[first..end.unwrap_or(history.len())]
}

/// Each row's versions, oldest first.
fn history(job: &Job, index: usize) -> Vec<Vec<Version>> {
    // A change is keyed by its round; a write comes between two rounds.
    let mut changes: BTreeMap<_, Vec<(Place, &Call)>> = BTreeMap::new();
    let mut pushed = vec![0; job.programs.len()];
    for (place, call) in calls(job, index).filter(|(_, call)| !call.inputs.is_empty()) {
        pushed[place.0] += usize::from(call.pushes());
        let alone = (call.writes || !job.mode.sync).then_some(place);
        changes.entry((pushed[place.0], alone)).or_default().push((place, call));
    }
    let table = &job.tables[index];
    let mut history: Vec<_> =
        (0..table.rows).map(|_| vec![Version { value: 0, calls: Vec::new() }]).collect();
    for change in changes.values() {
        let (writes, mut sums) = (change[0].1.writes, BTreeMap::new());
        for (ids, values) in change.iter().flat_map(|(_, call)| &call.inputs) {
            for (row, value) in rows(ids, table.rows).into_iter().zip(values) {
                let sum = sums.entry(row).or_insert(0);
                *sum = if writes { *value } else { *sum + value };
            }
        }
        // Rows that are not named get a version too, since the change orders theirs as well.
        for (row, versions) in history.iter_mut().enumerate() {
            let old = versions.last().unwrap().value;
            let value = match sums.get(&row) {
                Some(sum) if table.adds && !writes => old + sum,
                Some(&sum) => sum,
                None if job.mode.sync && !writes => old,
                None => continue,
            };
            versions
                .push(Version { value, calls: change.iter().map(|&(place, _)| place).collect() });
        }
    }
    history
}

fn calls(job: &Job, table: usize) -> impl Iterator<Item = (Place, &Call)> {
    let steps = job.programs.iter().enumerate().flat_map(|(rank, program)| {
        program.iter().enumerate().map(move |(index, step)| ((rank, index), step))
    });
    steps.filter_map(move |(place, step)| match step {
        Step::Call(call) if call.table == table => Some((place, call)),
        _ => None,
    })
}

fn rows(ids: &Ids, all: usize) -> Vec<usize> {
    ids.as_ref()
        .map_or_else(|| (0..all).collect(), |ids| ids.iter().map(|&id| id as usize).collect())
}
