//! An array that lives in GPU memory, and is updated there.

use std::sync::{Arc, Mutex};

use rowire_kernels::cuda::{DeviceMemory, DeviceRows, Error, Result, Span, skipped_len};
use rowire_kernels::{Context, DType, OptimizerSettings, Pick, Tensor, TensorMut};

use crate::pool::GpuDevice;
use crate::work::{DeviceBytes, QueuedWork, check_pick};
use crate::{GpuSink, GpuSource, Gpus, lock};

/// Packed values for a [`GpuStorage`].
#[derive(Clone, Copy)]
pub enum GpuInput<'a> {
    /// Of this dtype, on the host.
    Host(DType, &'a [u8]),
    /// Made ready on the array's own GPU, through the same [`Gpus`].
    Source(&'a GpuSource),
}

/// A round's sum for some part of a [`GpuStorage`].
#[derive(Clone, Copy)]
pub struct GpuSums<'a> {
    /// The part. Its rows are distinct.
    pub at: Pick<'a>,
    /// In the array's dtype, or in that of its sums.
    pub values: GpuInput<'a>,
    /// The values are divided by this first.
    pub divisor: u32,
}

/// The values of a slice, or one array of its optimizer's state.
///
/// Each method refuses rows that the array lacks, and values of the wrong length. It has finished
/// with the GPU when it returns, except for [`GpuStorage::read_into`].
///
/// A method takes the memory that it needs before it changes anything, so running out leaves the
/// array as it was. A chunk fits in the GPU's workspace, and can do without pinned memory, so memory
/// cannot run out between the chunks of a round.
pub struct GpuStorage {
    gpus: Arc<Gpus>,
    device: Arc<GpuDevice>,
    dtype: DType,
    memory: DeviceMemory,
    workspace: Arc<Mutex<DeviceMemory>>,
    skipped_rows: u64,
}

impl GpuStorage {
    /// `len` zeros on the GPU `ordinal`.
    pub fn new(gpus: &Arc<Gpus>, ordinal: u32, dtype: DType, len: usize) -> Result<GpuStorage> {
        let device = gpus.device(ordinal)?;
        let memory = device.allocate(len.saturating_mul(dtype.size()))?;
        // SAFETY: the memory is new, and waits for its stream when dropped.
        unsafe { device.gpu.zero(memory.span())? };
        let workspace = device.workspace()?;
        Ok(GpuStorage { gpus: gpus.clone(), device, dtype, memory, workspace, skipped_rows: 0 })
    }

    /// `len` zeros on the same GPU, in the dtype of this array's sums.
    pub fn new_state(&self, len: usize) -> Result<GpuStorage> {
        GpuStorage::new(&self.gpus, self.device.ordinal(), self.dtype.summed(), len)
    }

    /// A copy in the dtype of this array's sums.
    pub fn widened(&self) -> Result<GpuStorage> {
        let wide = self.new_state(self.elements())?;
        // SAFETY: both arrays have as many elements, and each waits for its stream when dropped.
        unsafe { self.device.gpu.sum(self.dtype, wide.span(), &[self.span()], false)? };
        Ok(wide)
    }

    /// The number of elements.
    pub fn elements(&self) -> usize {
        self.span().len / self.dtype.size()
    }

    /// How many times [`GpuStorage::step`] has skipped a row.
    pub fn skipped_rows(&self) -> u64 {
        self.skipped_rows
    }

    /// Copies the `at` part to the host.
    pub fn read(&self, at: Pick<'_>, packed: &mut [u8]) -> Result<()> {
        check_pick(at, self.dtype, self.span())?;
        check_length(at, self.dtype, packed.len())?;
        let mut work = QueuedWork::new(&self.gpus);
        let (extent, size) = (at.extent(), self.dtype.size());
        let from = match at.row_ids() {
            None => self.whole().slice(extent.start * size..extent.end * size),
            Some(_) => work.gather(self.dtype, &self.whole(), at)?,
        };
        work.download(packed, &from)
    }

    /// Queues a copy of the `at` part to a pull whose home is this array's GPU.
    pub fn read_into(&self, at: Pick<'_>, sink: &mut GpuSink) -> Result<()> {
        let to = sink.on_home();
        check_pick(at, self.dtype, self.span())?;
        self.check_device(&to.device)?;
        check_length(at, self.dtype, to.span.len)?;
        let from = sink.work.rows(&self.device, at)?;
        let gpu = sink.work.on(&self.device);
        // SAFETY: the rows were checked, `to` lives as long as the sink's work, and our memory
        // waits for its stream when dropped.
        unsafe { gpu.copy(self.dtype, to.span, all(at), self.span(), from) }
    }

