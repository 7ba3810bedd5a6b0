//! The lane's side of pulls that a worker's NIC reads by itself; see `worker/direct.rs`.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use rowire_transport::SeqlockMemory;
use rowire_transport::one_sided::{Nic, Registration, RemoteAddress};

use crate::protocol::frame::{Header, IF_CHANGED, Kind, LEND};

/// Far more than a worker's window.
const MOST: usize = 1 << 12;

/// What one client's NIC may be reading, oldest first. It stays readable even if its table is
/// deleted meanwhile, since a refused read would break the link.
#[derive(Default)]
pub(super) struct RemoteReads(VecDeque<Arc<Registration>>);

impl RemoteReads {
    /// The answer to a pull of some `bytes` of `values` that spares sending them, if there is one.
    pub fn answer(
        &mut self,
        pull: Header,
        values: &SeqlockMemory,
        bytes: &Range<usize>,
        nic: Option<&Arc<dyn Nic>>,
    ) -> Option<Header> {
        if pull.has(IF_CHANGED) && !values.changes_since(pull.round).touch(bytes) {
            return Some(Header::new(Kind::Unchanged, pull.table));
        }
        let nic = nic.filter(|_| pull.has(LEND) && self.0.len() < MOST)?;
        let loan = self.0.push_back_mut(values.expose(nic)?);
        let at = RemoteAddress {
            address: loan.addresses.start + bytes.start as u64,
            key: loan.remote_key,
        };
        Some(Header::new(Kind::Lent, pull.table).lending(at).in_round(values.version()))
    }

    pub fn take_back(&mut self) {
        self.0.pop_front();
    }
}
