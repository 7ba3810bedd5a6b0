//! The worker's end of its link to one lane.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use rowire_transport::Grant;
use rowire_transport::one_sided::{Local, TransferId};

use super::selection::Chunk;
use crate::error::{Error, Peer};
use crate::protocol::channel::Channel;
use crate::protocol::frame::{CONFIRM, Header, IF_CHANGED, Kind, LEND, RETURN};
use crate::protocol::table::TableId;

/// Pulled chunks that may be on their way at once: enough to fill a fast, long link, and few
/// enough that an urgent pull is not kept waiting.
const WINDOW: usize = 16;

/// A frame whose answer is due.
pub(super) struct PendingRequest {
    /// The op that asked; `None` for a barrier.
    pub op: Option<(TableId, u64)>,
    /// `None` for a confirmation.
    pub pull: Option<Pull>,
}

/// A request for values.
pub(super) struct Pull {
    pub header: Header,
    pub chunk: Chunk,
    pub bytes: usize,
}

impl PendingRequest {
    /// Whether `answer` is one that it can have.
    pub fn allows(&self, answer: &Header) -> bool {
        match (&self.pull, answer.kind(), answer.len as usize) {
            (Some(pull), Kind::Values, len) => len == pull.bytes,
            (Some(pull), Kind::Lent, 0) => pull.header.has(LEND),
            (Some(pull), Kind::Unchanged, 0) => pull.header.has(IF_CHANGED),
            (Some(_), Kind::Refused, 0) | (None, Kind::Confirmed, 0) => true,
            _ => false,
        }
    }

    fn bytes(&self) -> usize {
        self.pull.as_ref().map_or(0, |pull| pull.bytes)
    }
}

/// Work that the NIC does by itself.
struct Transfer {
    mark: TransferId,
    /// Keeps an op from ending.
    _claim: Option<Arc<()>>,
    /// What to ask the lane afterwards.
    question: Option<PendingRequest>,
}

pub(crate) struct Route {
    /// First, so that it is dropped first: that stops the NIC.
    pub(super) channel: Channel,
    pub(super) server: Peer,
    questions: VecDeque<PendingRequest>,
    /// The bytes of values that were asked for and have not come.
    due: usize,
    /// Bare frames that wait for credit.
    backlog: VecDeque<(Header, Option<PendingRequest>)>,
    transfers: VecDeque<Transfer>,
    /// The lane's slices that have unapplied pushes of ours.
    pub(super) unsettled: usize,
    _grant: Option<Grant>,
}

impl Route {
    pub fn new(channel: Channel, server: Peer, grant: Option<Grant>) -> Route {
        let (questions, backlog, transfers) = Default::default();
        Route {
            channel,
            server,
            questions,
            due: 0,
            backlog,
            transfers,
            unsettled: 0,
            _grant: grant,
        }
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
        !(self.questions.is_empty() && self.backlog.is_empty() && self.transfers.is_empty())
            || self.channel.unsent() > 0
    }

    /// Whether a sleeping wait may depend on it.
    pub(super) fn is_needed(&self) -> bool {
        self.is_expecting() || self.is_busy() || self.channel.wants_credit()
    }

    pub(super) fn may_pull(&self) -> bool {
        self.due < WINDOW * self.channel.chunk()
    }

    pub(super) fn asked(&mut self, question: PendingRequest) {
        self.due += question.bytes();
        self.questions.push_back(question);
    }

    pub(super) fn next_question(&mut self) -> Option<(&PendingRequest, &mut Channel)> {
        Some((self.questions.front()?, &mut self.channel))
    }

    pub(super) fn answered(&mut self) -> Option<PendingRequest> {
        let question = self.questions.pop_front()?;
        self.due -= question.bytes();
        Some(question)
    }

    /// See [`Channel::send_in_place`]. A share of `claim` is kept until the NIC is done.
    pub(super) fn send_in_place(
        &mut self,
        header: Header,
        payload: Local,
        claim: &Arc<()>,
    ) -> io::Result<()> {
        let mark = self.channel.send_in_place(header, payload)?;
        self.transfers.push_back(Transfer { mark, _claim: Some(claim.clone()), question: None });
        Ok(())
    }

    /// Has the NIC read what the lane has `lent` in answer to the next question, and then asks that
    /// again. Without a `target`, it asks for the values themselves.
    pub(super) fn borrow(
        &mut self,
        lent: Header,
        target: Option<(Local, Arc<()>)>,
    ) -> io::Result<()> {
        let ((to, _claim), mut question) = (target.unzip(), self.questions.pop_front());
        if let Some(Pull { header, .. }) = question.as_mut().and_then(|asked| asked.pull.as_mut()) {
            header.flags = RETURN;
            *header = header.flagged(IF_CHANGED, to.is_some()).in_round(lent.round);
        }
        let link = self.channel.one_sided()?;
        let mark = to.map_or(TransferId(0), |to| link.read(lent.lent(), to));
        self.transfers.push_back(Transfer { mark, _claim, question });
        Ok(())
    }

    /// Sends a frame without a payload, when there is credit.
    pub(super) fn post(&mut self, header: Header) {
        let question = header.has(CONFIRM).then_some(PendingRequest { op: None, pull: None });
        self.backlog.push_back((header, question));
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
        while !self.backlog.is_empty()
            && self.channel.can_send(0)?
            && let Some((header, question)) = self.backlog.pop_front()
        {
            self.channel.send(header, &[])?;
            self.questions.extend(question);
        }
        let mut moved = self.channel.flush()? || self.backlog.len() < posted;
        while let Some(Transfer { mark, .. }) = self.transfers.front()
            && self.channel.one_sided()?.has_passed(*mark)
        {
            let question = self.transfers.pop_front().and_then(|transfer| transfer.question);
            let header = question.as_ref().and_then(|asked| Some(asked.pull.as_ref()?.header));
            self.backlog.extend(header.map(|header| (header, question)));
            moved = true;
        }
        Ok(moved)
    }
}
