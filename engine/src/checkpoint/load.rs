//! From files to lanes, however the rows were placed when they were saved.
//!
//! A table that exists is overwritten where it lies, which keeps its handles valid and needs no
//! second copy of it. Its rows are therefore read twice: once to check them, and once for good.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use rowire_kernels::{Buffer, Context, Pick, cpu};

use super::agent::{CheckpointAgent, LaneAccess};
use super::folder;
use super::layout::{BLOCK, Block, SavedLayout};
use super::manifest::SavedTable;
use super::reader::{CheckpointReader, not_a_partition};
use crate::error::{ErrorKind, Result, bail};
use crate::protocol::WHOLE_ROW_BYTES;
use crate::protocol::checkpoint::{LoadTarget, RuleState, TaskReport};
use crate::protocol::table::{Rule, Spread, TableId, TableInfo, deleted};

/// A load between its second step and its third.
pub(super) struct Load {
    reader: CheckpointReader,
    /// One for each of the manifest's tables.
    targets: Vec<LoadTarget>,
}

/// A slice to fill.
struct SliceToLoad {
    /// Its table's number in the checkpoint.
    number: usize,
    lane: u32,
    table: Arc<TableInfo>,
    positions: Range<usize>,
    state: RuleState,
    layout: SavedLayout,
}

/// Rows on their way to a lane.
#[derive(Default)]
struct RowBatch {
    /// Where they go in the slice, unless they are a range.
    rows: Vec<u64>,
    fields: [Buffer; 4],
}

impl Load {
    fn parts(&self, server: u32, lane: u32) -> impl Iterator<Item = (Arc<SliceToLoad>, bool)> {
        let tables = self.targets.iter().zip(&self.reader.manifest.tables).enumerate();
        tables.filter_map(move |(number, (LoadTarget { table, exists }, saved))| {
            let mut homes = table.placement.homes().iter();
            let slice = homes.position(|home| (home.server, home.lane) == (server, lane))?;
            let state = RuleState { rule: table.spec.rule.clone(), ..saved.state.clone() };
            let (table, positions) = (table.clone(), table.placement.positions(slice));
            let part =
                SliceToLoad { number, lane, table, positions, state, layout: saved.layout() };
            Some((Arc::new(part), *exists))
        })
    }
}

impl<S: LaneAccess> CheckpointAgent<S> {
    /// Describes the saved tables as this job can have them.
    pub(super) fn inspect(&self, folder: &Path, servers: u32) -> Result<TaskReport> {
        let reader = CheckpointReader::open(folder)?;
        (0..reader.manifest.files.len()).try_for_each(|file| reader.index(file).map(drop))?;
        let mut tables = Vec::new();
        for (number, SavedTable { spec, .. }) in reader.manifest.tables.iter().enumerate() {
            let mut spec = spec.clone();
            // A local store's updater is code, so the table follows that of the store that it is in.
            if matches!(&spec.rule, Rule::Named(name) if self.site.updaters().get(name).is_err())
                && !spec.own_rule
            {
                spec.rule = Rule::Assign;
            }
            if matches!(spec.context, Context::Cuda(ordinal) if !has_gpu(ordinal)) {
                tracing::warn!(
                    "there is no {}, so {} is loaded on the host",
                    spec.context,
                    spec.key
                );
                spec.context = Context::Cpu;
            }
            // Its rows take no bytes, so nothing in the files bounds the size of its book.
            if spec.width() == 0 {
                spec.spread = Spread::Range;
            }
            let is_booked = matches!(spec.spread, Spread::Book { .. });
            tables
                .push((spec, is_booked.then(|| self.book(&reader, number, servers)).transpose()?));
        }
        Ok(TaskReport::Found { seal: reader.seal, tables })
    }

    /// Rows go back to their server, counted round and round if the job now has fewer.
    fn book(&self, reader: &CheckpointReader, number: usize, servers: u32) -> Result<Vec<u16>> {
        let (saved, mut ids) = (&reader.manifest.tables[number], Vec::new());
        let mut book = vec![0; saved.spec.rows()];
        for (before, slice) in saved.slices_from() {
            let server = (reader.manifest.files[slice.file].server % servers.max(1)) as u16;
            let (mut listed, step) = (reader.ids(number, before, slice)?, BLOCK / size_of::<u64>());
            for start in (0..slice.rows).step_by(step) {
                listed.read(start..slice.rows.min(start + step), &mut ids)?;
                ids.iter().for_each(|&id| book[id as usize] = server);
                self.advance(0)?;
            }
        }
        Ok(book)
    }

