//! A link over a queue pair. Each side writes into the other's ring, and says so in an immediate.

use std::collections::VecDeque;
use std::io;
use std::net::TcpStream;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use crate::link::{check_peek, closed};
use crate::memory::page_size;
use crate::one_sided::{Local, Nic, NicCounters, OneSided, RemoteAddress, TransferId};
use crate::verbs::End;
use crate::verbs::adapter::blame_lock_limit;
use crate::verbs::flow::FlowControl;
use crate::verbs::queue_pair::{DEPTH, Opcode, QueuePair, WorkRequest};
use crate::verbs::queues::{LinkEvents, QueueAttachment, SharedQueues};
use crate::verbs::ring::RegisteredRing;
use crate::{Interest, Link, Sleep};

/// How long a link that is dropped waits for its last bytes to be acknowledged.
const LINGER: Duration = Duration::from_millis(500);

/// A work request that waits for a flush.
struct UnpostedRequest {
    work: WorkRequest,
    /// How far the stream will have been posted after it.
    reaches: u64,
    /// The caller's memory, if this is the last request of an in-place transfer.
    in_place: Option<Local>,
}

/// Fields drop in order: the attachment and the window before the queue pair, and that before any
/// memory that it may be using.
pub(super) struct VerbsLink {
    pub attachment: QueueAttachment,
    pub incoming: RegisteredRing,
    pub queue_pair: QueuePair,
    outgoing: RegisteredRing,
    unposted: VecDeque<UnpostedRequest>,
    /// The memory of posted in-place transfers, with the number of the last request of each.
    in_place: VecDeque<(u64, Local)>,
    /// The peer's incoming ring.
    pub remote: RemoteAddress,
    capacity: usize,
    flow: FlowControl,
    /// How far the outgoing stream has been cut into requests, and how far that has been posted.
    cut: u64,
    posted: u64,
    /// The numbers of the last request that asked for a completion, and of the last that had one.
    signalled: u64,
    completed: u64,
    /// The last in-place transfer that was started, and the last that has ended.
    started: TransferId,
    passed: TransferId,
    /// The flow's `arrived` and `freed`, as our user last saw them.
    seen_arrived: u64,
    seen_freed: u64,
    /// Why nothing more will come.
    broken: Option<io::Error>,
    nic: Arc<dyn Nic>,
    meter: Arc<NicCounters>,
}

impl VerbsLink {
    /// A link that is yet to be connected.
    pub fn new(
        queues: &Arc<SharedQueues>,
        nic: Arc<dyn Nic>,
        socket: Arc<TcpStream>,
        end: End<'_>,
    ) -> io::Result<VerbsLink> {
        let adapter = &queues.adapter;
        let flow = FlowControl::new(end.capacity, page_size());
        let size = flow.size();
        let blame = |error| blame_lock_limit(error, 2 * size as u64);
        let queue_pair = QueuePair::new(queues, end.rail).map_err(blame)?;
        let outgoing = RegisteredRing::outgoing(adapter, size).map_err(blame)?;
        let incoming = RegisteredRing::incoming(adapter, size).map_err(blame)?;
        Ok(VerbsLink {
            attachment: queues.attach(queue_pair.number(), socket),
            incoming,
            queue_pair,
            outgoing,
            unposted: VecDeque::new(),
            in_place: VecDeque::new(),
            remote: RemoteAddress::default(),
            capacity: end.capacity,
            flow,
            cut: 0,
            posted: 0,
            signalled: 0,
            completed: 0,
            started: TransferId(0),
            passed: TransferId(0),
            seen_arrived: 0,
            seen_freed: 0,
            broken: None,
            nic,
            meter: Arc::default(),
        })
    }

