//! What an async job's rows may hold when workers die and come back, by when calls began and ended.
//!
//! Only one rank changes a row. Of each process that had the rank, the row has taken the first so
//! many changes, once each. A dead process's last changes may land after its successor's first.

use std::collections::{BTreeMap, BTreeSet};

use super::cluster::Trace;
use super::model::{check_row, rows};
use super::program::{Call, Job, Step};
use super::worker::Record;

/// What one call does to one row.
struct Change<'a> {
    record: &'a Record,
    replaces: bool,
    value: i64,
    /// The turn by which the contract says that it is applied.
    certain: u64,
}

/// One row's changes, by process and in order.
type Chains<'a> = BTreeMap<usize, Vec<Change<'a>>>;

pub fn check(job: &Job, trace: &Trace) {
    for (index, table) in job.tables.iter().enumerate().filter(|(_, table)| table.width > 0) {
        let chains = chains(job, trace, index);
        let states: Vec<_> = chains.iter().map(states).collect();
        // A reader of `None` looks when all is over.
        let allowed = |row: usize, reader: Option<&Record>| -> Vec<i64> {
            let bounds = chains[row].values().map(|chain| {
                let count = |bound: usize| {
                    chain.iter().filter(|change| must_and_may_see(reader, change)[bound]).count()
                };
                count(0)..=count(1)
            });
            let bounds: Vec<_> = bounds.collect();
            let fits = |taken: &[usize]| {
                bounds.iter().zip(taken).all(|(bound, count)| bound.contains(count))
            };
            states[row].iter().filter(|(taken, _)| fits(taken)).map(|&(_, value)| value).collect()
        };
        for (record, call) in calls(job, trace, index) {
            let (Some(ids), Some(_)) = (&call.pull, record.succeeded()) else { continue };
            for (row, values) in
                rows(ids, table.rows).into_iter().zip(record.pulled.chunks(table.width))
            {
                let reader = format_args!("worker {} at step {:?}", record.rank, record.step);
                check_row(reader, (index, row), values, &allowed(row, Some(record)));
            }
        }
        for (&(_, row), values) in trace.rows.range((index, 0)..(index + 1, 0)) {
            check_row("the end", (index, row), values, &allowed(row, None));
        }
    }
}

fn must_and_may_see(reader: Option<&Record>, change: &Change<'_>) -> [bool; 2] {
    match reader {
        None => [change.certain < u64::MAX, true],
        Some(reader) if reader.process == change.record.process => {
            [change.record.step <= reader.step; 2]
        }
        Some(reader) => {
            [change.certain < reader.began, Some(change.record.began) <= reader.succeeded()]
        }
    }
}

fn chains<'a>(job: &'a Job, trace: &'a Trace, index: usize) -> Vec<Chains<'a>> {
    let table = &job.tables[index];
    let mut chains: Vec<Chains<'_>> = (0..table.rows).map(|_| Chains::new()).collect();
    for (record, call) in calls(job, trace, index) {
        let mut sums = BTreeMap::new();
        for (ids, values) in &call.inputs {
            for (row, value) in rows(ids, table.rows).into_iter().zip(values) {
                let sum = sums.entry(row).or_insert(0);
                *sum = if call.writes { *value } else { *sum + value };
            }
        }
        let proves =
            |later: &&Record| match later.step.map(|step| job.programs[later.rank].get(step)) {
                _ if later.process != record.process || later.step < record.step => false,
                Some(Some(Step::Call(call))) => {
                    let is_the_write = call.writes && later.step == record.step;
                    call.table == index && (call.pull.is_some() || is_the_write)
                }
                // A barrier, or the close.
                _ => true,
            };
        let certain = trace.records.iter().filter(proves).filter_map(Record::succeeded).min();
        for (row, value) in sums {
            let (replaces, certain) = (call.writes || !table.adds, certain.unwrap_or(u64::MAX));
            let change = Change { record, replaces, value, certain };
            chains[row].entry(record.process).or_default().push(change);
        }
    }
    chains
}

/// Every value that a row can have, with how many changes of each chain led to it.
fn states(chains: &Chains<'_>) -> BTreeSet<(Vec<usize>, i64)> {
    let (mut states, mut fresh) = (BTreeSet::new(), vec![(vec![0; chains.len()], 0)]);
    while let Some((taken, value)) = fresh.pop() {
        if !states.insert((taken.clone(), value)) {
            continue;
        }
        for (index, chain) in chains.values().enumerate() {
            let Some(change) = chain.get(taken[index]) else { continue };
            let mut taken = taken.clone();
            taken[index] += 1;
            fresh.push((taken, if change.replaces { change.value } else { value + change.value }));
        }
    }
    states
}

fn calls<'a>(
    job: &'a Job,
    trace: &'a Trace,
    table: usize,
) -> impl Iterator<Item = (&'a Record, &'a Call)> {
    trace.records.iter().filter_map(move |record| {
        match job.programs[record.rank].get(record.step?)? {
            Step::Call(call) if call.table == table => Some((record, call)),
            _ => None,
        }
    })
}
