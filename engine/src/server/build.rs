//! Making a new slice, with its first values.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use rowire_kernels::{Fill, Pick, cpu};
use rowire_transport::Published;

use super::updater::Updaters;
use super::weights::Weights;
use crate::error::{Error, Result, bail};
use crate::protocol::table::{Source, TableInfo};

/// A server's own rows of a table.
pub(crate) struct Brought<'a> {
    pub values: &'a [u8],
    /// Where each row is in `values`, by ascending id.
    pub order: &'a [u64],
}

/// Makes the `slice`th slice of `table`. With `share`, it also tries to return a file by which
/// other processes can read it.
pub(crate) fn build(
    table: &Arc<TableInfo>,
    slice: usize,
    share: bool,
    brought: Option<&Brought<'_>>,
    updaters: &Updaters,
) -> Result<(Weights, Option<OwnedFd>)> {
    let TableInfo { spec, placement, .. } = &**table;
    let (dtype, width, len) =
        (spec.dtype, spec.width(), table.slice_len(slice) * spec.dtype.size());
    let (mut values, file) = match share.then(|| Published::shared(len)) {
        Some(Ok((values, file))) => (values, Some(file)),
        _ => (
            Published::private(len)
                .map_err(|error| Error::io(format!("allocate {len} bytes"), error))?,
            None,
        ),
    };
    let positions = placement.positions(slice);
    match (spec.source, brought) {
        (Source::Value, _) => {}
        (Source::Fill(Fill::Constant(value)), _) if value.to_bits() == 0 => {}
        (Source::Fill(fill), _) if placement.is_natural() => {
            values.update(0..len, |values| {
                cpu::fill(dtype, values, (positions.start * width) as u64, &fill)
            });
        }
        (Source::Fill(fill), _) => values.update(0..len, |values| {
            for (index, row) in (0..).zip(values.chunks_exact_mut((width * dtype.size()).max(1))) {
                cpu::fill(dtype, row, placement.row(slice, index) * width as u64, &fill);
            }
        }),
        (Source::Shards, Some(brought)) => {
            let homes = placement.homes();
            let first = homes.partition_point(|home| home.server < homes[slice].server);
            let before = positions.start - placement.positions(first).start;
            let rows = Pick::rows(&brought.order[before..][..positions.len()], width);
            values.update(0..len, |values| cpu::gather(dtype, values, brought.values, rows));
        }
        (Source::Shards, None) if len == 0 => {}
        (Source::Shards, None) => bail!(Invalid, "this server brought no rows of {}", spec.key),
    }
    Ok((Weights::new(table.clone(), slice, values, updaters)?, file))
}