    /// Writes `len` bytes over the start of the peer's ring, outside the stream, and waits until
    /// they are acknowledged, and with them all that was posted before.
    pub fn probe(&mut self, len: usize, timeout: Duration) -> io::Result<()> {
        self.settle(DEPTH - 1, timeout)?;
        let work = self.ring_work(0, len.min(self.flow.size()));
        // SAFETY: the ring outlives the queue pair.
        unsafe { self.queue_pair.post([work].into_iter(), None, true)? };
        self.settle(0, timeout)
    }

    /// Waits until at most so many requests are unfinished. It takes no events, which are for the
    /// lane's own thread.
    pub fn settle(&mut self, unfinished: u64, timeout: Duration) -> io::Result<()> {
        let started = Instant::now();
        let mut pause = Duration::from_micros(20);
        loop {
            self.poll();
            if self.queue_pair.posted - self.completed <= unfinished {
                return Ok(());
            } else if let Some(error) = &self.broken {
                return Err(copy(error));
            } else if self.attachment.peer_has_closed() {
                return Err(closed());
            } else if started.elapsed() > timeout {
                return Err(io::Error::new(
                    io::ErrorKind::TimedOut,
                    "the peer's NIC does not answer",
                ));
            }
            std::thread::sleep(pause);
            pause = (2 * pause).min(Duration::from_millis(5));
        }
    }

    fn poll(&mut self) {
        let events = self.attachment.poll();
        self.apply_events(events);
    }

    /// Takes in what has happened, and keeps the first error.
    fn apply_events(&mut self, events: io::Result<LinkEvents>) {
        let result = events.and_then(|events| {
            self.completed = self.completed.max(events.completed);
            self.flow.receive(events.immediates)?;
            match events.failure {
                Some(failure) => Err(io::Error::other(failure)),
                None if events.closed => Err(self.attachment.close_reason()),
                None => Ok(()),
            }
        });
        if self.broken.is_none() {
            self.broken = result.err();
        }
    }

    /// Fails if the link is broken, and names the device.
    fn check(&self) -> io::Result<()> {
        let Some(error) = &self.broken else { return Ok(()) };
        let rail = &self.queue_pair.info.rail;
        Err(io::Error::new(error.kind(), format!("{} port {}: {error}", rail.device, rail.port)))
    }

    /// The unread bytes, if there are at least `len`.
    fn unread(&mut self, len: usize) -> io::Result<Option<&[u8]>> {
        if self.flow.unread() < len {
            self.poll();
        }
        self.seen_arrived = self.flow.arrived;
        if self.flow.unread() < len {
            return self.check().map(|()| None);
        }
        // SAFETY: the span is mapped, and the peer leaves it alone until we release it. A peer that
        // does not can change these bytes, but nothing else.
        Ok(Some(unsafe {
            &*self.incoming.span(self.flow.offset(self.flow.read), self.flow.unread())
        }))
    }

    fn has_credit(&mut self, len: usize) -> io::Result<bool> {
        if self.flow.free() < len {
            self.poll();
        }
        self.seen_freed = self.flow.freed;
        self.check().map(|()| len <= self.flow.free().min(self.capacity))
    }

    /// A write from our ring to the same place in the peer's.
    fn ring_work(&self, offset: usize, len: usize) -> WorkRequest {
        WorkRequest {
            opcode: Opcode::Write,
            address: self.outgoing.address() + offset as u64,
            len: len as u32,
            key: self.outgoing.key,
            remote: RemoteAddress {
                address: self.remote.address.wrapping_add(offset as u64),
                ..self.remote
            },
        }
    }

    /// Queues requests for the bytes that were written since the last cut. They lie in `source`, or
    /// else in our ring. That takes one write, or two where the peer's ring wraps.
    fn cut(&mut self, mut source: Option<Local>) {
        let first = self.cut;
        while self.cut < self.flow.written {
            let offset = self.flow.offset(self.cut);
            let left = self.flow.written - self.cut;
            let mut work = self.ring_work(offset, (left as usize).min(self.flow.size() - offset));
            if let Some(source) = &source {
                work.opcode = Opcode::WriteInPlace;
                work.key = source.registration().local_key;
                work.address = source.addresses().start + (self.cut - first);
            }
            self.cut += u64::from(work.len);
            let in_place = source.take_if(|_| self.cut == self.flow.written);
            self.unposted.push_back(UnpostedRequest { work, reaches: self.cut, in_place });
        }
    }