    /// Opens the checkpoint that server 0 found.
    pub(super) fn open(&self, folder: &Path, seal: u32, targets: &[LoadTarget]) -> Result<Load> {
        let reader = CheckpointReader::open(folder).map_err(|error| match error.kind() {
            ErrorKind::NoCheckpoint => folder::unshared(folder, error),
            _ => error,
        })?;
        if reader.seal != seal {
            return Err(folder::unshared(folder, "it has another checkpoint there"));
        }
        let is_alike = |(target, saved): (&LoadTarget, &SavedTable)| {
            let (ours, theirs) = (&target.table.spec, &saved.spec);
            (&ours.key, ours.dtype, &ours.shape) == (&theirs.key, theirs.dtype, &theirs.shape)
        };
        let saved = &reader.manifest.tables;
        if targets.len() != saved.len() || !targets.iter().zip(saved).all(is_alike) {
            bail!(Io, "the coordinator's tables are not the manifest's");
        }
        Ok(Load { reader, targets: targets.to_vec() })
    }

    /// Does all that can be refused, and changes no table that anyone knows of.
    pub(super) fn prepare(&self, load: &Load) -> Result<()> {
        for LoadTarget { table, .. } in load.targets.iter().filter(|target| !target.exists) {
            let made = self.site.create(table);
            made.map_err(|error| error.within(format_args!("table {}", table.spec.key)))?;
            self.advance(0)?;
        }
        let prepared = self.for_each_lane(|lane| {
            let parts: Vec<_> = load.parts(self.server, lane).collect();
            for (part, exists) in &parts {
                let passes = 1 + usize::from(*exists);
                self.expect(passes * part.positions.len() * part.layout.row_bytes());
                self.set_rule(part, !exists)?;
            }
            parts.iter().try_for_each(|(part, exists)| self.read(&load.reader, part, !exists))
        });
        prepared.map(drop)
    }

    pub(super) fn overwrite(&self, load: &Load, replaced: &[TableId]) -> Result<()> {
        replaced.iter().try_for_each(|&table| self.site.delete(table))?;
        let overwritten = self.for_each_lane(|lane| {
            for (part, _) in load.parts(self.server, lane).filter(|(_, exists)| *exists) {
                self.set_rule(&part, true)?;
                self.read(&load.reader, &part, true)?;
            }
            Ok(())
        });
        overwritten.map(drop).map_err(|error| {
            self.free_spares(load).ok();
            error.within("some rows are loaded and others are not, so load again")
        })
    }

    pub(super) fn undo(&self, load: &Load) -> Result<()> {
        let mut made = load.targets.iter().filter(|target| !target.exists);
        made.try_for_each(|target| self.site.delete(target.table.id))?;
        self.free_spares(load)
    }

    fn free_spares(&self, load: &Load) -> Result<()> {
        (0..self.site.lanes()).try_for_each(|lane| {
            let ids: Vec<_> = load.targets.iter().map(|target| target.table.id).collect();
            self.site.on_lane(lane, move |lane| {
                ids.iter()
                    .for_each(|&id| _ = lane.slice(id).map(|slice| slice.weights.free_spare()));
                Ok(())
            })
        })
    }

    /// Makes sure that the slice can have its saved rule, and if `for_good`, gives it that rule.
    fn set_rule(&self, part: &Arc<SliceToLoad>, for_good: bool) -> Result<()> {
        let (sent, updaters) = (part.clone(), self.site.updaters().clone());
        let set = self.site.on_lane(part.lane, move |lane| {
            let slice = lane.slice(sent.table.id).ok_or_else(deleted)?;
            match for_good {
                true => slice.restart(sent.table.clone(), &sent.state, &updaters),
                false => slice.weights.set_aside(&sent.state, &updaters),
            }
        });
        set.map_err(|error| error.within(format_args!("table {}", part.table.spec.key)))
    }

