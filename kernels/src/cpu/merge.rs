//! Sorting ids, and summing the rows of repeated ones.

use std::ops::Range;

use super::number::{Stored, for_dtype};
use super::{elements, elements_mut, lookahead, prefetch, vectorized};
use crate::DType;

/// A list of ids, as its distinct ids in ascending order and the places where each stood.
/// Reusing one reuses its memory.
#[derive(Debug)]
pub struct Groups {
    ids: Vec<u64>,
    /// Places in the list, by id and then in list order.
    places: Vec<u64>,
    /// Where each id's places start, and then their end.
    starts: Vec<usize>,
    spare: Vec<u64>,
    counts: Vec<usize>,
}

impl Default for Groups {
    fn default() -> Groups {
        Groups { ids: vec![], places: vec![], starts: vec![0], spare: vec![], counts: vec![] }
    }
}

impl Groups {
    /// Groups `list`, whose ids are all below `limit`.
    pub fn build(&mut self, list: &[u64], limit: u64) {
        let bits = |count: u64| u64::BITS - count.saturating_sub(1).leading_zeros();
        let (id_bits, place_bits) = (bits(limit), bits(list.len() as u64));
        self.places.clear();
        if id_bits + place_bits <= u64::BITS {
            // An id and its place share a word, so sorting moves eight bytes an entry.
            self.places.extend(list.iter().zip(0..).map(|(id, place)| id << place_bits | place));
            if !list.is_sorted() {
                self.sort(place_bits..place_bits + id_bits);
            }
            self.split(|word| (word >> place_bits, word & ((1 << place_bits) - 1)));
        } else {
            self.places.extend(0..list.len() as u64);
            self.places.sort_by_key(|&place| list[place as usize]);
            self.split(|place| (list[place as usize], place));
        }
    }

    /// A radix sort of `places` by `bits`, given that they ascend in the bits below.
    fn sort(&mut self, bits: Range<u32>) {
        const WIDEST_DIGIT: u32 = 11;
        if self.places.len() < 512 {
            return self.places.sort_unstable();
        }
        let total = bits.end - bits.start;
        let digit_bits = total.div_ceil(total.div_ceil(WIDEST_DIGIT));
        self.spare.resize(self.places.len(), 0);
        for shift in bits.step_by(digit_bits as usize) {
            let digit = |word: u64| (word >> shift) as usize & ((1 << digit_bits) - 1);
            self.counts.clear();
            self.counts.resize(1 << digit_bits, 0);
            let (next, sorted) = (&mut self.counts[..], &mut self.spare[..]);
            self.places.iter().for_each(|&word| next[digit(word)] += 1);
            next.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
            for &word in &self.places {
                let slot = &mut next[digit(word)];
                sorted[*slot] = word;
                *slot += 1;
            }
            std::mem::swap(&mut self.places, &mut self.spare);
        }
    }

    /// Turns sorted entries into places, and notes where the id changes.
    fn split(&mut self, id_and_place: impl Fn(u64) -> (u64, u64)) {
        let len = self.places.len();
        self.ids.resize(len + 1, 0);
        self.starts.resize(len + 1, 0);
        let (mut count, mut previous) = (0, None);
        for (index, entry) in self.places.iter_mut().enumerate() {
            let (id, place) = id_and_place(*entry);
            // Written always and kept only for a new id: repeats are too irregular to branch on.
            (self.ids[count], self.starts[count], *entry) = (id, index, place);
            count += usize::from(previous.replace(id) != Some(id));
        }
        self.ids.truncate(count);
        self.starts.truncate(count);
        self.starts.push(len);
    }

    /// Forgets all but the last place of each id.
    pub fn keep_last(&mut self) {
        for group in 0..self.ids.len() {
            self.places[group] = self.places[self.starts[group + 1] - 1];
            self.starts[group] = group;
        }
        self.starts[self.ids.len()] = self.ids.len();
        self.places.truncate(self.ids.len());
    }

    /// The distinct ids, ascending.
    pub fn ids(&self) -> &[u64] {
        &self.ids
    }

    /// The places of the given ones among [`Groups::ids`].
    pub fn places(&self, groups: Range<usize>) -> &[u64] {
        &self.places[self.starts[groups.start]..self.starts[groups.end]]
    }

    /// Where each id's places start among those of all ids, and then their end.
    #[doc(hidden)]
    pub fn starts(&self) -> &[usize] {
        &self.starts
    }

    /// The bytes held, in use or not.
    pub fn capacity(&self) -> usize {
        8 * (self.ids.capacity() + self.starts.capacity() + 2 * self.places.capacity())
    }
}

/// Packs into `sums` one row for each of the groups in `which`: the sum, in list order, of the
/// `columns` of the rows at its places. The rows have `width` elements, and are numbered through
/// `tensors` from the first to the last.
pub fn merge(
    dtype: DType,
    sums: &mut [u8],
    tensors: &[&[u8]],
    width: usize,
    columns: Range<usize>,
    groups: &Groups,
    which: Range<usize>,
) {
    fn typed<T: Stored>(
        sums: &mut [u8],
        tensors: &[&[u8]],
        width: usize,
        columns: Range<usize>,
        places: &[u64],
        starts: &[usize],
    ) {
        let sums: &mut [T::Sum] = elements_mut(sums);
        let ahead = lookahead(columns.len() * size_of::<T>());
        vectorized(
            #[inline(always)]
            || {
                for (sums, group) in sums.chunks_exact_mut(columns.len()).zip(starts.windows(2)) {
                    for entry in group[0]..group[1] {
                        if let Some(&place) = places.get(entry + ahead) {
                            prefetch(row::<T>(tensors, width, place), columns.clone());
                        }
                        let values = &row::<T>(tensors, width, places[entry])[columns.clone()];
                        if entry == group[0] {
                            T::widen(sums, values);
                        } else {
                            T::add_to(sums, values);
                        }
                    }
                }
            },
        );
    }
    if !columns.is_empty() {
        let starts = &groups.starts[which.start..=which.end];
        for_dtype!(dtype, typed(sums, tensors, width, columns, &groups.places, starts));
    }
}

#[inline(always)]
fn row<'a, T: Stored>(tensors: &[&'a [u8]], width: usize, place: u64) -> &'a [T] {
    let (mut start, mut tensor) = (place as usize * width * size_of::<T>(), 0);
    while start >= tensors[tensor].len() {
        start -= tensors[tensor].len();
        tensor += 1;
    }
    elements(&tensors[tensor][start..][..width * size_of::<T>()])
}