    fn start_transfer(&mut self, bytes: &Local) -> TransferId {
        self.meter.in_place.add(bytes.bytes());
        self.started.0 += 1;
        self.started
    }

    /// The free entries of the send queue.
    fn free_entries(&self) -> usize {
        (DEPTH - (self.queue_pair.posted - self.completed)) as usize
    }

    fn has_work(&self) -> bool {
        !self.unposted.is_empty()
            || self.cut < self.flow.written
            || self.flow.has_immediate(self.posted)
    }

    /// Whether its user would get further now than at the last try.
    fn has_progress(&self, interest: Interest) -> bool {
        self.broken.is_some()
            || (interest.data && self.seen_arrived != self.flow.arrived)
            || (interest.credit && self.seen_freed != self.flow.freed)
            || self.in_place.front().is_some_and(|(number, _)| *number <= self.completed)
            || (self.free_entries() > 1 && self.has_work())
    }

    /// Posts all that the send queue has room for as one chain, with at most one immediate.
    fn post(&mut self) -> io::Result<()> {
        self.cut(None);
        // One entry is kept for an immediate that has no write to carry it.
        let count = self.unposted.len().min(self.free_entries().saturating_sub(1));
        let chain = self.unposted.range(..count);
        self.posted = chain.clone().next_back().map_or(self.posted, |last| last.reaches);
        let immediate =
            if self.free_entries() > 0 { self.flow.take_immediate(self.posted) } else { None };
        // The last write carries the immediate. If there is none, an empty write is added for it.
        let carrier = chain.clone().rposition(|unposted| unposted.work.opcode != Opcode::Read);
        let bare = (immediate.is_some() && carrier.is_none()).then(|| self.ring_work(0, 0));
        let first = self.queue_pair.posted + 1;
        let len = count + usize::from(bare.is_some());
        if len == 0 {
            return Ok(());
        }
        let last = self.queue_pair.posted + len as u64;
        // A completion frees the places of all requests before it, so few need one.
        if last - self.signalled >= DEPTH / 4
            || chain.clone().any(|unposted| unposted.in_place.is_some())
        {
            self.signalled = last;
        }
        let work = chain.map(|unposted| unposted.work);
        let immediate = immediate.map(|immediate| (carrier.unwrap_or(count), immediate));
        // SAFETY: our ring is not written again until the peer has freed the place, and in-place
        // memory is kept until its request has completed or the queue pair is gone.
        unsafe { self.queue_pair.post(work.chain(bare), immediate, self.signalled == last)? };
        let posted = (first..).zip(self.unposted.drain(..count));
        self.in_place
            .extend(posted.filter_map(|(number, unposted)| Some((number, unposted.in_place?))));
        self.meter.work_requests.add(len);
        self.meter.doorbells.add(1);
        Ok(())
    }
}

fn copy(error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), error.to_string())
}

impl Link for VerbsLink {
    fn capacity(&self) -> usize {
        self.capacity
    }

    fn reserve(&mut self, len: usize) -> io::Result<Option<&mut [u8]>> {
        if !self.has_credit(len)? {
            return Ok(None);
        }
        let span = self.outgoing.span(self.flow.offset(self.flow.written), len);
        // SAFETY: the span is mapped, and the peer has received whatever was there before.
        Ok(Some(unsafe { &mut *span }))
    }

    fn commit(&mut self, len: usize) {
        assert!(len <= self.flow.free(), "committed more than was reserved");
        self.flow.written += len as u64;
    }

