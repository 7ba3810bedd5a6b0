//! Making a new slice, with its first values.

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use rowire_gpu::{GpuStorage, Gpus, Values};
use rowire_kernels::{Buffer, Context, Fill, Pick, cpu};
use rowire_transport::SeqlockMemory;

use super::storage::host::HostStorage;
use super::weights::{Storage, Weights};
use crate::error::{Error, Result, bail};
use crate::protocol::table::{Source, TableInfo};
use crate::protocol::updater::Updaters;

/// Values for a GPU are made on the host, about this many bytes at a time.
const BLOCK: usize = 8 << 20;

/// A server's own rows of a table.
pub(crate) struct InitialShard<'a> {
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
    brought: Option<&InitialShard<'_>>,
    updaters: &Updaters,
    gpus: &Arc<Gpus>,
) -> Result<(Weights, Option<OwnedFd>)> {
    let (dtype, rows, width) =
        (table.spec.dtype, table.placement.positions(slice).len(), table.spec.width());
    let len = rows * width * dtype.size();
    let is_zeros = match table.spec.source {
        _ if len == 0 => true,
        Source::Fill(fill) => matches!(fill, Fill::Constant(value) if value.to_bits() == 0),
        Source::Shards if brought.is_none() => {
            bail!(Invalid, "this server brought no rows of {}", table.spec.key)
        }
        Source::Shards => false,
        Source::Value => true,
    };
    let (storage, file) = if let Context::Cuda(ordinal) = table.spec.context {
        let (mut resident, mut block) = (
            GpuStorage::new(gpus, ordinal, dtype, rows, width).map_err(Error::gpu)?,
            Buffer::default(),
        );
        let step = (BLOCK / (width * dtype.size()).max(1)).max(1);
        for start in (0..rows).step_by(step).filter(|_| !is_zeros) {
            let part = start..rows.min(start + step);
            let at = Pick::span(part.start * width..part.end * width);
            make_rows(table, slice, part, brought, block.resize(at.len() * dtype.size()));
            resident.write(at, Values::Host(dtype, &block)).map_err(Error::gpu)?;
        }
        (Storage::Gpu(resident), None)
    } else {
        let (mut values, file) = match share.then(|| SeqlockMemory::shared(len)) {
            Some(Ok((values, file))) => (values, Some(file)),
            _ => (
                SeqlockMemory::private(len)
                    .map_err(|error| Error::io(format!("allocate {len} bytes"), error))?,
                None,
            ),
        };
        if !is_zeros {
            values.update(0..len, |values| make_rows(table, slice, 0..rows, brought, values));
        }
        (Storage::Host(HostStorage::new(values, dtype, width)), file)
    };
    Ok((Weights::new(table.clone(), slice, storage, updaters)?, file))
}

/// Writes the first values of some `rows` of a slice to `values`.
fn make_rows(
    table: &TableInfo,
    slice: usize,
    rows: Range<usize>,
    brought: Option<&InitialShard<'_>>,
    values: &mut [u8],
) {
    let (TableInfo { spec, placement, .. }, width) = (table, table.spec.width());
    let first_of = |index: usize| placement.row(slice, index as u64) * width as u64;
    match (spec.source, brought) {
        (Source::Fill(fill), _) if placement.is_natural() => {
            cpu::fill(spec.dtype, values, first_of(rows.start), &fill)
        }
        (Source::Fill(fill), _) => {
            for (index, row) in rows.zip(values.chunks_exact_mut(width * spec.dtype.size())) {
                cpu::fill(spec.dtype, row, first_of(index), &fill);
            }
        }
        (Source::Shards, Some(brought)) => {
            let homes = placement.homes();
            let first = homes.partition_point(|home| home.server < homes[slice].server);
            let before = placement.positions(slice).start - placement.positions(first).start;
            cpu::gather(
                spec.dtype,
                values,
                brought.values,
                Pick::rows(&brought.order[before..][rows], width),
            );
        }
        (Source::Value | Source::Shards, _) => {}
    }
}
