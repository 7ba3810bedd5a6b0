//! GPUDirect: lending GPU memory to a NIC, so that chunks skip the pinned rings.

mod ladder;
mod registry;

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

pub(super) use self::registry::Registry;
use super::Gpus;
use super::work::Placed;
use rowire_transport::one_sided::{Local, Nic, Registration};

/// The registrations of one call's memory. That stays allocated for the call, so each is looked up
/// once, and the answer holds whatever the registry forgets meanwhile.
#[derive(Default)]
pub(super) struct Lender(SmallVec<[Known; 2]>);

struct Known {
    piece: usize,
    nic: Arc<dyn Nic>,
    registration: Option<Arc<Registration>>,
}

impl Lender {
    /// These `bytes` of `pieces`, laid end to end, if they lie in one piece and `nic` can reach it.
    /// The pieces are the same at every call.
    ///
    /// # Safety
    ///
    /// As for [`Local::new`].
    pub unsafe fn lend(
        &mut self,
        gpus: &Gpus,
        pieces: &[Placed],
        bytes: Range<usize>,
        nic: &Arc<dyn Nic>,
    ) -> Option<Local> {
        let (piece, offset) = holder(pieces, &bytes)?;
        let Placed { device, span } = &pieces[piece];
        let is_it = |known: &Known| known.piece == piece && Arc::ptr_eq(&known.nic, nic);
        if !self.0.iter().any(is_it) {
            let near = gpus.is_near(device, nic.name());
            let registration = near.then(|| device.registry.find(*span, nic)).flatten();
            self.0.push(Known { piece, nic: nic.clone(), registration });
        }
        let registration = self.0.iter().find(|known| is_it(known))?.registration.clone()?;
        // SAFETY: our caller's promise.
        unsafe { Local::new(registration, span.address + offset as u64, bytes.len()) }
    }
}

/// Which of `pieces`, laid end to end, holds all of `bytes`, and from which of its own.
pub(super) fn holder(pieces: &[Placed], bytes: &Range<usize>) -> Option<(usize, usize)> {
    let mut offset = bytes.start;
    for (index, piece) in pieces.iter().enumerate() {
        if offset < piece.span.len {
            return (bytes.len() <= piece.span.len - offset).then_some((index, offset));
        }
        offset -= piece.span.len;
    }
    None
}
