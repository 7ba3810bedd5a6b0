//! The frames that workers and lanes exchange: a header of 32 bytes, and a payload.
//!
//! Only this file knows the header's layout. A [`Frame`] is encoded as it is sent, and decoded once,
//! as it arrives.

use std::io;

use bytemuck::{Pod, Zeroable};
use rowire_kernels::Pick;
use rowire_transport::one_sided::RemoteAddress;

use super::table::TableId;
use super::{WHOLE_ROW_BYTES, violation};

const _: () = assert!(cfg!(target_endian = "little"), "frames are little-endian");

pub(crate) const HEADER: usize = size_of::<Header>();

/// One whole row of 16-bit floats, summed as `float32`, and its id.
pub(crate) const LARGEST_PAYLOAD: usize = 2 * WHOLE_ROW_BYTES + HEADER;

/// Payloads and id lists are padded to this, which keeps values aligned for vector loads.
pub(crate) const fn padded(len: usize) -> usize {
    len.next_multiple_of(HEADER)
}

/// What a frame says.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Frame {
    // To a lane.
    /// The payload is the form's ids, and then its values.
    Push(PushFrame),
    /// The sender's held share of `round` may now be applied.
    Release { table: TableId, round: u64 },
    /// Values that replace the table's, laid out as a push's are. With `confirm`, it is answered by
    /// `Confirmed`.
    Write { table: TableId, form: Form, confirm: bool },
    /// The payload is the form's ids. Workers ask only when the answer need not wait.
    Pull(PullFrame),
    /// The payload is the rule from `round` on. It is answered by `Confirmed`.
    SetRule { table: TableId, round: u64 },
    /// The sender's share of every later round is empty, until all members have said the same. It is
    /// answered by `Confirmed`.
    Join { table: TableId },
    /// The sender has read so many bytes of the slice in place, which the lane counts as pulled.
    Read { table: TableId, bytes: u64 },
    /// It only asks for a `Confirmed`.
    Flush,
    /// Asks who has not finished pushing to the table's oldest open round.
    AskMissing { table: TableId },

    // Answers, which come in the order of the requests.
    /// The payload is what a pull asked for.
    Values,
    /// Where the worker's NIC may read what it asked for, and the slice's version at present.
    Location { at: RemoteAddress, version: u64 },
    /// What the worker's NIC has read is good.
    Unchanged,
    /// The pull failed. A `Failed` before this says why.
    Refused,
    /// The request, and every frame before it, has been handled.
    Confirmed,

    // Notes to a worker, which may come at any time.
    /// `round` is applied, and the next one up to the element `reached`.
    Applied { table: TableId, round: u64, reached: usize },
    /// The payload is the text of an error that belongs to the table. It is the server's, or else a
    /// `disagreement` among the workers.
    Failed { table: TableId, disagreement: bool },
    /// The payload is the ranks that `round` waits for.
    Missing { table: TableId, round: u64 },
}

/// Part of the sender's share of a round. Spans come in order from element 0.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct PushFrame {
    pub table: TableId,
    pub form: Form,
    pub round: u64,
    /// It ends the share.
    pub last: bool,
    /// The sender has earlier pulls or writes outstanding, so the share must wait for a `Release`.
    pub held: bool,
    /// The values are sums, in the table's summing dtype.
    pub summed: bool,
    /// The sender wants to hear of progress within the round.
    pub streamed: bool,
}

/// A request for values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct PullFrame {
    pub table: TableId,
    pub form: Form,
    pub mode: PullMode,
}

/// How a pull's values are to travel. `server/remote_read.rs` explains the remote reads.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum PullMode {
    /// In a `Values` frame.
    Send,
    /// The sender's NIC could read them by itself, given their `Location`.
    RemoteRead,
    /// The sender has finished with the oldest `Location` that it was given. It read the values at
    /// this version of the slice, if it read them at all.
    AfterRemoteRead(Option<u64>),
}

