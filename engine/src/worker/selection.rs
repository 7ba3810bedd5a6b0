//! The rows that an op names, split by slice and cut into chunks.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use rowire_kernels::Pick;
use rowire_kernels::cpu::Groups;

use super::op::Action;
use crate::lock;
use crate::protocol::frame::Header;
use crate::protocol::table::{TableInfo, TableSpec};

/// A pull fetches a row again for each so many repeats, which bounds the work that a chunk makes.
const MOST_COPIES: usize = 32;

/// The memory of idle selections that is kept for reuse.
const SPARE_BYTES: usize = 64 << 20;

/// Which rows an op names.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Rows {
    #[default]
    All,
    /// Those of [`Selection::groups`].
    Sorted,
    /// Those of [`Selection::ids`], to fetch.
    Listed,
}

/// An op's traffic with one slice. Its rows' elements, laid end to end, are cut into chunks.
#[derive(Debug, Default)]
pub(super) struct Leg {
    /// Its range of the op's rows.
    pub entries: Range<usize>,
    /// The elements sent, and whether the last frame was.
    pub sent: usize,
    pub ended: bool,
    /// The elements asked for or read.
    pub fetched: usize,
    /// Updates spoiled a read of the slice, so it is read in short stretches.
    pub contended: bool,
}

/// An op's lists. They are reused from op to op, so the steady state allocates nothing.
#[derive(Debug, Default)]
pub(crate) struct Selection {
    pub(super) rows: Rows,
    /// One for each slice.
    pub(super) legs: Vec<Leg>,
    /// The caller's ids. Planning makes them positions or, if listed, rows of each leg's slice.
    pub ids: Vec<u64>,
    /// Where each of `ids` goes in the output. Empty if they are still in order.
    pub(super) places: Vec<u64>,
    pub(super) groups: Groups,
    pub(super) scratch: Vec<u64>,
    /// A route holds a share of it for each transfer that a NIC makes with the op's tensors.
    pub(super) claim: Arc<()>,
}

impl Selection {
    /// Plans for every row.
    pub fn all(&mut self, table: &TableInfo) {
        self.cut(Rows::All, table, |_, slice| table.placement.positions(slice).end);
    }

    /// Plans for the distinct rows of `self.ids`: sorted by position, and so by slice.
    pub fn sort(&mut self, table: &TableInfo, action: Option<&Action>) {
        table.placement.to_positions(&mut self.ids);
        self.groups.build(&self.ids, table.spec.rows() as u64);
        match action {
            Some(Action::Write) => self.groups.keep_last(),
            Some(_) => {}
            None => self.groups.limit(MOST_COPIES),
        }
        self.cut(Rows::Sorted, table, |plan, slice| {
            let end = table.placement.positions(slice).end as u64;
            plan.groups.ids().partition_point(|&position| position < end)
        });
    }

    /// Plans to fetch the rows `self.ids`: dealt out by slice, and otherwise in the caller's order.
    pub fn list(&mut self, table: &TableInfo) {
        let (placement, count) = (&table.placement, self.ids.len());
        placement.to_positions(&mut self.ids);
        self.places.clear();
        self.cut(Rows::Listed, table, |_, _| 0);
        if let [only] = &mut self.legs[..] {
            only.entries = 0..count;
            return;
        }
        self.ids
            .iter()
            .for_each(|&position| self.legs[placement.slice_at(position)].entries.end += 1);
        self.legs
            .iter_mut()
            .fold(0, |start, leg| start + std::mem::replace(&mut leg.entries, start..start).end);
        self.places.resize(count, 0);
        self.scratch.resize(count, 0);
        for (place, &position) in (0..).zip(&self.ids) {
            let slice = placement.slice_at(position);
            let entry = &mut self.legs[slice].entries.end;
            self.scratch[*entry] = position - placement.positions(slice).start as u64;
            self.places[*entry] = place;
            *entry += 1;
        }
        std::mem::swap(&mut self.ids, &mut self.scratch);
    }

    /// Plans for no row at all.
    pub fn none(&mut self, table: &TableInfo) {
        self.cut(Rows::All, table, |_, _| 0);
    }

    fn cut(&mut self, rows: Rows, table: &TableInfo, end_of: impl Fn(&Selection, usize) -> usize) {
        self.rows = rows;
        self.legs.clear();
        for slice in 0..table.placement.homes().len() {
            let entries = self.legs.last().map_or(0, |leg| leg.entries.end)..end_of(self, slice);
            self.legs.push(Leg { entries, ..Leg::default() });
        }
    }

