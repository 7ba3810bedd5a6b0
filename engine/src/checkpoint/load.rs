//! From files to lanes, however the rows were placed when they were saved.
//!
//! A table that exists is overwritten where it lies, which keeps its handles valid and needs no
//! second copy of it. Its rows are therefore read twice: to check them, and then to apply them.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use rowire_kernels::{Buffer, Context, Pick, cpu};

use super::agent::{CheckpointAgent, LaneAccess};
use super::folder;
use super::layout::{BLOCK, Block, MOST_FIELDS, SavedLayout};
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
    /// Its table existed before the load, and so must not change until `Overwrite`.
    exists: bool,
}

/// Rows on their way to a lane.
#[derive(Default)]
struct RowBatch {
    /// Where they go in the slice, unless they are a range.
    rows: Vec<u64>,
    fields: [Buffer; MOST_FIELDS],
}

impl Load {
    fn parts(&self, server: u32, lane: u32) -> impl Iterator<Item = Arc<SliceToLoad>> {
        let tables = self.targets.iter().zip(&self.reader.manifest.tables).enumerate();
        tables.filter_map(move |(number, (LoadTarget { table, exists }, saved))| {
            let mut homes = table.placement.homes().iter();
            let slice = homes.position(|home| (home.server, home.lane) == (server, lane))?;
            let state = RuleState { rule: table.spec.rule.clone(), ..saved.state.clone() };
            Some(Arc::new(SliceToLoad {
                number,
                lane,
                table: table.clone(),
                positions: table.placement.positions(slice),
                state,
                layout: saved.layout(),
                exists: *exists,
            }))
        })
    }
}

impl<S: LaneAccess> CheckpointAgent<S> {
    /// Describes the saved tables as this job can have them.
    pub(super) fn inspect(&self, folder: &Path, servers: u32) -> Result<TaskReport> {
        let reader = CheckpointReader::open(folder)?;
        for file in 0..reader.manifest.files.len() {
            reader.index(file)?;
        }
        let mut tables = Vec::new();
        for (number, SavedTable { spec, .. }) in reader.manifest.tables.iter().enumerate() {
            let mut spec = spec.clone();
            // A store-wide updater is code and was not saved, so the table takes this store's.
            if matches!(&spec.rule, Rule::Named(name) if self.lanes.updaters().get(name).is_err())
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
            let book = match spec.spread {
                Spread::Book { .. } => Some(self.book(&reader, number, servers)?),
                _ => None,
            };
            tables.push((spec, book));
        }
        Ok(TaskReport::Found { manifest_crc: reader.manifest_crc, tables })
    }

    /// A partition book that puts each row on the server that saved it, modulo the job's `servers`.
    fn book(&self, reader: &CheckpointReader, number: usize, servers: u32) -> Result<Vec<u16>> {
        let saved = &reader.manifest.tables[number];
        let mut ids = Vec::new();
        let mut book = vec![0; saved.spec.rows()];
        for (before, slice) in saved.slices_from() {
            let server = (reader.manifest.files[slice.file].server % servers.max(1)) as u16;
            let mut listed = reader.ids(number, before, slice)?;
            let step = BLOCK / size_of::<u64>();
            for start in (0..slice.rows).step_by(step) {
                listed.read(start..slice.rows.min(start + step), &mut ids)?;
                for &id in &ids {
                    book[id as usize] = server;
                }
                self.advance(0)?;
            }
        }
        Ok(book)
    }

    /// Opens the checkpoint that server 0 found.
    pub(super) fn open(
        &self,
        folder: &Path,
        manifest_crc: u32,
        targets: &[LoadTarget],
    ) -> Result<Load> {
        let reader = CheckpointReader::open(folder).map_err(|error| match error.kind() {
            ErrorKind::NoCheckpoint => folder::unshared(folder, error),
            _ => error,
        })?;
        if reader.manifest_crc != manifest_crc {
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
            let made = self.lanes.create(table);
            made.map_err(|error| error.within(format_args!("table {}", table.spec.key)))?;
            self.advance(0)?;
        }
        let prepared = self.for_each_lane(|lane| {
            let parts: Vec<_> = load.parts(self.server, lane).collect();
            for part in &parts {
                let passes = if part.exists { 2 } else { 1 };
                self.add_to_total(passes * part.positions.len() * part.layout.row_bytes());
                self.set_rule(part, !part.exists)?;
            }
            parts.iter().try_for_each(|part| self.read(&load.reader, part, !part.exists))
        });
        prepared.map(drop)
    }

