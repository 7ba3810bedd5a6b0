//! A slice that lives in GPU memory, and is updated there.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use rowire_kernels::cuda::{DeviceMemory, Result, Rows, Span};
use rowire_kernels::{Context, DType, Optimizer, Pick, Tensor, TensorMut};

use super::pool::Device;
use super::work::{Placed, Work};
use super::{GpuSink, GpuSource, Gpus, lock};

/// Packed values for a [`GpuStorage`].
#[derive(Clone, Copy)]
pub enum Values<'a> {
    /// Of this dtype, on the host.
    Host(DType, &'a [u8]),
    /// Made ready on the slice's own GPU, through the same [`Gpus`].
    Device(&'a GpuSource),
}

impl Values<'_> {
    /// The dtype of the values.
    pub fn dtype(&self) -> DType {
        match self {
            Values::Host(dtype, _) => *dtype,
            Values::Device(outflow) => outflow.dtype(),
        }
    }
}

/// What is done with a round's sum.
pub enum Change<'a> {
    /// It replaces the values.
    Assign,
    /// It is added to them.
    Add,
    /// It is the gradient of this optimizer's step of this number.
    Step(&'a Optimizer, u64),
    /// A function gets it, and a copy of the values to change. The copy is kept if it returns true.
    Call(&'a mut dyn FnMut(Tensor<'_>, TensorMut<'_>) -> bool),
}

/// Each method has finished with the GPU when it returns. It takes the memory that it needs before
/// it changes anything, so running out leaves the slice as it was. A chunk needs none of the GPU's
/// beyond the workspace, and can do without pinned memory, so memory cannot run out between the
/// chunks of a round either.
pub struct GpuStorage {
    gpus: Arc<Gpus>,
    device: Arc<Device>,
    dtype: DType,
    width: usize,
    values: DeviceMemory,
    /// The weights of a 16-bit slice under an optimizer, as `float32`.
    master: Option<DeviceMemory>,
    moments: [Option<DeviceMemory>; 2],
    /// What a load will put in the place of the master weights and the moments.
    spare: [Option<DeviceMemory>; 3],
    workspace: Arc<Mutex<DeviceMemory>>,
}

impl GpuStorage {
    /// `rows` by `width` zeros.
    pub fn new(
        gpus: &Arc<Gpus>,
        ordinal: u32,
        dtype: DType,
        rows: usize,
        width: usize,
    ) -> Result<GpuStorage> {
        let device = gpus.device(ordinal)?;
        let values = zeros(&device, rows * width * dtype.size())?;
        Ok(GpuStorage {
            gpus: gpus.clone(),
            workspace: device.workspace()?,
            device,
            dtype,
            width,
            values,
            master: None,
            moments: [None, None],
            spare: Default::default(),
        })
    }

    /// Gives an optimizer state arrays of `lens` elements; with `keep`, only those that it lacks.
    pub fn reserve_state(&mut self, lens: [usize; 2], keep: bool) -> Result<()> {
        let (dtype, size, mut new) = (self.dtype, self.dtype.summed().size(), [None, None]);
        for (index, len) in lens.into_iter().enumerate() {
            if len > 0 && !(keep && self.moments[index].is_some()) {
                new[index] = Some(zeros(&self.device, len * size)?);
            }
        }
        if dtype != dtype.summed() && self.master.is_none() {
            let master = self.device.allocate(self.values.span().len / dtype.size() * size)?;
            // SAFETY: both arrays are ours, and device memory waits for its stream when dropped.
            unsafe { self.device.gpu.sum(dtype, master.span(), &[self.values.span()], false)? };
            self.master = Some(master);
        }
        for (moment, new) in self.moments.iter_mut().zip(new) {
            *moment = new.or(moment.take().filter(|_| keep));
        }
        Ok(())
    }

    /// Frees what [`GpuStorage::reserve_state`] gave.
    pub fn free_state(&mut self) {
        (self.master, self.moments) = Default::default();
    }

    fn state(&self) -> [Option<Span>; 3] {
        let arrays = [&self.master, &self.moments[0], &self.moments[1]];
        arrays.map(|array| array.as_ref().map(DeviceMemory::span))
    }

    /// The sizes of the master weights and the moments, which the next methods number from 0.
    pub fn state_bytes(&self) -> [Option<usize>; 3] {
        self.state().map(|array| array.map(|array| array.len))
    }

    /// Copies some `bytes` of an array of state to the host.
    pub fn read_state(&self, index: usize, bytes: Range<usize>, out: &mut [u8]) -> Result<()> {
        let Some(span) = self.state()[index] else { return Ok(()) };
        let whole = Placed { device: self.device.clone(), span };
        Work::new(&self.gpus).download(out, &whole.slice(bytes))
    }

    /// Replaces the `at` part of an array of state. Its rows are distinct.
    pub fn write_state(&mut self, index: usize, at: Pick<'_>, packed: &[u8]) -> Result<()> {
        let Some(array) = self.state()[index] else { return Ok(()) };
        let (dtype, all) = (self.dtype.summed(), Rows::span(0..at.len()));
        assert!(at.hull().end * dtype.size() <= array.len);
        self.in_workspace(|work| {
            let (_, packed) = self.admit(work, Values::Host(dtype, packed))?;
            let to = work.rows(&self.device, at)?;
            // SAFETY: the spans are ours or the work's, and the rows were checked against the array.
            unsafe { work.on(&self.device).copy(dtype, array, to, packed, all) }
        })
    }

    /// Makes the spare arrays so many `bytes` of zeros.
    pub fn set_aside(&mut self, bytes: [Option<usize>; 3]) -> Result<()> {
        for (spare, bytes) in self.spare.iter_mut().zip(bytes) {
            if spare.as_ref().map(|spare| spare.span().len) != bytes {
                *spare = bytes.map(|bytes| zeros(&self.device, bytes)).transpose()?;
            }
        }
        Ok(())
    }

    /// Replaces the state by the spare arrays, except where it is to `keep` its own.
    pub fn adopt_spare(&mut self, keep: [bool; 3]) {
        let ([first, second], spare) = (&mut self.moments, std::mem::take(&mut self.spare));
        let state = [&mut self.master, first, second];
        for ((array, spare), keep) in state.into_iter().zip(spare).zip(keep) {
            *array = array.take().filter(|_| keep).or(spare);
        }
    }

    /// Copies the `at` part to the host.
    pub fn read(&self, at: Pick<'_>, packed: &mut [u8]) -> Result<()> {
        let mut work = Work::new(&self.gpus);
        let from = self.pick(&mut work, at)?;
        work.download(packed, &from)
    }

    /// Gives the `at` part to a pull whose home is this slice's GPU.
    pub fn read_into(&self, at: Pick<'_>, inflow: &mut GpuSink) -> Result<()> {
        let (to, from) = (inflow.on_home(), inflow.work.rows(&self.device, at)?);
        // SAFETY: `to` lives as long as the inflow's work, and `values` waits for its stream.
        unsafe {
            inflow.work.on(&self.device).copy(
                self.dtype,
                to.span,
                Rows::span(0..at.len()),
                self.values.span(),
                from,
            )
        }
    }

    /// Replaces the `at` part, whose rows are distinct.
    pub fn write(&mut self, at: Pick<'_>, values: Values<'_>) -> Result<()> {
        self.in_workspace(|work| self.queue_write(work, at, values))
    }

    /// Changes the `at` part, whose rows are distinct, by a round's sum over `divisor`.
    pub fn apply(
        &mut self,
        change: Change<'_>,
        at: Pick<'_>,
        sums: Values<'_>,
        divisor: u32,
    ) -> Result<()> {
        self.in_workspace(|work| self.queue_change(work, change, at, sums, divisor))
    }

    /// Waits for the work that `queue` queues. Slices on one GPU take turns, as its stream has them do.
    fn in_workspace(&self, queue: impl FnOnce(&mut Work) -> Result<()>) -> Result<()> {
        let workspace = lock(&self.workspace);
        let mut work = Work::new(&self.gpus);
        // SAFETY: `work` is dropped before the lock.
        unsafe { work.lend(Placed { device: self.device.clone(), span: workspace.span() }) };
        queue(&mut work).and_then(|()| work.wait())
    }

    fn queue_write(&self, work: &mut Work, at: Pick<'_>, values: Values<'_>) -> Result<()> {
        let (dtype, all) = (self.dtype, Rows::span(0..at.len()));
        let ((_, packed), to) = (self.admit(work, values)?, work.rows(&self.device, at)?);
        if let Some(master) = &self.master {
            let wide = self.widen(work, dtype, packed, at.len())?;
            // SAFETY: the spans are ours or the work's, and the rows were checked against the slice.
            unsafe { work.on(&self.device).copy(dtype.summed(), master.span(), to, wide, all)? };
        }
        // SAFETY: as above.
        unsafe { work.on(&self.device).copy(dtype, self.values.span(), to, packed, all) }
    }

    fn queue_change(
        &self,
        work: &mut Work,
        change: Change<'_>,
        at: Pick<'_>,
        sums: Values<'_>,
        divisor: u32,
    ) -> Result<()> {
        let (dtype, all) = (self.dtype, Rows::span(0..at.len()));
        let ((given, mut sums), to) = (self.admit(work, sums)?, work.rows(&self.device, at)?);
        // The sums may be the caller's own tensor, so they are never changed in place.
        if given != dtype.summed() || divisor > 1 {
            sums = self.widen(work, given, sums, at.len())?;
        }
        let (gpu, values) = (work.on(&self.device), self.values.span());
        // SAFETY: the spans are ours or the work's, and the rows were checked against the slice.
        unsafe {
            if divisor > 1 {
                gpu.divide(dtype, sums, divisor)?;
            }
            match change {
                Change::Assign => gpu.narrow(dtype, values, to, sums, all)?,
                Change::Add => gpu.add(dtype, values, to, sums)?,
                Change::Step(optimizer, step) => {
                    let span =
                        |array: &Option<DeviceMemory>| array.as_ref().map(DeviceMemory::span);
                    let (master, state) = (
                        span(&self.master),
                        self.moments.each_ref().map(|moment| span(moment).unwrap_or_default()),
                    );
                    gpu.step(
                        dtype.summed(),
                        optimizer,
                        step,
                        master.unwrap_or(values),
                        state,
                        self.width,
                        to,
                        sums,
                    )?;
                    master.map_or(Ok(()), |master| gpu.narrow(dtype, values, to, master, to))?;
                }
                Change::Call(updater) => self.call(work, updater, at, to, sums)?,
            }
        }
        Ok(())
    }

    fn call(
        &self,
        work: &mut Work,
        updater: &mut dyn FnMut(Tensor<'_>, TensorMut<'_>) -> bool,
        at: Pick<'_>,
        to: Rows,
        sums: Span,
    ) -> Result<()> {
        let (dtype, device, all) = (self.dtype, &self.device, Rows::span(0..at.len()));
        let (pushed, stored) = (
            work.scratch(device, at.len() * dtype.size())?,
            work.gather(dtype, &self.whole(), at)?,
        );
        // SAFETY: both spans are the work's.
        unsafe { work.on(device).narrow(dtype, pushed.span, all, sums, all)? };
        work.wait()?;
        let (context, shape) = (Context::Cuda(device.ordinal()), [at.len()]);
        let address =
            |placed: &Placed| std::ptr::without_provenance_mut(placed.span.address as usize);
        // SAFETY: the scratch is ours alone, has this many elements, and outlives the call.
        let views = unsafe {
            (
                Tensor::from_raw(address(&pushed), dtype, context, &shape, None),
                TensorMut::from_raw(address(&stored), dtype, context, &shape, None),
            )
        };
        let stream = views.0.cuda_stream();
        let keep = updater(views.0, views.1);
        // Whatever the updater queued must end before the scratch is read, or reused.
        device.follow(stream)?;
        let gpu = work.on(device);
        if keep {
            // SAFETY: the spans are ours or the work's.
            unsafe { gpu.copy(dtype, self.values.span(), to, stored.span, all)? };
        }
        Ok(())
    }

    fn whole(&self) -> Placed {
        Placed { device: self.device.clone(), span: self.values.span() }
    }

    /// The `at` part, packed.
    fn pick(&self, work: &mut Work, at: Pick<'_>) -> Result<Placed> {
        let (extent, size) = (at.extent(), self.dtype.size());
        match at.row_ids() {
            None => Ok(self.whole().slice(extent.start * size..extent.end * size)),
            Some(_) => work.gather(self.dtype, &self.whole(), at),
        }
    }

    fn admit(&self, work: &mut Work, values: Values<'_>) -> Result<(DType, Span)> {
        Ok(match values {
            Values::Device(outflow) => (outflow.dtype(), outflow.on_home().span),
            Values::Host(dtype, bytes) => {
                // SAFETY: every caller drops `work` before it gives the bytes back.
                (
                    dtype,
                    unsafe { work.admit(&Tensor::from_bytes(bytes, dtype), Some(&self.device))? }
                        .span,
                )
            }
        })
    }

    /// A copy of `len` values, in the summing dtype.
    fn widen(&self, work: &mut Work, given: DType, values: Span, len: usize) -> Result<Span> {
        let wide = work.scratch(&self.device, len * given.summed().size())?.span;
        // SAFETY: both spans live as long as `work`.
        unsafe { work.on(&self.device).sum(given, wide, &[values], false)? };
        Ok(wide)
    }
}

fn zeros(device: &Device, len: usize) -> Result<DeviceMemory> {
    let memory = device.allocate(len)?;
    // SAFETY: the memory is new, and waits for its stream when dropped.
    unsafe { device.gpu.zero(memory.span())? };
    Ok(memory)
}
