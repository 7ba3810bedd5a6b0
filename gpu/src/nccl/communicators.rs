//! The life of a set of communicators: made together, called together and aborted together.

use std::ffi::c_int;
use std::ptr;

use cudarc::nccl::sys::{cudaStream_t, ncclComm_t};
use rowire_kernels::cuda::{Error, Gpu, Result};

use super::library::{Nccl, NcclStatus};

/// One communicator for each of some GPUs, which one thread at a time drives.
///
/// NCCL switches devices and then switches back, which would leave a context current on a thread
/// that had none. So every call is made within the first GPU's context.
pub(super) struct Communicators {
    nccl: &'static Nccl,
    /// Never empty.
    gpus: Vec<Gpu>,
    /// One for each GPU, or why they were aborted.
    communicators: Result<Vec<ncclComm_t>>,
}

// SAFETY: NCCL lets any thread use a communicator, as long as no two do at once.
unsafe impl Send for Communicators {}

/// What one rank's part of a collective needs.
pub(super) struct RankArguments {
    pub(super) index: usize,
    pub(super) communicator: ncclComm_t,
    pub(super) stream: cudaStream_t,
}

impl Communicators {
    pub(super) fn new(gpus: &[Gpu]) -> Result<Communicators> {
        let first = gpus.first().ok_or_else(|| Error::new("NCCL needs at least one GPU"))?;
        let mut devices: Vec<c_int> = Vec::new();
        for gpu in gpus {
            let device = gpu.ordinal().cast_signed();
            if devices.contains(&device) {
                return Err(Error::new(format!("NCCL cannot use {gpu} twice")));
            }
            devices.push(device);
        }
        let nccl = Nccl::get()?;
        let _entered = first.enter()?;
        let mut communicators = vec![ptr::null_mut(); gpus.len()];
        // SAFETY: both arrays have the length that we pass.
        nccl.check("ncclCommInitAll", unsafe {
            (nccl.ncclCommInitAll)(
                communicators.as_mut_ptr(),
                gpus.len() as c_int,
                devices.as_ptr(),
            )
        })?;
        Ok(Communicators { nccl, gpus: gpus.to_vec(), communicators: Ok(communicators) })
    }

    pub(super) fn len(&self) -> usize {
        self.gpus.len()
    }

    /// Makes every rank's `call` in one group: alone, the first would wait for ever for the rest.
    pub(super) fn group(
        &mut self,
        name: &str,
        call: impl Fn(&Nccl, RankArguments) -> NcclStatus,
    ) -> Result<()> {
        self.or_abort(|nccl, gpus, communicators| {
            // SAFETY: no pointers are passed.
            nccl.check(name, unsafe { (nccl.ncclGroupStart)() })?;
            let mut ranks = gpus.iter().zip(communicators).enumerate();
            let called = ranks.try_for_each(|(index, (gpu, &communicator))| {
                let stream = ptr::with_exposed_provenance_mut(gpu.stream());
                nccl.check(name, call(nccl, RankArguments { index, communicator, stream }))
            });
            // SAFETY: no pointers are passed. A group in which a call failed must be ended too.
            called.and(nccl.check(name, unsafe { (nccl.ncclGroupEnd)() }))
        })
    }

    /// Fails if any rank has failed since its call returned.
    pub(super) fn poll(&mut self) -> Result<()> {
        self.or_abort(|nccl, _, communicators| {
            communicators.iter().try_for_each(|&communicator| {
                let mut status: NcclStatus = 0;
                // SAFETY: the communicator is alive, and an `ncclResult_t` is stored as a `u32`.
                nccl.check("ncclCommGetAsyncError", unsafe {
                    (nccl.ncclCommGetAsyncError)(communicator, (&raw mut status).cast())
                })?;
                nccl.check("a collective failed while it ran", status)
            })
        })
    }

    /// Runs `body`, and aborts every rank if it fails.
    fn or_abort(
        &mut self,
        body: impl FnOnce(&Nccl, &[Gpu], &[ncclComm_t]) -> Result<()>,
    ) -> Result<()> {
        let communicators = self.communicators.as_ref().map_err(Error::clone)?;
        let entered = self.gpus[0].enter();
        let result = entered.and_then(|_entered| body(self.nccl, &self.gpus, communicators));
        if let Err(error) = &result {
            self.abort(error.clone());
        }
        result
    }

    /// Frees the communicators, and releases any stream that is stuck in a collective.
    fn abort(&mut self, why: Error) {
        let Ok(communicators) = std::mem::replace(&mut self.communicators, Err(why)) else {
            return;
        };
        let _entered = self.gpus[0].enter();
        // SAFETY: each communicator is alive, and is never used again. They go as a group, because
        // freeing one may wait for a kernel that only the abort of another ends.
        unsafe {
            (self.nccl.ncclGroupStart)();
            for communicator in communicators {
                (self.nccl.ncclCommAbort)(communicator);
            }
            (self.nccl.ncclGroupEnd)();
        }
    }
}

impl Drop for Communicators {
    fn drop(&mut self) {
        self.abort(Error::new("dropped"));
    }
}
