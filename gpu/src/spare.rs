//! Blocks of memory that are kept for later calls.

use std::collections::VecDeque;

/// Idle blocks, up to as many bytes as were ever in use at once, or a floor if that is more.
pub(super) struct Spare<T> {
    /// With their sizes, from the least recently used.
    blocks: VecDeque<(usize, T)>,
    idle: usize,
    in_use: usize,
    cap: usize,
}

impl<T> Spare<T> {
    pub fn new(floor: usize) -> Spare<T> {
        Spare { blocks: VecDeque::new(), idle: 0, in_use: 0, cap: floor }
    }

    /// An idle block of `size` bytes, which is then in use.
    pub fn take(&mut self, size: usize) -> Option<T> {
        let index = self.blocks.iter().rposition(|block| block.0 == size)?;
        self.idle -= size;
        self.count(size);
        self.blocks.remove(index).map(|(_, block)| block)
    }

    /// Counts a new block as in use.
    pub fn count(&mut self, size: usize) {
        self.in_use += size;
        self.cap = self.cap.max(self.in_use);
    }

    /// Takes a block back, and returns those that made room for it.
    pub fn give(&mut self, size: usize, block: T) -> Vec<T> {
        self.in_use -= size;
        self.idle += size;
        self.blocks.push_back((size, block));
        self.evict(self.cap)
    }

    /// Returns the oldest blocks, until at most `kept` bytes are idle. Freeing them may wait for a
    /// GPU, so it is left until the caller holds no lock.
    pub fn evict(&mut self, kept: usize) -> Vec<T> {
        let mut evicted = Vec::new();
        while self.idle > kept
            && let Some((size, block)) = self.blocks.pop_front()
        {
            self.idle -= size;
            evicted.push(block);
        }
        evicted
    }
}

/// The size of a block for `len` bytes: rounded up by at most a quarter, so that like ones share.
pub(super) fn block_size(len: usize) -> usize {
    len.max(4096).next_multiple_of(len.max(4096).next_power_of_two() / 8)
}

#[cfg(test)]
mod tests {
    use super::Spare;

    /// Uses blocks of `sizes` at once, and returns those that this evicts.
    fn call(spare: &mut Spare<usize>, sizes: &[usize]) -> Vec<usize> {
        for &size in sizes {
            if spare.take(size).is_none() {
                spare.count(size);
            }
        }
        sizes.iter().flat_map(|&size| spare.give(size, size)).collect()
    }

    #[test]
    fn the_least_recently_used_blocks_make_room() {
        let mut spare = Spare::new(10);
        for size in [4, 5, 4] {
            assert!(call(&mut spare, &[size]).is_empty());
        }
        assert_eq!(call(&mut spare, &[3]), [5]);
        assert_eq!([3, 4, 5].map(|size| spare.take(size)), [Some(3), Some(4), None]);
    }

    #[test]
    fn the_cap_follows_the_peak_in_use() {
        let mut spare = Spare::new(10);
        assert!(call(&mut spare, &[20, 30]).is_empty());
        assert_eq!(call(&mut spare, &[1]), [20]);
    }
}
