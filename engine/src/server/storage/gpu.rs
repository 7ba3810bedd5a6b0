//! A slice's values on a GPU.

use rowire_gpu::{GpuInput, GpuStorage, GpuSums};
use rowire_kernels::Pick;
use rowire_transport::SeqlockMemory;

use super::{Change, OptimizerState, RoundSums, StateArray, Storage, StorageScratch};
use crate::error::{Error, Result};
use crate::protocol::payload::{Destination, Values};

impl Storage for GpuStorage {
    fn seqlock(&self) -> Option<&SeqlockMemory> {
        None
    }

    fn read(&self, at: Pick<'_>, to: Destination<'_>) -> Result<()> {
        match to {
            Destination::Host(packed) => GpuStorage::read(self, at, packed),
            Destination::Gpu(sink) => self.read_into(at, sink),
        }
        .map_err(Error::gpu)
    }

    fn write(
        &mut self,
        at: Pick<'_>,
        values: Values<'_>,
        state: &mut OptimizerState,
        _: &mut StorageScratch,
    ) -> Result<()> {
        let [master, ..] = state.on_gpu();
        GpuStorage::write(self, at, input(values), master).map_err(Error::gpu)
    }

    fn apply(
        &mut self,
        change: Change<'_>,
        RoundSums { at, values, divisor }: RoundSums<'_>,
        state: &mut OptimizerState,
        _: &mut StorageScratch,
    ) -> Result<()> {
        let sums = GpuSums { at, values: input(values), divisor };
        match change {
            Change::Assign => self.assign(sums),
            Change::Add => self.add(sums),
            Change::Step { optimizer, step, width } => {
                self.step(sums, (optimizer, step), width, state.on_gpu())
            }
            Change::Call(updater) => self.call(sums, updater),
        }
        .map_err(Error::gpu)
    }

    fn skipped_rows(&self) -> u64 {
        GpuStorage::skipped_rows(self)
    }

    fn new_state(&self, len: usize) -> Result<StateArray> {
        GpuStorage::new_state(self, len).map(StateArray::Gpu).map_err(Error::gpu)
    }

    fn new_master(&self) -> Result<StateArray> {
        self.widened().map(StateArray::Gpu).map_err(Error::gpu)
    }
}

fn input(values: Values<'_>) -> GpuInput<'_> {
    match values {
        Values::Host(dtype, bytes) => GpuInput::Host(dtype, bytes),
        Values::Gpu(source) => GpuInput::Source(source),
    }
}