    /// Reads and checks the slice's rows, and if `for_good`, gives them to the lane.
    fn read(
        &self,
        reader: &CheckpointReader,
        part: &Arc<SliceToLoad>,
        for_good: bool,
    ) -> Result<()> {
        let SliceToLoad { number, table, positions, layout, .. } = &**part;
        let saved = &reader.manifest.tables[*number];
        let by_ranges = !saved.listed && table.placement.is_natural();
        // A GPU takes blocks of this size without asking for memory.
        let bytes = if table.spec.context == Context::Cpu { BLOCK } else { WHOLE_ROW_BYTES };
        let (mut batch, mut whole) = (RowBatch::default(), Buffer::default());
        let (mut places, mut picked, mut found) = (Vec::new(), Vec::new(), 0);
        let mut seen = vec![0u64; if saved.listed { positions.len().div_ceil(64) } else { 0 }];
        for (before, slice) in saved.slices_from() {
            let within = |position: usize| position.clamp(before, before + slice.rows) - before;
            let rows = if by_ranges {
                within(positions.start)..within(positions.end)
            } else {
                0..slice.rows
            };
            if rows.is_empty() {
                continue;
            }
            let mut ids = reader.ids(*number, before, slice)?;
            let fields = layout.fields.iter().map(|field| reader.field(*number, slice, field));
            let mut fields = fields.collect::<Result<Vec<_>>>()?;
            for block in layout.blocks(rows, bytes) {
                batch.rows.clear();
                picked.clear();
                if !by_ranges {
                    ids.read(block.rows.clone(), &mut places)?;
                    table.placement.to_positions(&mut places);
                    for (row, &at) in (0..).zip(&places) {
                        if positions.contains(&(at as usize)) {
                            picked.push(row);
                            batch.rows.push(at - positions.start as u64);
                        }
                    }
                }
                let count = if by_ranges { block.rows.len() } else { picked.len() };
                let fresh = if block.columns.start == 0 { count } else { 0 };
                for &row in batch.rows.iter().take(if saved.listed { fresh } else { 0 }) {
                    let (word, bit) = (&mut seen[row as usize / 64], 1 << (row % 64));
                    if std::mem::replace(word, *word | bit) & bit != 0 {
                        return Err(not_a_partition(&table.spec));
                    }
                }
                found += fresh;
                self.advance(fresh * layout.row_bytes())?;
                if count == 0 {
                    continue;
                }
                for ((field, pages), out) in
                    layout.fields.iter().zip(&mut fields).zip(&mut batch.fields)
                {
                    let (span, size) = (layout.span(field, &block), field.dtype.size());
                    if count == block.rows.len() {
                        pages.read(span.start * size, out.resize(span.len() * size))?;
                    } else {
                        pages.read(span.start * size, whole.resize(span.len() * size))?;
                        let at = Pick::rows(&picked, layout.stride(field));
                        cpu::gather(field.dtype, out.resize(at.len() * size), &whole, at);
                    }
                }
                if for_good {
                    let first = (before + block.rows.start).saturating_sub(positions.start);
                    let block = Block { rows: first..first + count, ..block };
                    batch = self.deliver(part.clone(), block, batch)?;
                }
            }
        }
        match saved.listed && found != positions.len() {
            true => Err(not_a_partition(&table.spec)),
            false => Ok(()),
        }
    }

    /// Writes all arrays between two of the lane's frames. `block` has the rows, unless `batch` does.
    fn deliver(&self, part: Arc<SliceToLoad>, block: Block, batch: RowBatch) -> Result<RowBatch> {
        self.site.on_lane(part.lane, move |lane| {
            let (weights, layout) = (lane.slice_under(&part.table, &part.state)?, &part.layout);
            for (field, packed) in layout.fields.iter().zip(&batch.fields) {
                let at = match &batch.rows[..] {
                    [] => Pick::span(layout.span(field, &block)),
                    rows => {
                        Pick::columns(rows, layout.stride(field), layout.columns(field, &block))
                    }
                };
                if !at.is_empty() {
                    weights.write_array(field.array, at, packed)?;
                }
            }
            Ok(batch)
        })
    }
}

fn has_gpu(ordinal: u32) -> bool {
    rowire_kernels::cuda::device_count().is_ok_and(|count| ordinal < count)
}
