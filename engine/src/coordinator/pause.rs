//! Pausing all who push, so that a save, a load or a new rule falls between their ops.

use super::Coordinator;
use super::changes::ChangeStage;
use crate::error::{Error, ErrorKind};
use crate::protocol::control::{MemberId, Notice};

impl Coordinator {
    /// Pauses the workers, the guests that may push, and the `callers`.
    pub(super) fn pause(&mut self, callers: &[(MemberId, u64)], pulls: bool) {
        self.pauses += 1;
        for (&id, member) in &self.members {
            let is_caller = || callers.iter().any(|&(caller, _)| caller == id);
            if member.welcomed && !member.is_server() && (member.may_push() || is_caller()) {
                self.paused.push(id);
                self.outbox.push_back((id, Notice::Pause { number: self.pauses, pulls }));
            }
        }
        self.stage = ChangeStage::Pausing { waiting: self.paused.iter().copied().collect() };
    }

    pub(super) fn paused(&mut self, member: MemberId, number: u64) {
        if let ChangeStage::Pausing { waiting } = &mut self.stage
            && number == self.pauses
        {
            waiting.remove(&member);
        }
    }

    /// Stops waiting for a member that has gone.
    pub(super) fn forget_paused(&mut self, member: MemberId) {
        self.paused(member, self.pauses);
        self.paused.retain(|&other| other != member);
    }

    /// Goes on with the first change if all have paused, and ends it if it has been given up.
    pub(super) fn advance_pause(&mut self) {
        let ChangeStage::Pausing { waiting } = &self.stage else { return };
        if !waiting.is_empty() && !self.changes[0].abandoned {
            return;
        }
        self.stage = ChangeStage::Idle;
        if self.changes[0].abandoned {
            self.end_first_change(Err(abandoned()));
        } else {
            self.begin_paused_change();
        }
    }

    pub(super) fn resume(&mut self) {
        if self.paused.is_empty() && self.awaiting_mode.is_empty() {
            return;
        }
        self.outbox.extend(self.paused.drain(..).map(|member| (member, Notice::Resume)));
        for arrival in std::mem::take(&mut self.awaiting_mode) {
            self.arrive(None, arrival);
        }
    }
}

pub(super) fn abandoned() -> Error {
    Error::new(
        ErrorKind::Disagreement,
        "a worker gave up or died meanwhile, so nothing was changed",
    )
}
