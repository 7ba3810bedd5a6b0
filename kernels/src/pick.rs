//! The part of an array that a kernel works on.

use std::ops::Range;

/// Equal runs of elements in a flat array: a single run, or the same columns of some rows.
///
/// Data that travels is *packed*: the runs one after another.
#[derive(Clone, Copy, Debug)]
pub struct Pick<'a> {
    pub(crate) rows: Option<&'a [u64]>,
    pub(crate) stride: usize,
    pub(crate) start: usize,
    pub(crate) width: usize,
}

impl<'a> Pick<'a> {
    /// One run of elements.
    pub fn span(elements: Range<usize>) -> Pick<'a> {
        Pick { rows: None, stride: elements.len(), start: elements.start, width: elements.len() }
    }

    /// Whole rows of an array whose rows have `width` elements.
    pub fn rows(rows: &'a [u64], width: usize) -> Pick<'a> {
        Pick::columns(rows, width, 0..width)
    }

    /// Some columns of rows that have `stride` elements.
    pub fn columns(rows: &'a [u64], stride: usize, columns: Range<usize>) -> Pick<'a> {
        Pick { rows: Some(rows), stride, start: columns.start, width: columns.len() }
    }

    /// The rows, unless this is a span.
    pub fn row_ids(&self) -> Option<&'a [u64]> {
        self.rows
    }

    /// A span's elements, or the columns of each row.
    pub fn extent(&self) -> Range<usize> {
        self.start..self.start + self.width
    }

    /// The number of runs.
    pub fn count(&self) -> usize {
        self.rows.map_or(1, <[u64]>::len)
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.count() * self.width
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The elements of the `index`th run.
    #[inline(always)]
    pub fn run(&self, index: usize) -> Range<usize> {
        let start = self.start + self.rows.map_or(0, |rows| rows[index] as usize * self.stride);
        start..start + self.width
    }

    /// The elements of every run.
    pub fn runs(&self) -> impl Iterator<Item = Range<usize>> + use<'a> {
        let pick = *self;
        (0..pick.count()).map(move |index| pick.run(index))
    }

    /// Some of its rows, if it is whole rows of `width` elements.
    pub(crate) fn some_rows(&self, rows: Range<usize>, width: usize) -> Pick<'a> {
        match self.rows {
            Some(ids) => Pick { rows: Some(&ids[rows]), ..*self },
            None => Pick::span(self.start + rows.start * width..self.start + rows.end * width),
        }
    }

    /// Whether an array of `len` elements has every run.
    pub fn is_within(&self, len: usize) -> bool {
        let last_row = self.rows.map_or(Some(0), |rows| rows.iter().copied().max());
        let end_of =
            |row: u64| row as u128 * self.stride as u128 + self.start as u128 + self.width as u128;
        last_row.is_none_or(|row| end_of(row) <= len as u128)
    }

    /// The smallest range that holds every run.
    pub fn hull(&self) -> Range<usize> {
        let Some(rows) = self.rows else { return self.extent() };
        let bounds = |(low, high): (u64, u64), &row: &u64| (low.min(row), high.max(row));
        match rows.iter().fold((u64::MAX, 0), bounds) {
            (low, high) if low > high => 0..0,
            (low, high) => {
                let start_of = |row: u64| row as usize * self.stride + self.start;
                start_of(low)..start_of(high) + self.width
            }
        }
    }
}
