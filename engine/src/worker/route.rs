//! The worker's end of its link to one lane.

use std::collections::VecDeque;
use std::io;

use rowire_transport::Grant;

use super::op::Chunk;
use crate::error::{Error, Peer};
use crate::protocol::channel::Channel;
use crate::protocol::frame::{CONFIRM, Header, Kind};
use crate::protocol::table::TableId;

/// Pulled chunks that may be on their way at once: enough to fill a fast, long link, and few
/// enough that an urgent pull is not kept waiting.
const WINDOW: usize = 16;

/// A frame whose answer is due.
pub(super) struct Question {
    /// The op that asked; `None` for a barrier.
    pub op: Option<(TableId, u64)>,
    /// The values asked for, and their bytes; `None` for a confirmation.
    pub chunk: Option<(Chunk, usize)>,
}

pub(crate) struct Route {
    pub(super) channel: Channel,
    pub(super) server: Peer,
    questions: VecDeque<Question>,
    /// The bytes of values that were asked for and have not come.
    due: usize,
    /// Bare frames that wait for credit.
    backlog: VecDeque<Header>,
    /// The lane's slices that have unapplied pushes of ours.
    pub(super) unsettled: usize,
    _grant: Option<Grant>,
}

impl Route {
    pub fn new(channel: Channel, server: Peer, grant: Option<Grant>) -> Route {
        let (questions, backlog) = Default::default();
        Route { channel, server, questions, due: 0, backlog, unsettled: 0, _grant: grant }
    }

    pub(super) fn lost(&self, error: io::Error) -> Error {
        // An error of our own, such as a GPU's, is no fault of the server's.
        error
            .downcast()
            .unwrap_or_else(|error| Error::lost(&self.server, format_args!("is gone: {error}")))
    }

    /// Whether the lane owes us anything.
    pub(super) fn is_expecting(&self) -> bool {
        !self.questions.is_empty() || self.unsettled > 0
    }

    /// Whether it needs driving even if no call waits.
    pub(super) fn is_busy(&self) -> bool {
        !self.questions.is_empty() || !self.backlog.is_empty() || self.channel.unsent() > 0
    }

    /// Whether a sleeping wait may depend on it.
    pub(super) fn is_needed(&self) -> bool {
        self.is_expecting() || self.is_busy() || self.channel.wants_credit()
    }

    pub(super) fn may_pull(&self) -> bool {
        self.due < WINDOW * self.channel.chunk()
    }

    pub(super) fn asked(&mut self, question: Question) {
        self.due += question.chunk.as_ref().map_or(0, |(_, bytes)| *bytes);
        self.questions.push_back(question);
    }

    pub(super) fn next_question(&mut self) -> Option<(&Question, &mut Channel)> {
        Some((self.questions.front()?, &mut self.channel))
    }

    pub(super) fn answered(&mut self) -> Option<Question> {
        let question = self.questions.pop_front()?;
        self.due -= question.chunk.as_ref().map_or(0, |(_, bytes)| *bytes);
        Some(question)
    }

    /// Sends a frame without a payload, when there is credit.
    pub(super) fn post(&mut self, header: Header) {
        self.backlog.push_back(header);
    }

    /// Asks the lane to say when it has handled everything sent or posted so far.
    pub(super) fn post_flush(&mut self) {
        self.post(Header::new(Kind::Flush, 0).flagged(CONFIRM, true));
    }

    pub(super) fn is_flushing(&self) -> bool {
        !self.backlog.is_empty() || self.questions.iter().any(|question| question.op.is_none())
    }

    /// Says whether anything moved.
    pub(super) fn flush(&mut self) -> io::Result<bool> {
        let posted = self.backlog.len();
        while let Some(&header) = self.backlog.front()
            && self.channel.can_send(0)?
        {
            self.channel.send(header, &[])?;
            self.backlog.pop_front();
            if header.has(CONFIRM) {
                self.asked(Question { op: None, chunk: None });
            }
        }
        Ok(self.channel.flush()? || self.backlog.len() < posted)
    }
}