/// Which elements of a slice a frame carries or asks for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Form {
    /// Consecutive elements.
    Span { start: usize, len: usize },
    /// So many whole rows, whose ids begin the payload.
    Rows(usize),
    /// Some columns of one wide row, whose id begins the payload.
    Columns { start: usize, len: usize },
}

impl Form {
    /// The number of row ids.
    pub fn ids(self) -> usize {
        match self {
            Form::Span { .. } => 0,
            Form::Rows(count) => count,
            Form::Columns { .. } => 1,
        }
    }

    /// The bytes of the payload that come before the values.
    pub fn ids_len(self) -> usize {
        padded(self.ids() * size_of::<u64>())
    }

    /// The elements named, in a slice of `rows` by `width` that has the rows `ids`.
    pub fn pick(self, ids: &[u64], rows: usize, width: usize) -> io::Result<Pick<'_>> {
        let fits =
            |start: usize, len, limit| start.checked_add(len).is_some_and(|end| end <= limit);
        match self {
            _ if ids.len() != self.ids() => Err(violation("the wrong number of row ids")),
            Form::Span { start, len } if fits(start, len, rows * width) => {
                Ok(Pick::span(start..start + len))
            }
            Form::Rows(_) => Ok(Pick::rows(ids, width)),
            Form::Columns { start, len } if fits(start, len, width) => {
                Ok(Pick::columns(ids, width, start..start + len))
            }
            _ => Err(violation("elements outside the slice")),
        }
    }
}

/// A frame on the wire. Each kind has its own flags, and a field that it does not use is zero.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Header {
    kind: u8,
    form: u8,
    flags: u16,
    table: TableId,
    /// The bytes of the payload, before padding.
    len: u32,
    /// The form's length, or a `Location`'s key.
    count: u32,
    /// The form's start, an `Applied`'s element, or a `Location`'s address.
    start: u64,
    /// A round, a slice's version, or a count of bytes.
    number: u64,
}

mod kind {
    pub const PUSH: u8 = 0;
    pub const RELEASE: u8 = 1;
    pub const WRITE: u8 = 2;
    pub const PULL: u8 = 3;
    pub const SET_RULE: u8 = 4;
    pub const FLUSH: u8 = 5;
    pub const ASK_MISSING: u8 = 6;
    pub const VALUES: u8 = 7;
    pub const LOCATION: u8 = 8;
    pub const UNCHANGED: u8 = 9;
    pub const REFUSED: u8 = 10;
    pub const CONFIRMED: u8 = 11;
    pub const APPLIED: u8 = 12;
    pub const FAILED: u8 = 13;
    pub const MISSING: u8 = 14;
    pub const JOIN: u8 = 15;
    pub const READ: u8 = 16;
}

mod form {
    pub const SPAN: u8 = 0;
    pub const ROWS: u8 = 1;
    pub const COLUMNS: u8 = 2;
}