    /// Replaces the `at` part, whose rows are distinct, and the same part of the `master` weights.
    pub fn write(
        &mut self,
        at: Pick<'_>,
        values: GpuInput<'_>,
        master: Option<&mut GpuStorage>,
    ) -> Result<()> {
        check_pick(at, self.dtype, self.span())?;
        let master = self.state_span(master, self.elements())?;
        self.in_workspace(|work| {
            let (given, packed) = self.admit(work, at, values)?;
            if given != self.dtype {
                return Err(Error::new(format!("cannot write {given} to {}", self.dtype)));
            }
            let to = work.rows(&self.device, at)?;
            if let Some(master) = master {
                let wide = self.widen(work, given, packed, at.len())?;
                // SAFETY: the spans are the master's or the work's, and the rows were checked.
                unsafe { work.on(&self.device).copy(given.summed(), master, to, wide, all(at))? };
            }
            // SAFETY: the spans are ours or the work's, and the rows were checked.
            unsafe { work.on(&self.device).copy(given, self.span(), to, packed, all(at)) }
        })
    }

    /// Replaces values by their sums.
    pub fn assign(&mut self, sums: GpuSums<'_>) -> Result<()> {
        self.update(sums, |work, to, wide| {
            // SAFETY: see `update`.
            unsafe { work.on(&self.device).narrow(self.dtype, self.span(), to, wide, all(sums.at)) }
        })
    }

    /// Adds the sums.
    pub fn add(&mut self, sums: GpuSums<'_>) -> Result<()> {
        self.update(sums, |work, to, wide| {
            // SAFETY: see `update`.
            unsafe { work.on(&self.device).add(self.dtype, self.span(), to, wide) }
        })
    }

    /// Takes an optimizer's `step`th step on rows of `width` elements, with the sums as gradients.
    /// The `state` is the master weights, if the values are narrower than their sums, and the moments.
    pub fn step(
        &mut self,
        sums: GpuSums<'_>,
        (optimizer, step): (&OptimizerSettings, u64),
        width: usize,
        [master, first, second]: [Option<&mut GpuStorage>; 3],
    ) -> Result<()> {
        let (dtype, rows) = (self.dtype, self.elements().checked_div(width).unwrap_or(0));
        if rows * width != self.elements() || master.is_some() == (dtype == dtype.summed()) {
            return Err(Error::new("the optimizer's rows or master weights do not fit the array"));
        }
        let moment_len = if optimizer.is_rowwise() { rows } else { self.elements() };
        let master = self.state_span(master, self.elements())?;
        let moments = [self.state_span(first, moment_len)?, self.state_span(second, moment_len)?];
        let mut count = 0;
        self.update(sums, |work, to, gradients| {
            let mut skipped = None;
            if optimizer.skip_nonfinite && !sums.at.is_empty() {
                skipped = Some(work.scratch(&self.device, skipped_len(sums.at.len() / width))?);
            }
            let (gpu, weights) = (work.on(&self.device), master.unwrap_or(self.span()));
            let moments = moments.map(Option::unwrap_or_default);
            let marks = skipped.as_ref().map(|skipped| skipped.span).unwrap_or_default();
            // SAFETY: see `update`. The state has an element for each of ours, or for each row, and
            // the marks are the work's.
            unsafe {
                gpu.step(
                    dtype.summed(),
                    optimizer,
                    step,
                    weights,
                    moments,
                    width,
                    to,
                    gradients,
                    marks,
                )?;
                master.map_or(Ok(()), |master| gpu.narrow(dtype, self.span(), to, master, to))?;
            }
            if let Some(skipped) = skipped {
                count = work.download_count(&skipped)?;
            }
            Ok(())
        })?;
        self.skipped_rows += count;
        Ok(())
    }

    /// Gives `updater` the sums, and a copy of the values to change. The copy is kept if it
    /// returns true.
    pub fn call(
        &mut self,
        sums: GpuSums<'_>,
        updater: &mut dyn FnMut(Tensor<'_>, TensorMut<'_>) -> bool,
    ) -> Result<()> {
        let (dtype, device, at) = (self.dtype, &self.device, sums.at);
        self.update(sums, |work, to, wide| {
            let pushed = work.scratch(device, at.len() * dtype.size())?.span;
            let stored = work.gather(dtype, &self.whole(), at)?.span;
            // SAFETY: both spans are the work's.
            unsafe { work.on(device).narrow(dtype, pushed, all(at), wide, all(at))? };
            work.wait()?;

            let (context, shape) = (Context::Cuda(device.ordinal()), [at.len()]);
            let address = |span: Span| std::ptr::without_provenance_mut(span.address as usize);
            // SAFETY: the scratch is ours alone, has this many elements, and outlives the call.
            let views = unsafe {
                (
                    Tensor::from_raw(address(pushed), dtype, context, &shape, None),
                    TensorMut::from_raw(address(stored), dtype, context, &shape, None),
                )
            };
            let stream = views.0.cuda_stream();
            let keep = updater(views.0, views.1);

            // Whatever the updater queued must end before the scratch is read, or reused.
            device.follow(stream)?;
            let gpu = work.on(device);
            if keep {
                // SAFETY: see `update`.
                unsafe { gpu.copy(dtype, self.span(), to, stored, all(at))? };
            }
            Ok(())
        })
    }

