//! A reliable queue pair: bringing it up, and giving it chains of work requests.

use std::io;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use rdma_sys::*;
use serde::{Deserialize, Serialize};

use super::adapter::MemoryRegion;
use super::library::{Owned, check, zeroed};
use super::queues::SharedQueues;
use super::{Protocol, Rail};
use crate::one_sided::RemoteAddress;

/// The requests that may be unfinished at once.
pub(super) const DEPTH: u64 = 64;
/// Tried in turn, since no verb tells how much a device can take inline.
const INLINE: [u32; 3] = [220, 64, 0];
/// A job whose timeout is below this gets fewer retries.
const SHORT_TIMEOUT: Duration = Duration::from_secs(5);

/// What a peer must know in order to connect to a queue pair.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct QueuePairInfo {
    pub rail: Rail,
    number: u32,
    first_packet: u32,
    mtu: u32,
    /// The reads that it can serve at once.
    reads: u8,
}

/// One work request.
#[derive(Clone, Copy, Debug)]
pub(super) struct WorkRequest {
    pub opcode: Opcode,
    pub address: u64,
    pub len: u32,
    pub key: u32,
    pub remote: RemoteAddress,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Opcode {
    /// From memory that the CPU can read, and so inline if it is tiny.
    Write,
    /// From any registered memory.
    WriteInPlace,
    Read,
}

pub(super) struct QueuePair {
    object: Owned<ibv_qp>,
    pub info: QueuePairInfo,
    inline: u32,
    /// The requests so far. Each has its count for a number.
    pub posted: u64,
    chain: RequestChain,
    queues: Arc<SharedQueues>,
}

/// Memory in which a chain of requests is built, kept for the next one.
#[derive(Default)]
struct RequestChain(Vec<(ibv_send_wr, ibv_sge)>);

// SAFETY: its pointers mean nothing outside `QueuePair::post`.
unsafe impl Send for RequestChain {}

impl QueuePair {
    pub fn new(queues: &Arc<SharedQueues>, rail: &Rail) -> io::Result<QueuePair> {
        let adapter = &queues.adapter;
        let create = |inline| {
            let mut wanted = ibv_qp_init_attr {
                send_cq: queues.completions.as_ptr(),
                recv_cq: queues.completions.as_ptr(),
                srq: queues.receives.as_ptr(),
                qp_type: ibv_qp_type::IBV_QPT_RC,
                ..zeroed()
            };
            wanted.cap.max_send_wr = DEPTH as u32;
            wanted.cap.max_send_sge = 1;
            wanted.cap.max_inline_data = inline;
            // SAFETY: the object is new, and we keep the queues that it points to.
            let object = unsafe {
                let made = (adapter.verbs.ibv_create_qp)(adapter.domain.as_ptr(), &mut wanted);
                Owned::new("ibv_create_qp", made, adapter.verbs.ibv_destroy_qp, &adapter.fork)?
            };
            Ok::<_, io::Error>((object, inline))
        };
        let [most, some, none] = INLINE;
        let (object, inline) = create(most).or_else(|_| create(some)).or_else(|_| create(none))?;
        let mut random = [0; 4];
        rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())?;
        let limits = &adapter.limits;
        let info = QueuePairInfo {
            rail: rail.clone(),
            // SAFETY: the object is alive, and its number never changes.
            number: unsafe { (*object.as_ptr()).qp_num },
            // Stray packets for an earlier pair of this number then find no place in our sequence.
            first_packet: u32::from_ne_bytes(random) & 0x7f_ffff,
            mtu: adapter.mtu(rail.port)?,
            reads: limits.max_qp_rd_atom.min(limits.max_qp_init_rd_atom).clamp(1, 16) as u8,
        };
        Ok(QueuePair {
            object,
            info,
            inline,
            posted: 0,
            chain: RequestChain::default(),
            queues: queues.clone(),
        })
    }

    pub fn number(&self) -> u32 {
        self.info.number
    }

    /// Makes it ready to send to `peer`, whose NIC then has about `timeout` for any answer.
    pub fn connect(&mut self, peer: &QueuePairInfo, timeout: Duration) -> io::Result<()> {
        use {ibv_access_flags as Access, ibv_qp_attr_mask as Mask, ibv_qp_state as State};
        let ours = &self.info;
        let reads = ours.reads.min(peer.reads);
        let mut set = ibv_qp_attr {
            port_num: ours.rail.port,
            qp_access_flags: (Access::IBV_ACCESS_REMOTE_WRITE | Access::IBV_ACCESS_REMOTE_READ).0,
            path_mtu: ours.mtu.min(peer.mtu),
            dest_qp_num: peer.number,
            rq_psn: peer.first_packet,
            sq_psn: ours.first_packet,
            max_dest_rd_atomic: reads,
            max_rd_atomic: reads,
            min_rnr_timer: 12,
            rnr_retry: 6,
            // Up to eight tries, each of 4.096 µs times two to this power: from 4 ms to 1 s.
            timeout: (timeout.as_nanos() / 8 / 4096).max(1).ilog2().clamp(10, 18) as u8,
            // Soft-RoCE takes 7, the most, to mean for ever, and spends any fewer on a lossy path that
            // is making progress. So only a job that wants to give up quickly gets fewer.
            retry_cnt: if timeout < SHORT_TIMEOUT { 6 } else { 7 },
            ..zeroed()
        };
        let native = ours.rail.protocol == Protocol::InfiniBand;
        let path = &mut set.ah_attr;
        path.port_num = ours.rail.port;
        path.dlid = peer.rail.lid;
        path.is_global = u8::from(!(native && ours.rail.shares_subnet(&peer.rail)));
        path.grh.dgid.raw = peer.rail.gid.octets();
        path.grh.sgid_index = ours.rail.gid_index;
        path.grh.hop_limit = 255;

        let init = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_ACCESS_FLAGS;
        let receive = Mask::IBV_QP_AV
            | Mask::IBV_QP_PATH_MTU
            | Mask::IBV_QP_DEST_QPN
            | Mask::IBV_QP_RQ_PSN
            | Mask::IBV_QP_MAX_DEST_RD_ATOMIC
            | Mask::IBV_QP_MIN_RNR_TIMER;
        let send = Mask::IBV_QP_TIMEOUT
            | Mask::IBV_QP_RETRY_CNT
            | Mask::IBV_QP_RNR_RETRY
            | Mask::IBV_QP_SQ_PSN
            | Mask::IBV_QP_MAX_QP_RD_ATOMIC;
        self.enter(State::IBV_QPS_INIT, &mut set, init.0)?;
        self.enter(State::IBV_QPS_RTR, &mut set, receive.0)?;
        self.enter(State::IBV_QPS_RTS, &mut set, send.0)
    }