impl Frame {
    /// The header of this frame with `len` bytes of payload.
    #[inline]
    pub fn encode(self, len: usize) -> [u8; HEADER] {
        let new = |kind, table, number| Header { kind, table, number, ..Header::default() };
        let header = match self {
            Frame::Push(PushFrame { table, form, round, last, held, summed, streamed }) => {
                new(kind::PUSH, table, round)
                    .with_form(form)
                    .with_flags([last, held, summed, streamed])
            }
            Frame::Release { table, round } => new(kind::RELEASE, table, round),
            Frame::Write { table, form, confirm } => {
                new(kind::WRITE, table, 0).with_form(form).with_flags([confirm])
            }
            Frame::Pull(PullFrame { table, form, mode }) => {
                let (flags, version) = match mode {
                    PullMode::Send => ([false, false, false], 0),
                    PullMode::RemoteRead => ([true, false, false], 0),
                    PullMode::AfterRemoteRead(None) => ([false, true, false], 0),
                    PullMode::AfterRemoteRead(Some(version)) => ([false, true, true], version),
                };
                new(kind::PULL, table, version).with_form(form).with_flags(flags)
            }
            Frame::SetRule { table, round } => new(kind::SET_RULE, table, round),
            Frame::Join { table } => new(kind::JOIN, table, 0),
            Frame::Read { table, bytes } => new(kind::READ, table, bytes),
            Frame::Flush => new(kind::FLUSH, 0, 0),
            Frame::AskMissing { table } => new(kind::ASK_MISSING, table, 0),
            Frame::Values => new(kind::VALUES, 0, 0),
            Frame::Location { at, version } => {
                Header { start: at.address, count: at.key, ..new(kind::LOCATION, 0, version) }
            }
            Frame::Unchanged => new(kind::UNCHANGED, 0, 0),
            Frame::Refused => new(kind::REFUSED, 0, 0),
            Frame::Confirmed => new(kind::CONFIRMED, 0, 0),
            Frame::Applied { table, round, reached } => {
                Header { start: reached as u64, ..new(kind::APPLIED, table, round) }
            }
            Frame::Failed { table, disagreement } => {
                new(kind::FAILED, table, 0).with_flags([disagreement])
            }
            Frame::Missing { table, round } => new(kind::MISSING, table, round),
        };
        bytemuck::cast(Header { len: len as u32, ..header })
    }

    /// The frame whose header is `bytes`, and the length of its payload.
    #[inline(always)]
    pub fn decode(bytes: &[u8]) -> io::Result<(Frame, usize)> {
        let header: Header = bytemuck::try_pod_read_unaligned(bytes).map_err(|_| malformed())?;
        let Header { table, number, .. } = header;
        let frame = match header.kind {
            kind::PUSH => {
                let (form, [last, held, summed, streamed]) = (header.form()?, header.flags());
                Frame::Push(PushFrame { table, form, round: number, last, held, summed, streamed })
            }
            kind::RELEASE => Frame::Release { table, round: number },
            kind::WRITE => {
                let [confirm] = header.flags();
                Frame::Write { table, form: header.form()?, confirm }
            }
            kind::PULL => {
                let mode = match header.flags() {
                    [false, false, false] => PullMode::Send,
                    [true, false, false] => PullMode::RemoteRead,
                    [false, true, false] => PullMode::AfterRemoteRead(None),
                    [false, true, true] => PullMode::AfterRemoteRead(Some(number)),
                    _ => return Err(malformed()),
                };
                Frame::Pull(PullFrame { table, form: header.form()?, mode })
            }
            kind::SET_RULE => Frame::SetRule { table, round: number },
            kind::JOIN => Frame::Join { table },
            kind::READ => Frame::Read { table, bytes: number },
            kind::FLUSH => Frame::Flush,
            kind::ASK_MISSING => Frame::AskMissing { table },
            kind::VALUES => Frame::Values,
            kind::LOCATION => {
                let at = RemoteAddress { address: header.start, key: header.count };
                Frame::Location { at, version: number }
            }
            kind::UNCHANGED => Frame::Unchanged,
            kind::REFUSED => Frame::Refused,
            kind::CONFIRMED => Frame::Confirmed,
            kind::APPLIED => {
                Frame::Applied { table, round: number, reached: header.start as usize }
            }
            kind::FAILED => {
                let [disagreement] = header.flags();
                Frame::Failed { table, disagreement }
            }
            kind::MISSING => Frame::Missing { table, round: number },
            _ => return Err(malformed()),
        };
        match header.len as usize {
            len @ ..=LARGEST_PAYLOAD => Ok((frame, len)),
            _ => Err(malformed()),
        }
    }

    /// The table that a frame to a lane is about.
    pub fn table(&self) -> Option<TableId> {
        match *self {
            Frame::Push(PushFrame { table, .. })
            | Frame::Pull(PullFrame { table, .. })
            | Frame::Release { table, .. }
            | Frame::Write { table, .. }
            | Frame::SetRule { table, .. }
            | Frame::Join { table }
            | Frame::AskMissing { table } => Some(table),
            _ => None,
        }
    }

