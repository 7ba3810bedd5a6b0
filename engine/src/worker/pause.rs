//! Standing still while the coordinator has tables saved, loaded or given a new rule.
//!
//! A paused worker finishes what it has begun, and begins nothing more. So each of its ops comes
//! wholly before the change or wholly after it, whichever thread made the call.

use super::collective::DrainStage;
use super::op::{Op, Sending};
use super::queue::Queue;
use super::scheduler::OpScheduler;
use crate::protocol::control::Request;

pub(super) struct Pause {
    number: u64,
    pulls: bool,
    stage: DrainStage,
}

/// What a queue may begin. Each limit is the number of the first op that must wait.
#[derive(Clone, Copy)]
pub(super) struct Gate {
    sends: u64,
    pulls: u64,
    /// Held rounds may be released.
    pub releases: bool,
}

impl Gate {
    pub fn lets_send(self, op: &Op) -> bool {
        op.number < self.sends
    }

    pub fn lets_fetch(self, op: &Op) -> bool {
        op.number < self.pulls || op.has_begun_to_fetch()
    }
}

#[derive(Default)]
pub(super) struct PauseState {
    current: Option<Pause>,
    /// The ops before this number have waited through a pause already.
    resumed_at: u64,
}

impl PauseState {
    pub fn begin(&mut self, number: u64, pulls: bool) {
        self.current = Some(Pause { number, pulls, stage: DrainStage::Draining });
    }

    pub fn end(&mut self, next_op: u64) {
        self.current = None;
        self.resumed_at = next_op;
    }

    pub fn is_unanswered(&self) -> bool {
        self.current.as_ref().is_some_and(|pause| pause.stage != DrainStage::Told)
    }

    pub fn gate(&self, queue: &Queue) -> Gate {
        let Some(pause) = &self.current else {
            return Gate { sends: u64::MAX, pulls: u64::MAX, releases: true };
        };
        // An op waits through one pause only, or a stream of them would starve it. Shared rounds see
        // no such stream, and there an op could be waiting for a worker that is paused.
        let first = if queue.shared { 0 } else { self.resumed_at };
        Gate {
            sends: first,
            pulls: if pause.pulls { first } else { u64::MAX },
            releases: pause.stage == DrainStage::Draining,
        }
    }

    /// Whether all that the gate lets a queue do is done.
    fn is_drained(&self, queue: &Queue, pulls: bool) -> bool {
        let gate = self.gate(queue);
        queue.ops.iter().all(|op| match op.sending {
            Sending::Waiting => !gate.lets_send(op),
            Sending::Started { .. } => false,
            // It ends when it has been confirmed.
            Sending::Done if op.sends() && !op.pushes() => false,
            Sending::Done => !(pulls && op.pulls() && gate.lets_fetch(op)),
        })
    }
}

impl OpScheduler {
    /// Says whether the pause moved on.
    pub(super) fn advance_pause(&mut self) -> bool {
        let Some(&Pause { number, pulls, stage }) = self.pause.current.as_ref() else {
            return false;
        };
        let is_drained = || self.active_queues().all(|queue| self.pause.is_drained(queue, pulls));
        let stage = match stage {
            DrainStage::Draining if is_drained() => {
                self.post_flushes();
                DrainStage::Flushing
            }
            DrainStage::Flushing if self.is_flushed() => {
                self.requests.push_back(Request::Paused(number));
                DrainStage::Told
            }
            _ => return false,
        };
        self.pause.current = Some(Pause { number, pulls, stage });
        true
    }
}
