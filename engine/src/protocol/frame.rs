//! The frames that workers and lanes exchange: a fixed header, and a payload.
//!
//! A frame that carries or asks for values names either a span of the slice's elements (`rows` is
//! 0), or the same columns of some rows. Its payload is the row ids, padded, and then the values.

use std::io;
use std::ops::Range;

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

macro_rules! kinds {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// What a frame says.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Kind { $($(#[$doc])* $name,)* }

        const KINDS: &[Kind] = &[$(Kind::$name),*];
    };
}

kinds! {
    /// To a lane: part of the sender's share of `round`. Spans come in order from element 0.
    Push,
    /// To a lane: the sender's [`HELD`] share of `round` may now be applied.
    Release,
    /// To a lane: values that replace the table's.
    Write,
    /// To a lane: a request for values. Workers ask only when the answer need not wait.
    Pull,
    /// To a lane: the rule from `round` on.
    Rule,
    /// To a lane: nothing, but for its [`CONFIRM`].
    Flush,
    /// To a lane: asks who has not finished pushing to the table's oldest open round.
    Who,
    /// The answer to a `Pull`. Answers come in the order of the requests.
    Values,
    /// An answer to a [`LEND`]: where the values may be read, and in `round` the slice's version.
    Lent,
    /// An answer to an [`IF_CHANGED`]: what the worker has read is good.
    Unchanged,
    /// The answer to a `Pull` that failed, after a `Failed` that says why.
    Refused,
    /// The answer to a [`CONFIRM`]: that frame and all before it have been handled.
    Confirmed,
    /// To a worker: `round` is applied, and the next one up to the element `start`.
    Applied,
    /// To a worker: an error that belongs to the table.
    Failed,
    /// The answer to a `Who`: `round`, and a list of ranks.
    Missing,
}

/// This frame ends its sender's share of the round.
pub(crate) const LAST: u8 = 1;
/// The sender has earlier pulls or writes outstanding, so the share must wait for a `Release`.
pub(crate) const HELD: u8 = 2;
/// The values are sums, in the table's summing dtype.
pub(crate) const SUMMED: u8 = 4;
/// The sender wants to hear of progress within the round.
pub(crate) const STREAMED: u8 = 8;
/// The sender wants a `Confirmed`.
pub(crate) const CONFIRM: u8 = 16;
/// The sender's NIC could read the span by itself.
pub(crate) const LEND: u8 = 32;
/// The sender is done with the oldest memory that it was `Lent`.
pub(crate) const RETURN: u8 = 64;
/// The sender has read the span as it was at the version in `round`.
pub(crate) const IF_CHANGED: u8 = 128;

#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Header {
    kind: u8,
    pub flags: u8,
    /// The number of row ids.
    pub rows: u16,
    pub table: TableId,
    /// The bytes of the payload, before padding.
    pub len: u32,
    /// The number of elements in the span, or of columns.
    width: u32,
    /// The first element of the span, or the first column.
    pub start: u64,
    pub round: u64,
}

impl Header {
    pub fn new(kind: Kind, table: TableId) -> Header {
        Header { kind: kind as u8, table, ..Header::default() }
    }

    pub fn with_len(self, len: usize) -> Header {
        Header { len: len as u32, ..self }
    }

    pub fn starting_at(self, start: usize) -> Header {
        Header { start: start as u64, ..self }
    }

    pub fn flagged(self, flag: u8, set: bool) -> Header {
        Header { flags: self.flags | if set { flag } else { 0 }, ..self }
    }

    pub fn in_round(self, round: u64) -> Header {
        Header { round, ..self }
    }

    /// Names a span if there are no `rows`, and their columns otherwise.
    pub fn naming(self, rows: usize, extent: Range<usize>) -> Header {
        Header { rows: rows as u16, start: extent.start as u64, width: extent.len() as u32, ..self }
    }

    pub fn lending(self, at: RemoteAddress) -> Header {
        Header { start: at.address, width: at.key, ..self }
    }

    pub fn lent(&self) -> RemoteAddress {
        RemoteAddress { address: self.start, key: self.width }
    }

    pub fn decode(bytes: &[u8]) -> io::Result<Header> {
        let header: Header = bytemuck::pod_read_unaligned(bytes);
        if usize::from(header.kind) >= KINDS.len() || header.len as usize > LARGEST_PAYLOAD {
            return Err(violation("a malformed frame"));
        }
        Ok(header)
    }

    pub fn kind(&self) -> Kind {
        KINDS[usize::from(self.kind)]
    }

    pub fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    /// The bytes of the payload that come before the values.
    pub fn ids_len(&self) -> usize {
        padded(usize::from(self.rows) * size_of::<u64>())
    }

    /// The elements named, with `ids` as the row ids, if a slice of `rows` by `width` has them.
    pub fn pick<'a>(&self, ids: &'a [u64], rows: usize, width: usize) -> io::Result<Pick<'a>> {
        let extent = self.start as usize..self.start.saturating_add(self.width.into()) as usize;
        match ids {
            [] if extent.end <= rows * width => Ok(Pick::span(extent)),
            [_, ..] if extent.end <= width => Ok(Pick::columns(ids, width, extent)),
            _ => Err(violation("elements outside the slice")),
        }
    }
}
