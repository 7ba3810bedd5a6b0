//! A slice's values and optimizer state in host memory: the twin of a GPU's `GpuStorage`.

use std::io;
use std::ops::Range;

use rowire_gpu::Change;
use rowire_kernels::{Buffer, DType, Pick, Tensor, TensorMut, cpu};
use rowire_transport::{Memory, SeqlockMemory};

/// Working space that a lane's slices share.
#[derive(Default)]
pub(crate) struct Scratch {
    sums: Buffer,
    pushed: Buffer,
    pub stored: Buffer,
}

pub(crate) struct HostStorage {
    dtype: DType,
    width: usize,
    pub values: SeqlockMemory,
    /// The weights of a 16-bit slice under an optimizer, as `float32`.
    master: Option<Memory>,
    moments: [Option<Memory>; 2],
    /// What a load will put in the place of the master weights and the moments.
    spare: [Option<Memory>; 3],
}

impl HostStorage {
    pub fn new(values: SeqlockMemory, dtype: DType, width: usize) -> HostStorage {
        HostStorage {
            dtype,
            width,
            values,
            master: None,
            moments: [None, None],
            spare: Default::default(),
        }
    }

    /// Gives an optimizer state arrays of `lens` elements; with `keep`, only those that it lacks.
    pub fn reserve_state(&mut self, lens: [usize; 2], keep: bool) -> io::Result<()> {
        let (dtype, size, mut new) = (self.dtype, self.dtype.summed().size(), [None, None]);
        for (index, len) in lens.into_iter().enumerate() {
            if len > 0 && !(keep && self.moments[index].is_some()) {
                new[index] = Some(Memory::new(len * size)?);
            }
        }
        if dtype != dtype.summed() && self.master.is_none() {
            let values = self.values.bytes();
            let master = self.master.insert(Memory::new(values.len() / dtype.size() * size)?);
            cpu::sum(dtype, master, &[values], false);
        }
        for (moment, new) in self.moments.iter_mut().zip(new) {
            *moment = new.or(moment.take().filter(|_| keep));
        }
        Ok(())
    }

    pub fn free_state(&mut self) {
        (self.master, self.moments) = Default::default();
    }

    /// The master weights and the moments, which the next methods number from 0.
    fn state(&self) -> [Option<&Memory>; 3] {
        [self.master.as_ref(), self.moments[0].as_ref(), self.moments[1].as_ref()]
    }

    fn state_mut(&mut self) -> [&mut Option<Memory>; 3] {
        let [first, second] = &mut self.moments;
        [&mut self.master, first, second]
    }

    pub fn state_bytes(&self) -> [Option<usize>; 3] {
        self.state().map(|array| array.map(|array| array.len()))
    }

    pub fn read_state(&self, index: usize, bytes: Range<usize>, out: &mut [u8]) {
        self.state()[index].inspect(|array| out.copy_from_slice(&array[bytes]));
    }

    pub fn write_state(&mut self, index: usize, at: Pick<'_>, packed: &[u8]) {
        let dtype = self.dtype.summed();
        self.state_mut()[index].iter_mut().for_each(|array| cpu::scatter(dtype, array, at, packed));
    }

    /// Makes the spare arrays so many `bytes` of zeros.
    pub fn set_aside(&mut self, bytes: [Option<usize>; 3]) -> io::Result<()> {
        for (spare, bytes) in self.spare.iter_mut().zip(bytes) {
            if spare.as_ref().map(|spare| spare.len()) != bytes {
                *spare = bytes.map(Memory::new).transpose()?;
            }
        }
        Ok(())
    }

    /// Replaces the state by the spare arrays, except where it is to `keep` its own.
    pub fn adopt_spare(&mut self, keep: [bool; 3]) {
        let spare = std::mem::take(&mut self.spare);
        for ((array, spare), keep) in self.state_mut().into_iter().zip(spare).zip(keep) {
            *array = array.take().filter(|_| keep).or(spare);
        }
    }

    /// Replaces the values at `at`.
    pub fn write(&mut self, at: Pick<'_>, packed: &[u8], scratch: &mut Scratch) {
        let dtype = self.dtype;
        update(&mut self.values, dtype, at, |values| cpu::scatter(dtype, values, at, packed));
        if let Some(master) = &mut self.master {
            let wide = scratch.sums.resize(at.len() * dtype.summed().size());
            cpu::sum(dtype, wide, &[packed], false);
            cpu::scatter(dtype.summed(), master, at, wide);
        }
    }

    /// Changes the `at` part by a round's sum, `packed` as `given`, over `divisor`.
    pub fn apply(
        &mut self,
        change: Change<'_>,
        at: Pick<'_>,
        (given, packed): (DType, &[u8]),
        divisor: u32,
        scratch: &mut Scratch,
    ) {
        let HostStorage { dtype, width, ref mut values, ref mut master, ref mut moments, .. } =
            *self;
        let (all, mut sums) = (Pick::span(0..at.len()), packed);
        if given != dtype.summed() || divisor > 1 {
            let wide = scratch.sums.resize(at.len() * dtype.summed().size());
            cpu::sum(given, wide, &[packed], false);
            if divisor > 1 {
                cpu::divide(dtype, wide, divisor);
            }
            sums = wide;
        }
        match change {
            Change::Assign => {
                update(values, dtype, at, |values| cpu::narrow(dtype, values, at, sums, all))
            }
            Change::Add => update(values, dtype, at, |values| cpu::add(dtype, values, at, sums)),
            Change::Step(optimizer, step) => {
                let [first, second] =
                    moments.each_mut().map(|moment| moment.as_deref_mut().unwrap_or_default());
                let mut step = |values: &mut [u8]| {
                    let weights = cpu::Weights { values, state: [first, second], width };
                    cpu::step(dtype.summed(), optimizer, step, weights, at, sums);
                };
                let Some(master) = master else { return update(values, dtype, at, step) };
                step(master);
                update(values, dtype, at, |values| cpu::narrow(dtype, values, at, master, at));
            }
            // It works on a copy, so its failure changes nothing, and readers never wait for it.
            Change::Call(updater) => {
                let len = at.len() * dtype.size();
                let (pushed, stored) = (scratch.pushed.resize(len), scratch.stored.resize(len));
                cpu::narrow(dtype, pushed, all, sums, all);
                cpu::gather(dtype, stored, values.bytes(), at);
                if updater(Tensor::from_bytes(pushed, dtype), TensorMut::from_bytes(stored, dtype))
                {
                    update(values, dtype, at, |values| cpu::scatter(dtype, values, at, stored));
                }
            }
        }
    }
}

/// Lets `change` change the `at` part of `values`, where readers will notice.
fn update(values: &mut SeqlockMemory, dtype: DType, at: Pick<'_>, change: impl FnOnce(&mut [u8])) {
    let hull = at.hull();
    values.update(hull.start * dtype.size()..hull.end * dtype.size(), change);
}