    /// Lets `queue` queue a change, and waits for it. It gets rows that were checked against this
    /// array, and as many divided sums, in the summing dtype. Both last until the wait has ended.
    fn update(
        &self,
        GpuSums { at, values, divisor }: GpuSums<'_>,
        queue: impl FnOnce(&mut QueuedWork, DeviceRows, Span) -> Result<()>,
    ) -> Result<()> {
        check_pick(at, self.dtype, self.span())?;
        self.in_workspace(|work| {
            let (given, mut sums) = self.admit(work, at, values)?;
            let to = work.rows(&self.device, at)?;
            // The sums may be the caller's own tensor, so they are never changed in place.
            if given != self.dtype.summed() || divisor > 1 {
                sums = self.widen(work, given, sums, at.len())?;
            }
            if divisor > 1 {
                // SAFETY: the span is the work's.
                unsafe { work.on(&self.device).divide(self.dtype, sums, divisor)? };
            }
            queue(work, to, sums)
        })
    }

    /// Lets `queue` queue work whose scratch comes from the workspace, and waits for that work. The
    /// arrays on one GPU share a workspace, so it is locked meanwhile.
    fn in_workspace(&self, queue: impl FnOnce(&mut QueuedWork) -> Result<()>) -> Result<()> {
        let workspace = lock(&self.workspace);
        let mut work = QueuedWork::new(&self.gpus);
        // SAFETY: `work` is dropped before the lock.
        unsafe { work.lend(DeviceBytes { device: self.device.clone(), span: workspace.span() }) };
        queue(&mut work)?;
        work.wait()
    }

    /// The `values` of the `at` part, on this GPU for as long as `work` lasts.
    fn admit(
        &self,
        work: &mut QueuedWork,
        at: Pick<'_>,
        values: GpuInput<'_>,
    ) -> Result<(DType, Span)> {
        let (dtype, placed) = match values {
            GpuInput::Source(source) => (source.dtype(), source.on_home().clone()),
            GpuInput::Host(dtype, bytes) => {
                let tensor = Tensor::from_bytes(bytes, dtype);
                // SAFETY: `in_workspace` drops `work` before its caller gives the bytes back.
                (dtype, unsafe { work.admit(&tensor, Some(&self.device))? })
            }
        };
        if dtype.summed() != self.dtype.summed() {
            return Err(Error::new(format!("cannot apply {dtype} to {}", self.dtype)));
        }
        self.check_device(&placed.device)?;
        check_length(at, dtype, placed.span.len)?;
        Ok((dtype, placed.span))
    }

    /// A copy of `len` values, in the summing dtype.
    fn widen(&self, work: &mut QueuedWork, given: DType, values: Span, len: usize) -> Result<Span> {
        let wide = work.scratch(&self.device, len * given.summed().size())?.span;
        // SAFETY: both spans live as long as `work`.
        unsafe { work.on(&self.device).sum(given, wide, &[values], false)? };
        Ok(wide)
    }

    /// The memory of an array of `state`, which must be `len` sums on this GPU.
    fn state_span(&self, state: Option<&mut GpuStorage>, len: usize) -> Result<Option<Span>> {
        let Some(state) = state else { return Ok(None) };
        self.check_device(&state.device)?;
        check_length(Pick::span(0..len), self.dtype.summed(), state.span().len)?;
        Ok(Some(state.span()))
    }

    /// Only work on one stream is in order, and each [`Gpus`] has its own.
    fn check_device(&self, device: &Arc<GpuDevice>) -> Result<()> {
        if !Arc::ptr_eq(device, &self.device) {
            return Err(Error::new("the memory belongs to another GPU, or to another stream"));
        }
        Ok(())
    }

    fn span(&self) -> Span {
        self.memory.span()
    }

    fn whole(&self) -> DeviceBytes {
        DeviceBytes { device: self.device.clone(), span: self.span() }
    }
}

/// All of an array in which the `at` part of another is packed.
fn all(at: Pick<'_>) -> DeviceRows {
    DeviceRows::span(0..at.len())
}

fn check_length(at: Pick<'_>, dtype: DType, bytes: usize) -> Result<()> {
    if at.len().checked_mul(dtype.size()) != Some(bytes) {
        return Err(Error::new(format!("{bytes} bytes are not {} of {dtype}", at.len())));
    }
    Ok(())
}
