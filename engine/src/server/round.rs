//! One round of one slice: shares come in, and what all have passed is applied.

use std::io;

use rowire_gpu::Values;
use rowire_kernels::{Buffer, DType, Pick};
use smallvec::SmallVec;

use super::accumulator::{Accumulator, SumLayout, SumPool};
use super::storage::host::Scratch;
use super::weights::Weights;
use crate::error::Error;
use crate::protocol::frame::{HELD, Header, LAST, STREAMED, SUMMED};
use crate::protocol::violation;

/// What a lane lends to its rounds.
#[derive(Default)]
pub(super) struct LaneScratch {
    pub scratch: Scratch,
    pool: SumPool,
    /// The lane is a local store's, whose updater sees each round in one call.
    pub local: bool,
}

/// A checked `Push` frame.
#[derive(Clone, Copy)]
pub(super) struct Part<'a> {
    pub header: Header,
    pub at: Pick<'a>,
    pub packed: &'a [u8],
}

impl Part<'_> {
    pub fn dtype(header: &Header, table: DType) -> DType {
        if header.has(SUMMED) { table.summed() } else { table }
    }
}

/// One worker's contribution.
#[derive(Default)]
struct Share {
    /// Where its next span must start.
    reached: usize,
    ended: bool,
    held: bool,
    /// Frames that came before its turn.
    early: Vec<(Header, Vec<u64>, Buffer)>,
}

#[derive(Default)]
pub(super) struct Round {
    shares: SmallVec<[Share; 1]>,
    /// In rank order, the share being added. Those after it wait.
    turn: Option<usize>,
    /// `None` while frames are applied as they come.
    layout: Option<SumLayout>,
    sum: Accumulator,
    /// The round's number for the optimizer, from when it begins to be applied.
    step: Option<u64>,
    /// Whether anything was given to the rule.
    touched: bool,
    /// After a failure, the rest of the round is taken in and dropped.
    failed: bool,
    pub failure: Option<Error>,
    /// Someone wants to hear of progress within the round.
    pub streamed: bool,
}

impl Round {
    /// Makes this a fresh round of so many `shares`, keeping its memory.
    pub fn open(&mut self, shares: usize, ordered: bool, weights: &Weights, shop: &LaneScratch) {
        let mut sum = std::mem::take(&mut self.sum);
        let mut list = std::mem::take(&mut self.shares);
        sum.clear();
        list.clear();
        list.resize_with(shares, Share::default);
        // A shared round's rule is not known until it is applied, so it keeps rows whole.
        let together = if shop.local && weights.has_updater() {
            Some(weights.rows)
        } else if shares > 1 || (weights.needs_whole_rows() && weights.table.spec.has_wide_rows()) {
            Some(1)
        } else {
            None
        };
        let layout =
            together.map(|rows| SumLayout::new(weights.dtype(), weights.rows, weights.width, rows));
        // Addition is commutative, so two shares need no order.
        let turn = (ordered && shares > 2).then_some(0);
        *self = Round { shares: list, turn, layout, sum, ..Round::default() };
    }

    /// Takes in a frame of the `rank`th share.
    pub fn take(
        &mut self,
        rank: usize,
        part: Part<'_>,
        weights: &mut Weights,
        shop: &mut LaneScratch,
    ) -> io::Result<()> {
        let Some(share) = self.shares.get_mut(rank).filter(|share| !share.ended) else {
            return Err(violation("a push to a share that has ended"));
        };
        match part.at.row_ids() {
            None if part.at.extent().start == share.reached => share.reached = part.at.extent().end,
            Some(_) if share.reached == 0 => {}
            _ => return Err(violation("a push out of order")),
        }
        (share.ended, share.held) = (part.header.has(LAST), part.header.has(HELD));
        if share.ended && share.reached != 0 && share.reached != weights.len() {
            return Err(violation("a dense push that ends early"));
        }
        self.streamed |= part.header.has(STREAMED);
        if self.turn.is_some_and(|turn| turn < rank) {
            let ids = part.at.row_ids().unwrap_or_default();
            share.early.push((part.header, ids.to_vec(), part.packed.into()));
            return Ok(());
        }
        self.add(part, weights, shop);
        while let Some(turn) =
            self.turn.filter(|&turn| turn + 1 < self.shares.len() && self.shares[turn].ended)
        {
            self.turn = Some(turn + 1);
            for (header, ids, packed) in std::mem::take(&mut self.shares[turn + 1].early) {
                let at = header.pick(&ids, weights.rows, weights.width)?;
                self.add(Part { header, at, packed: &packed }, weights, shop);
            }
        }
        Ok(())
    }

    fn add(&mut self, part: Part<'_>, weights: &mut Weights, shop: &mut LaneScratch) {
        if self.failed || part.at.is_empty() {
            return;
        }
        let given = Part::dtype(&part.header, weights.dtype());
        let result = match self.layout {
            Some(layout) => self.sum.add(layout, part.at, given, part.packed, &mut shop.pool),
            None => {
                let step = *self.step.get_or_insert_with(|| weights.begin_round());
                weights.apply(step, part.at, Values::Host(given, part.packed), &mut shop.scratch)
            }
        };
        self.note(result);
    }

    pub fn note(&mut self, result: Result<(), Error>) {
        if let Err(error) = result {
            (self.failed, self.failure) = (true, Some(error));
        }
    }

    pub fn release(&mut self, rank: usize) {
        self.shares.get_mut(rank).into_iter().for_each(|share| share.held = false);
    }

    /// No share will add below this element; `usize::MAX` once all have ended.
    pub fn frontier(&self) -> usize {
        let passed = |(rank, share): (usize, &Share)| match share {
            _ if share.held || self.turn.is_some_and(|turn| turn < rank) => 0,
            Share { ended: true, .. } => usize::MAX,
            Share { reached, .. } => *reached,
        };
        self.shares.iter().enumerate().map(passed).min().unwrap_or(0)
    }

    /// Applies all that is final, and returns up to where; `usize::MAX` ends the round.
    pub fn advance(&mut self, weights: &mut Weights, shop: &mut LaneScratch) -> usize {
        let frontier = self.frontier();
        if frontier == 0 || self.failed {
            return if frontier == usize::MAX { frontier } else { 0 };
        }
        let step = *self.step.get_or_insert_with(|| weights.begin_round());
        let Some(layout) = self.layout else { return frontier };
        let (dtype, touched) = (weights.dtype().summed(), &mut self.touched);
        let mut result = self.sum.drain(layout, frontier, &mut shop.pool, |at, sums| {
            *touched = true;
            weights.apply(step, at, Values::Host(dtype, sums), &mut shop.scratch)
        });
        if frontier == usize::MAX && shop.local && !self.touched {
            result =
                weights.apply(step, Pick::span(0..0), Values::Host(dtype, &[]), &mut shop.scratch);
        }
        self.note(result);
        if frontier == usize::MAX { frontier } else { self.sum.applied() }
    }

    /// The ranks whose shares have not all come.
    pub fn missing(&self) -> impl Iterator<Item = u32> {
        (0..)
            .zip(&self.shares)
            .filter(|(_, share)| !share.ended || share.held)
            .map(|(rank, _)| rank)
    }
}