    /// Whether a lane answers it with `Confirmed`.
    pub fn wants_confirmation(&self) -> bool {
        matches!(
            self,
            Frame::Write { confirm: true, .. }
                | Frame::SetRule { .. }
                | Frame::Join { .. }
                | Frame::Flush
        )
    }
}

impl Header {
    fn with_form(self, form: Form) -> Header {
        let (form, start, count) = match form {
            Form::Span { start, len } => (form::SPAN, start, len),
            Form::Rows(count) => (form::ROWS, 0, count),
            Form::Columns { start, len } => (form::COLUMNS, start, len),
        };
        Header { form, start: start as u64, count: count as u32, ..self }
    }

    fn form(&self) -> io::Result<Form> {
        let (start, len) = (self.start as usize, self.count as usize);
        match self.form {
            form::SPAN => Ok(Form::Span { start, len }),
            form::ROWS => Ok(Form::Rows(len)),
            form::COLUMNS => Ok(Form::Columns { start, len }),
            _ => Err(malformed()),
        }
    }

    /// The first flag is the lowest bit.
    fn with_flags<const N: usize>(self, flags: [bool; N]) -> Header {
        let bits = flags.into_iter().enumerate().map(|(bit, set)| u16::from(set) << bit);
        Header { flags: bits.sum(), ..self }
    }

    fn flags<const N: usize>(&self) -> [bool; N] {
        std::array::from_fn(|bit| self.flags >> bit & 1 == 1)
    }
}

fn malformed() -> io::Error {
    violation("a malformed frame")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_frame_decodes_to_itself() {
        let (table, round, start) = (7, 1 << 40, 1 << 50);
        let mut frames = vec![
            Frame::Release { table, round },
            Frame::SetRule { table, round },
            Frame::Flush,
            Frame::AskMissing { table },
            Frame::Values,
            Frame::Location { at: RemoteAddress { address: u64::MAX, key: 9 }, version: round },
            Frame::Unchanged,
            Frame::Refused,
            Frame::Confirmed,
            Frame::Applied { table, round, reached: start },
            Frame::Failed { table, disagreement: true },
            Frame::Failed { table, disagreement: false },
            Frame::Join { table },
            Frame::Read { table, bytes: round },
            Frame::Missing { table, round },
        ];
        for form in
            [Form::Span { start, len: 3 }, Form::Rows(70_000), Form::Columns { start, len: 3 }]
        {
            for bits in 0..16 {
                let [last, held, summed, streamed] = [1, 2, 4, 8].map(|bit| bits & bit != 0);
                frames.push(Frame::Push(PushFrame {
                    table,
                    form,
                    round,
                    last,
                    held,
                    summed,
                    streamed,
                }));
                frames.push(Frame::Write { table, form, confirm: last });
            }
            let [unread, read] = [None, Some(round)].map(PullMode::AfterRemoteRead);
            for mode in [PullMode::Send, PullMode::RemoteRead, unread, read] {
                frames.push(Frame::Pull(PullFrame { table, form, mode }));
            }
        }
        for frame in frames {
            assert_eq!(Frame::decode(&frame.encode(100)).unwrap(), (frame, 100));
        }
    }

    #[test]
    fn an_unknown_kind_or_form_and_too_long_a_payload_are_refused() {
        let frame = Frame::Write { table: 0, form: Form::Rows(1), confirm: false };
        for byte in [0, 1] {
            let mut header = frame.encode(0);
            header[byte] = 0xff;
            assert!(Frame::decode(&header).is_err());
        }
        assert!(Frame::decode(&frame.encode(LARGEST_PAYLOAD)).is_ok());
        assert!(Frame::decode(&frame.encode(LARGEST_PAYLOAD + 1)).is_err());
    }
}
