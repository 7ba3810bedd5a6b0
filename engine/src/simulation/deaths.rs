//! Who dies and when, and what the others may then be told.

use fastrand::Rng;

use super::cluster::Trace;
use super::program::{Job, Step};
use crate::error::{ErrorKind, Role};

#[derive(Clone, Copy, Debug)]
pub struct Death {
    pub turn: u64,
    pub role: Role,
    pub rank: usize,
    /// Another process comes for the worker's rank, and goes on from the next step.
    pub restarts: bool,
}

/// A few deaths within a job of about so many `turns`.
pub fn random(job: &Job, turns: u64, random: &mut Rng) -> Vec<Death> {
    let death = |_| {
        let (role, count) = match random.u8(..4) {
            0 => (Role::Server, job.lanes.len()),
            _ => (Role::Worker, job.programs.len()),
        };
        // The start and the end are short, and have the most ways to go wrong.
        let turn = match random.u8(..4) {
            0 => random.u64(..=turns.min(60)),
            1 => turns - random.u64(..=turns.min(60)),
            _ => random.u64(..=turns),
        };
        let restarts = role == Role::Worker && !job.mode.sync && random.u8(..4) > 0;
        Death { turn, role, rank: random.usize(..count), restarts }
    };
    (0..[1, 1, 2, 3][turns as usize % 4]).map(death).collect()
}

/// Every error names someone who had died, and only what needs the dead fails.
pub fn check_errors(job: &Job, trace: &Trace) {
    for record in &trace.records {
        let Some((turn, Err(error))) = &record.ended else { continue };
        let dead: Vec<_> = trace.deaths.iter().filter(|death| death.turn <= *turn).collect();
        let message = error.to_string();
        let named =
            dead.iter().any(|death| message.contains(&format!("{} {} at", death.role, death.rank)));
        // Once a barrier has failed for some and not for others, the workers are out of step.
        let out_of_step = dead.iter().any(|death| death.restarts) && message.contains("has left");
        assert!(
            error.kind() == ErrorKind::PeerLost && (named || out_of_step),
            "worker {} got {error:?} at step {:?}, after {dead:?}",
            record.rank,
            record.step
        );
        let fatal = job.mode.sync || dead.iter().any(|death| death.role == Role::Server);
        let meets = record
            .step
            .is_none_or(|step| matches!(job.programs[record.rank].get(step), Some(Step::Barrier)));
        assert!(fatal || meets, "worker {} did not carry on: {error:?}", record.rank);
    }
}
