//! Dense pulls that a worker's NIC reads by itself, with RDMA reads.
//!
//! They take three steps, so that no peer ever writes to an output, and no lane waits for a reader:
//!
//! 1. The worker asks where the chunk is, and gets its address and the slice's version.
//! 2. Its NIC reads the chunk.
//! 3. It asks again, naming that version. The lane confirms what was read, or sends the values after
//!    all if they have changed since.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use rowire_transport::SeqlockMemory;
use rowire_transport::one_sided::{Nic, Registration, RemoteAddress};

use crate::protocol::frame::{Frame, PullMode};

/// Far more than a worker's window.
const MOST_READS: usize = 1 << 12;

/// What one client's NIC may be reading, oldest first. It stays readable even if its table is
/// deleted meanwhile, since a refused read would break the link.
#[derive(Default)]
pub(super) struct RemoteReads(VecDeque<Arc<Registration>>);

impl RemoteReads {
    /// The answer to a pull of some `bytes` of `values` that spares sending them, if there is one.
    pub fn answer(
        &mut self,
        mode: PullMode,
        values: &SeqlockMemory,
        bytes: &Range<usize>,
        nic: Option<&Arc<dyn Nic>>,
    ) -> Option<Frame> {
        match mode {
            PullMode::RemoteRead if self.0.len() < MOST_READS => {
                let registration = self.0.push_back_mut(values.expose(nic?)?);
                let address = registration.addresses.start + bytes.start as u64;
                let at = RemoteAddress { address, key: registration.remote_key };
                Some(Frame::Location { at, version: values.version() })
            }
            PullMode::AfterRemoteRead(Some(read)) if !values.changes_since(read).touch(bytes) => {
                Some(Frame::Unchanged)
            }
            _ => None,
        }
    }

    pub fn end_oldest(&mut self) {
        self.0.pop_front();
    }
}