    fn peek(&mut self, len: usize) -> io::Result<Option<&[u8]>> {
        check_peek(len, self.capacity)?;
        Ok(self.unread(len)?.map(|bytes| &bytes[..len]))
    }

    fn arrived(&self) -> usize {
        self.flow.unread()
    }

    fn release(&mut self, len: usize) {
        assert!(len <= self.flow.unread(), "released more than had arrived");
        self.flow.read += len as u64;
    }

    fn flush(&mut self) -> io::Result<()> {
        let is_stuck = self.unsent() > 0 && !self.flow.has_immediate(self.flow.written);
        if is_stuck || self.passed < self.started || self.free_entries() < DEPTH as usize / 2 {
            self.poll();
        }
        while self.in_place.pop_front_if(|(number, _)| *number <= self.completed).is_some() {
            self.passed.0 += 1;
        }
        if self.broken.is_none() && self.has_work() {
            self.broken = self.post().err();
        }
        if self.unsent() > 0 || self.passed < self.started { self.check() } else { Ok(()) }
    }

    fn unsent(&self) -> usize {
        (self.flow.written - self.flow.announced) as usize
    }

    fn one_sided(&mut self) -> Option<&mut dyn OneSided> {
        Some(self)
    }

    fn arm(&mut self, interest: Interest) -> Option<Sleep<'_>> {
        let events = self.attachment.arm();
        self.apply_events(events);
        let awake = self.has_progress(interest);
        self.seen_arrived = self.flow.arrived;
        self.seen_freed = self.flow.freed;
        (!awake).then(|| self.attachment.sleep())
    }

    fn disarm(&mut self) -> bool {
        self.attachment.disarm();
        self.poll();
        self.has_progress(Interest { data: true, credit: true })
    }
}

impl OneSided for VerbsLink {
    fn nic(&self) -> &Arc<dyn Nic> {
        &self.nic
    }

    fn append(&mut self, bytes: Local) -> io::Result<TransferId> {
        if !self.has_credit(bytes.bytes())? {
            return Err(io::ErrorKind::WouldBlock.into());
        } else if bytes.bytes() == 0 {
            return Ok(self.started);
        }
        self.cut(None);
        self.commit(bytes.bytes());
        let transfer = self.start_transfer(&bytes);
        self.cut(Some(bytes));
        Ok(transfer)
    }

    fn read(&mut self, remote: RemoteAddress, to: Local) -> TransferId {
        let Range { start, end } = to.addresses();
        let key = to.registration().local_key;
        let len = u32::try_from(end - start).expect("a read is a chunk, far below 4 GiB");
        let work = WorkRequest { opcode: Opcode::Read, address: start, len, key, remote };
        let transfer = self.start_transfer(&to);
        self.unposted.push_back(UnpostedRequest { work, reaches: self.cut, in_place: Some(to) });
        transfer
    }

    fn has_passed(&self, transfer: TransferId) -> bool {
        transfer <= self.passed
    }

    fn meter(&self) -> &Arc<NicCounters> {
        &self.meter
    }
}

impl Drop for VerbsLink {
    fn drop(&mut self) {
        let queues = self.attachment.queues.clone();
        if queues.adapter.fork.is_forked() {
            return;
        }
        // A peer that only waits has no completion of its own to tell it what broke.
        if let Err(error) = self.check()
            && error.kind() == io::ErrorKind::Other
        {
            self.attachment.send_close_reason(&error.to_string());
        }
        // Destroying the queue pair would cut short what it is still sending.
        let is_sending = self.posted > 0 && self.queue_pair.posted > self.completed;
        if self.broken.is_none() && is_sending && !queues.linger_timed_out.load(Relaxed) {
            let timed_out =
                self.probe(0, LINGER).is_err_and(|error| error.kind() == io::ErrorKind::TimedOut);
            queues.linger_timed_out.fetch_or(timed_out, Relaxed);
        }
        self.queue_pair.stop();
    }
}

#[cfg(test)]
mod tests;