    /// The bytes held, in use or not.
    pub fn capacity(&self) -> usize {
        8 * (self.ids.capacity() + self.places.capacity() + self.scratch.capacity())
            + self.groups.capacity()
    }

    /// The next chunk of a leg from the element `start`: whole rows, or a piece of a wide one, in
    /// about `budget` bytes at `size` bytes an element.
    pub(super) fn chunk(
        &self,
        spec: &TableSpec,
        slice: usize,
        start: usize,
        budget: usize,
        size: usize,
    ) -> Chunk {
        let (width, entries) = (spec.width(), &self.legs[slice].entries);
        let (row, column) =
            (start.checked_div(width).unwrap_or(0), start.checked_rem(width).unwrap_or(0));
        let (rows, columns) = if start == entries.len() * width {
            (0, 0..0)
        } else if spec.has_wide_rows() {
            (1, column..width.min(column + budget / size))
        } else {
            let id = if self.rows == Rows::All { 0 } else { size_of::<u64>() };
            ((budget / (width * size + id)).clamp(1, entries.len() - row), 0..width)
        };
        let (first, elements) = (entries.start + row, start..start + rows * columns.len());
        Chunk {
            slice,
            last: elements.end == entries.len() * width,
            elements,
            entries: first..first + rows,
            columns,
        }
    }

    /// Makes `header` name a chunk's elements.
    pub(super) fn name(&self, header: Header, chunk: &Chunk) -> Header {
        match self.rows {
            Rows::All => header.naming(0, chunk.elements.clone()),
            Rows::Sorted | Rows::Listed => {
                header.naming(chunk.entries.len(), chunk.columns.clone())
            }
        }
    }

    /// Writes a chunk's rows, as their slice numbers them, to a frame's `list` of them.
    pub(super) fn pack_ids(&self, table: &TableInfo, chunk: &Chunk, list: &mut [u8]) {
        let (ids, first) = match self.rows {
            Rows::All => return,
            Rows::Sorted => (self.groups.ids(), table.placement.positions(chunk.slice).start),
            Rows::Listed => (&self.ids[..], 0),
        };
        let packed: &mut [u64] = bytemuck::cast_slice_mut(list);
        packed
            .iter_mut()
            .zip(&ids[chunk.entries.clone()])
            .for_each(|(to, id)| *to = id - first as u64);
    }

    /// Where a chunk's values are in the slice, and in the caller's tensors. Not for sorted rows.
    pub(super) fn locate(&mut self, table: &TableInfo, chunk: &Chunk) -> (Pick<'_>, Pick<'_>) {
        let (width, Chunk { slice, elements, entries, columns, .. }) =
            (table.spec.width(), chunk.clone());
        let start = entries.start * width + columns.start;
        let in_order = Pick::span(start..start + elements.len());
        if self.rows == Rows::Listed {
            let places = self.places.get(entries.clone());
            let to =
                places.map_or(in_order, |places| Pick::columns(places, width, columns.clone()));
            return (Pick::columns(&self.ids[entries], width, columns), to);
        }
        if table.placement.is_natural() {
            return (Pick::span(elements), in_order);
        }
        let first = self.legs[slice].entries.start;
        self.scratch.clear();
        self.scratch
            .extend(entries.map(|entry| table.placement.row(slice, (entry - first) as u64)));
        (Pick::span(elements), Pick::columns(&self.scratch, width, columns))
    }
}

/// What one frame carries or asks for.
#[derive(Clone, Debug)]
pub(super) struct Chunk {
    pub slice: usize,
    /// Among the leg's elements. For a whole table, these are the slice's.
    pub elements: Range<usize>,
    /// Among the op's rows.
    pub entries: Range<usize>,
    pub columns: Range<usize>,
    /// It ends its leg.
    pub last: bool,
}

/// Selections that ops have finished with, and the bytes that they hold.
#[derive(Default)]
#[allow(clippy::vec_box, reason = "ops hold selections by box, to stay small")]
pub(crate) struct SelectionPool(Mutex<(Vec<Box<Selection>>, usize)>);

impl SelectionPool {
    pub fn take(&self) -> Box<Selection> {
        let (spare, bytes) = &mut *lock(&self.0);
        let Some(mut selection) = spare.pop() else { return Box::default() };
        *bytes -= selection.capacity();
        selection.ids.clear();
        selection
    }

    pub fn give(&self, selection: Box<Selection>) {
        let (spare, bytes) = &mut *lock(&self.0);
        if *bytes + selection.capacity() <= SPARE_BYTES {
            *bytes += selection.capacity();
            spare.push(selection);
        }
    }
}