    pub(super) fn overwrite(&self, load: &Load, replaced: &[TableId]) -> Result<()> {
        replaced.iter().try_for_each(|&table| self.lanes.delete(table))?;
        let overwritten = self.for_each_lane(|lane| {
            for part in load.parts(self.server, lane).filter(|part| part.exists) {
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
        made.try_for_each(|target| self.lanes.delete(target.table.id))?;
        self.free_spares(load)
    }

    fn free_spares(&self, load: &Load) -> Result<()> {
        (0..self.lanes.lanes()).try_for_each(|lane| {
            let ids: Vec<_> = load.targets.iter().map(|target| target.table.id).collect();
            self.lanes.on_lane(lane, move |lane| {
                for id in ids {
                    if let Some(slice) = lane.slice(id) {
                        slice.weights.free_spare();
                    }
                }
                Ok(())
            })
        })
    }

    /// Makes sure that the slice can have its saved rule, and if `apply`, gives it that rule.
    fn set_rule(&self, part: &Arc<SliceToLoad>, apply: bool) -> Result<()> {
        let sent = part.clone();
        let updaters = self.lanes.updaters().clone();
        let set = self.lanes.on_lane(part.lane, move |lane| {
            let slice = lane.slice(sent.table.id).ok_or_else(deleted)?;
            if apply {
                slice.restart(sent.table.clone(), &sent.state, &updaters)
            } else {
                slice.weights.set_aside(&sent.state, &updaters)
            }
        });
        set.map_err(|error| error.within(format_args!("table {}", part.table.spec.key)))
    }

    /// Reads and checks the slice's rows, and if `apply`, gives them to the lane.
    fn read(&self, reader: &CheckpointReader, part: &Arc<SliceToLoad>, apply: bool) -> Result<()> {
        let SliceToLoad { number, table, positions, layout, .. } = &**part;
        let saved = &reader.manifest.tables[*number];
        // If both the files and the table keep rows in order, only a range of each file is read.
        // Otherwise all its ids are, and the rows of this slice are picked out.
        let by_ranges = !saved.listed && table.placement.is_natural();
        // A GPU takes blocks of this size without asking for memory.
        let bytes = if table.spec.context == Context::Cpu { BLOCK } else { WHOLE_ROW_BYTES };
        let mut batch = RowBatch::default();
        let mut whole = Buffer::default();
        // The position of each row of a block, and the indexes of those that are in this slice.
        let mut places = Vec::new();
        let mut picked = Vec::new();
        // Listed files must hold each row once, so rows are counted, and have a bit each.
        let mut found = 0;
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
                // A wide row comes in several blocks, and counts in the first.
                let fresh = if block.columns.start == 0 { count } else { 0 };
                if saved.listed {
                    for &row in batch.rows.iter().take(fresh) {
                        let (word, bit) = (row as usize / 64, 1 << (row % 64));
                        if seen[word] & bit != 0 {
                            return Err(not_a_partition(&table.spec));
                        }
                        seen[word] |= bit;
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
                    let span = layout.span(field, &block);
                    let size = field.dtype.size();
                    if count == block.rows.len() {
                        pages.read(span.start * size, out.resize(span.len() * size))?;
                    } else {
                        pages.read(span.start * size, whole.resize(span.len() * size))?;
                        let at = Pick::rows(&picked, layout.stride(field));
                        cpu::gather(field.dtype, out.resize(at.len() * size), &whole, at);
                    }
                }
                if apply {
                    let first = (before + block.rows.start).saturating_sub(positions.start);
                    let block = Block { rows: first..first + count, ..block };
                    batch = self.deliver(part.clone(), block, batch)?;
                }
            }
        }
        if saved.listed && found != positions.len() {
            return Err(not_a_partition(&table.spec));
        }
        Ok(())
    }

    /// Writes all arrays between two of the lane's frames. The rows are those that `batch` lists,
    /// or else the range of `block`.
    fn deliver(&self, part: Arc<SliceToLoad>, block: Block, batch: RowBatch) -> Result<RowBatch> {
        self.lanes.on_lane(part.lane, move |lane| {
            let weights = lane.slice_under(&part.table, &part.state)?;
            let layout = &part.layout;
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