    /// Stops all its work, both ways.
    pub fn stop(&self) {
        self.enter(ibv_qp_state::IBV_QPS_ERR, &mut zeroed(), 0).ok();
    }

    fn enter(&self, state: ibv_qp_state::Type, set: &mut ibv_qp_attr, mask: u32) -> io::Result<()> {
        set.qp_state = state;
        let mask = (mask | ibv_qp_attr_mask::IBV_QP_STATE.0) as i32;
        // SAFETY: the object is alive, and the attributes are only read.
        check("ibv_modify_qp", unsafe {
            (self.queues.adapter.verbs.ibv_modify_qp)(self.object.as_ptr(), set, mask)
        })
    }

    /// Posts `work` with one doorbell. `immediate` is the index of a request, and the immediate
    /// data that it carries. Only the last request is ever `signalled`.
    ///
    /// # Safety
    ///
    /// The NIC may use the memory named in `work` until it completes, or we are dropped.
    pub unsafe fn post(
        &mut self,
        work: impl Iterator<Item = WorkRequest>,
        immediate: Option<(usize, u32)>,
        signalled: bool,
    ) -> io::Result<()> {
        let mut chain = std::mem::take(&mut self.chain.0);
        chain.extend(work.map(|WorkRequest { opcode, address, len, key, remote }| {
            let mut request = ibv_send_wr { num_sge: i32::from(len > 0), ..zeroed() };
            request.wr.rdma = rdma_t { remote_addr: remote.address, rkey: remote.key };
            request.opcode = match opcode {
                Opcode::Read => ibv_wr_opcode::IBV_WR_RDMA_READ,
                Opcode::Write | Opcode::WriteInPlace => ibv_wr_opcode::IBV_WR_RDMA_WRITE,
            };
            if opcode == Opcode::Write && (1..=self.inline).contains(&len) {
                request.send_flags = ibv_send_flags::IBV_SEND_INLINE.0;
            }
            (request, ibv_sge { addr: address, length: len, lkey: key })
        }));
        if let Some((index, immediate)) = immediate {
            chain[index].0.opcode = ibv_wr_opcode::IBV_WR_RDMA_WRITE_WITH_IMM;
            chain[index].0.imm_data_invalidated_rkey_union.imm_data = immediate.to_be();
        }
        // SAFETY: our caller's promise.
        let posted = unsafe { self.post_chain(&mut chain, signalled) };
        chain.clear();
        self.chain.0 = chain;
        posted
    }

    /// Opens `window` on all of `region`, for writes that come through this pair alone.
    pub fn bind(
        &mut self,
        window: &Owned<ibv_mw>,
        key: u32,
        region: &MemoryRegion,
    ) -> io::Result<()> {
        let mut request = ibv_send_wr { opcode: ibv_wr_opcode::IBV_WR_BIND_MW, ..zeroed() };
        let mr = region.object.as_ptr();
        // SAFETY: the region is alive, and a bind moves no bytes.
        unsafe {
            let (addr, length) = ((*mr).addr as u64, (*mr).length as u64);
            let mw_access_flags = ibv_access_flags::IBV_ACCESS_REMOTE_WRITE.0;
            let bind_info = ibv_mw_bind_info { mr, addr, length, mw_access_flags };
            request.bind_mw_tso_union.bind_mw =
                bind_mw_t { mw: window.as_ptr(), rkey: key, bind_info };
            self.post_chain(&mut [(request, ibv_sge { addr: 0, length: 0, lkey: 0 })], true)
        }
    }

    /// Numbers and links the requests, and rings the doorbell.
    ///
    /// # Safety
    ///
    /// As for [`QueuePair::post`].
    unsafe fn post_chain(
        &mut self,
        chain: &mut [(ibv_send_wr, ibv_sge)],
        signalled: bool,
    ) -> io::Result<()> {
        self.posted += chain.len() as u64;
        let mut next = null_mut::<ibv_send_wr>();
        for ((request, bytes), number) in chain.iter_mut().rev().zip((0..=self.posted).rev()) {
            if signalled && next.is_null() {
                request.send_flags |= ibv_send_flags::IBV_SEND_SIGNALED.0;
            }
            request.wr_id = number;
            request.sg_list = bytes;
            request.next = next;
            next = request;
        }
        // SAFETY: the chain is copied by the call, and the memory is our caller's promise.
        check("ibv_post_send", unsafe {
            ibv_post_send(self.object.as_ptr(), next, &mut null_mut())
        })
    }
}
