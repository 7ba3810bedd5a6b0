//! What the contract allows each pull to return, worked out without links, lanes or chunks.

use std::collections::BTreeMap;
use std::fmt::Display;

use super::cluster::Trace;
use super::program::{Call, Ids, Job, Place, Step};
use crate::protocol::WHOLE_ROW_BYTES;

/// A value that a row had, and the calls that gave it that value.
struct Version {
    value: i64,
    calls: Vec<Place>,
}

pub fn check(job: &Job, trace: &Trace) {
    let succeeded = trace.records.iter().filter(|record| record.succeeded().is_some());
    let pulled: BTreeMap<Place, _> = succeeded
        .filter_map(|record| Some(((record.rank, record.step?), &record.pulled)))
        .collect();
    let numbers =
        |versions: &[Version]| Vec::from_iter(versions.iter().map(|version| version.value));
    for (index, table) in job.tables.iter().enumerate().filter(|(_, table)| table.width > 0) {
        let history = history(job, index);
        for (place, call) in calls(job, index) {
            let (Some(ids), Some(pulled)) = (&call.pull, pulled.get(&place)) else { continue };
            for (row, values) in rows(ids, table.rows).into_iter().zip(pulled.chunks(table.width)) {
                let allowed = numbers(allowed(job, place, &history[row]));
                check_row(format_args!("step {place:?}"), (index, row), values, &allowed);
            }
        }
        for (&(_, row), values) in trace.rows.range((index, 0)..(index + 1, 0)) {
            let first = if trace.deaths.is_empty() { history[row].len() - 1 } else { 0 };
            check_row("the end", (index, row), values, &numbers(&history[row][first..]));
        }
    }
}

/// A row is all of one number, unless it is so wide that it changes in pieces.
pub fn check_row(
    reader: impl Display,
    (table, row): (usize, usize),
    values: &[i64],
    allowed: &[i64],
) {
    let is = |column: usize, number: i64| values[column] == number * (column as i64 + 1);
    let good = match size_of_val(values) > WHOLE_ROW_BYTES {
        true => (0..values.len()).all(|column| allowed.iter().any(|&number| is(column, number))),
        false => allowed.iter().any(|&number| (0..values.len()).all(|column| is(column, number))),
    };
    let first = values[0];
    assert!(
        good,
        "{reader} read {first} in row {row} of table {table}, not all one of {allowed:?}"
    );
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

pub fn rows(ids: &Ids, all: usize) -> Vec<usize> {
    ids.as_ref()
        .map_or_else(|| (0..all).collect(), |ids| ids.iter().map(|&id| id as usize).collect())
}
