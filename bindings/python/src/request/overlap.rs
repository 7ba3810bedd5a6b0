//! Refusing outputs that share memory, which Rust's borrows would rule out for a Rust caller.

use std::ops::Range;

use smallvec::SmallVec;

use super::entry::Entry;
use crate::error::{Result, bail};

struct Span {
    addresses: Range<usize>,
    entry: usize,
    is_output: bool,
    /// It is filled at the end of its entry, and may lie between the elements of another like it.
    is_strided: bool,
}

impl Span {
    fn may_overlap(&self, other: &Span) -> bool {
        match (self.is_output, other.is_output) {
            (false, false) => true,
            (true, true) => self.is_strided && other.is_strided,
            _ if self.is_strided || other.is_strided => self.entry == other.entry,
            _ => self.entry == other.entry && self.addresses == other.addresses,
        }
    }
}

/// An output must be apart from every other tensor, or exactly an input of its own entry.
pub fn check(entries: &[Entry]) -> Result<()> {
    if let [only] = entries
        && only.inputs.len() + only.outputs.len() < 2
    {
        return Ok(());
    }
    let mut spans = SmallVec::<[Span; 4]>::new();
    for (entry, Entry { inputs, outputs, .. }) in entries.iter().enumerate() {
        for (tensors, is_output) in [(inputs, false), (outputs, true)] {
            spans.extend(tensors.iter().filter_map(|tensor| {
                let (extent, is_strided) = (tensor.extent(), tensor.extent().is_none());
                let addresses = extent.or_else(|| tensor.bounds().filter(|_| is_output))?;
                Some(Span { addresses, entry, is_output, is_strided })
            }));
        }
    }
    spans.sort_unstable_by_key(|span| span.addresses.start);
    for (index, span) in spans.iter().enumerate() {
        let later = spans[index + 1..].iter();
        let mut overlapping = later.take_while(|other| other.addresses.start < span.addresses.end);
        if let Some(other) = overlapping.find(|other| !span.may_overlap(other)) {
            bail!(
                Invalid,
                "pull from {}: the output shares memory with another tensor of the call; it must be apart from them, or exactly what is pushed to this key",
                entries[if span.is_output { span.entry } else { other.entry }].table.key()
            );
        }
    }
    Ok(())
}
