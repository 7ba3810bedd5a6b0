//! Refusing outputs that share memory, which Rust's borrows would rule out for a Rust caller.

use rowire::foreign::Overlaps;

use super::entry::Entry;
use crate::error::Result;

/// An output must be apart from every other tensor, or exactly an input of its own entry.
pub fn check(entries: &[Entry]) -> Result<()> {
    if let [only] = entries
        && only.inputs.len() + only.outputs.len() < 2
    {
        return Ok(());
    }
    let mut overlaps = Overlaps::default();
    for (index, Entry { table, inputs, outputs, .. }) in entries.iter().enumerate() {
        inputs.iter().for_each(|input| overlaps.input(index, &input.view()));
        outputs.iter().for_each(|output| overlaps.output(index, &output.view(), table));
    }
    Ok(overlaps.check()?)
}
