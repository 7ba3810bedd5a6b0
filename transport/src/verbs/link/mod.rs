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
use crate::verbs::flow::Flow;
use crate::verbs::pair::{Action, DEPTH, Pair, Work};
use crate::verbs::queues::{News, Queues, Seat};
use crate::verbs::ring::Ring;
use crate::{Interest, Link, Sleep};

/// How long a link that is dropped waits for its last bytes to be acknowledged.
const LINGER: Duration = Duration::from_millis(500);

/// A work request that waits for a flush.
struct Waiting {
    work: Work,
    /// How far the stream will have been posted after it.
    reaches: u64,
    /// The caller's memory, if this is the last request of an in-place transfer.
    loan: Option<Local>,
}

/// Fields drop in order: the attachment and the window before the queue pair, and that before any
/// memory that it may be using.
pub(super) struct VerbsLink {
    pub seat: Seat,
    pub incoming: Ring,
    pub pair: Pair,
    outgoing: Ring,
    waiting: VecDeque<Waiting>,
    /// The memory of posted in-place transfers, with the number of the last request of each.
    loans: VecDeque<(u64, Local)>,
    /// The peer's incoming ring.
    pub remote: RemoteAddress,
    capacity: usize,
    flow: Flow,
    /// How far the outgoing stream has been cut into requests, and how far that has been posted.
    cut: u64,
    posted: u64,
    /// The numbers of the last request that asked for a completion, and of the last that had one.
    signalled: u64,
    completed: u64,
    /// The last in-place transfer that was started, and the last that has ended.
    lent: TransferId,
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
        queues: &Arc<Queues>,
        nic: Arc<dyn Nic>,
        socket: Arc<TcpStream>,
        end: End<'_>,
    ) -> io::Result<VerbsLink> {
        let adapter = &queues.adapter;
        let flow = Flow::new(end.capacity, page_size());
        let size = flow.size();
        let blame = |error| blame_lock_limit(error, 2 * size as u64);
        let pair = Pair::new(queues, end.rail).map_err(blame)?;
        let outgoing = Ring::outgoing(adapter, size).map_err(blame)?;
        let incoming = Ring::incoming(adapter, size).map_err(blame)?;
        Ok(VerbsLink {
            seat: queues.attach(pair.number(), socket),
            incoming,
            pair,
            outgoing,
            waiting: VecDeque::new(),
            loans: VecDeque::new(),
            remote: RemoteAddress::default(),
            capacity: end.capacity,
            flow,
            cut: 0,
            posted: 0,
            signalled: 0,
            completed: 0,
            lent: TransferId(0),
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
        unsafe { self.pair.post([work].into_iter(), None, true)? };
        self.settle(0, timeout)
    }

    /// Waits until at most so many requests are unfinished. It takes no events, which are for the
    /// lane's own thread.
    pub fn settle(&mut self, unfinished: u64, timeout: Duration) -> io::Result<()> {
        let started = Instant::now();
        let mut pause = Duration::from_micros(20);
        loop {
            self.poll();
            if self.pair.posted - self.completed <= unfinished {
                return Ok(());
            } else if let Some(error) = &self.broken {
                return Err(copy(error));
            } else if self.seat.is_deserted() {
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
        let news = self.seat.poll();
        self.absorb(news);
    }

    /// Takes in what has happened, and keeps the first error.
    fn absorb(&mut self, news: io::Result<News>) {
        let heard = news.and_then(|news| {
            self.completed = self.completed.max(news.completed);
            self.flow.hear(news.notes)?;
            match news.failure {
                Some(failure) => Err(io::Error::other(failure)),
                None if news.closed => Err(self.seat.last_words()),
                None => Ok(()),
            }
        });
        if self.broken.is_none() {
            self.broken = heard.err();
        }
    }

    /// Fails if the link is broken, and names the device.
    fn check(&self) -> io::Result<()> {
        let Some(error) = &self.broken else { return Ok(()) };
        let rail = &self.pair.card.rail;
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
    fn ring_work(&self, offset: usize, len: usize) -> Work {
        Work {
            action: Action::Write,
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
                work.action = Action::WriteInPlace;
                work.key = source.registration().local_key;
                work.address = source.addresses().start + (self.cut - first);
            }
            self.cut += u64::from(work.len);
            let loan = source.take_if(|_| self.cut == self.flow.written);
            self.waiting.push_back(Waiting { work, reaches: self.cut, loan });
        }
    }

    fn lend(&mut self, bytes: &Local) -> TransferId {
        self.meter.in_place.add(bytes.bytes());
        self.lent.0 += 1;
        self.lent
    }

    /// The free entries of the send queue.
    fn room(&self) -> usize {
        (DEPTH - (self.pair.posted - self.completed)) as usize
    }

    fn has_work(&self) -> bool {
        !self.waiting.is_empty() || self.cut < self.flow.written || self.flow.has_note(self.posted)
    }

    /// Whether its user would get further now than at the last try.
    fn has_news(&self, interest: Interest) -> bool {
        self.broken.is_some()
            || (interest.data && self.seen_arrived != self.flow.arrived)
            || (interest.credit && self.seen_freed != self.flow.freed)
            || self.loans.front().is_some_and(|(number, _)| *number <= self.completed)
            || (self.room() > 1 && self.has_work())
    }

    /// Posts all that the send queue has room for as one chain, with at most one immediate.
    fn post(&mut self) -> io::Result<()> {
        self.cut(None);
        // One entry is kept for an immediate that has no write to carry it.
        let count = self.waiting.len().min(self.room().saturating_sub(1));
        let chain = self.waiting.range(..count);
        self.posted = chain.clone().next_back().map_or(self.posted, |last| last.reaches);
        let note = if self.room() > 0 { self.flow.take_note(self.posted) } else { None };
        // The last write carries the immediate. If there is none, an empty write is added for it.
        let carrier = chain.clone().rposition(|waiting| waiting.work.action != Action::Read);
        let bare = (note.is_some() && carrier.is_none()).then(|| self.ring_work(0, 0));
        let first = self.pair.posted + 1;
        let len = count + usize::from(bare.is_some());
        if len == 0 {
            return Ok(());
        }
        let last = self.pair.posted + len as u64;
        // A completion frees the places of all requests before it, so few need one.
        if last - self.signalled >= DEPTH / 4 || chain.clone().any(|waiting| waiting.loan.is_some())
        {
            self.signalled = last;
        }
        let work = chain.map(|waiting| waiting.work);
        let note = note.map(|note| (carrier.unwrap_or(count), note));
        // SAFETY: our ring is not written again until the peer has freed the place, and in-place
        // memory is kept until its request has completed or the queue pair is gone.
        unsafe { self.pair.post(work.chain(bare), note, self.signalled == last)? };
        let posted = (first..).zip(self.waiting.drain(..count));
        self.loans.extend(posted.filter_map(|(number, waiting)| Some((number, waiting.loan?))));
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
        let is_stuck = self.unsent() > 0 && !self.flow.has_note(self.flow.written);
        if is_stuck || self.passed < self.lent || self.room() < DEPTH as usize / 2 {
            self.poll();
        }
        while self.loans.pop_front_if(|(number, _)| *number <= self.completed).is_some() {
            self.passed.0 += 1;
        }
        if self.broken.is_none() && self.has_work() {
            self.broken = self.post().err();
        }
        if self.unsent() > 0 || self.passed < self.lent { self.check() } else { Ok(()) }
    }

    fn unsent(&self) -> usize {
        (self.flow.written - self.flow.announced) as usize
    }

    fn one_sided(&mut self) -> Option<&mut dyn OneSided> {
        Some(self)
    }

    fn arm(&mut self, interest: Interest) -> Option<Sleep<'_>> {
        let news = self.seat.arm();
        self.absorb(news);
        let awake = self.has_news(interest);
        self.seen_arrived = self.flow.arrived;
        self.seen_freed = self.flow.freed;
        (!awake).then(|| self.seat.sleep())
    }

    fn disarm(&mut self) -> bool {
        self.seat.disarm();
        self.poll();
        self.has_news(Interest { data: true, credit: true })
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
            return Ok(self.lent);
        }
        self.cut(None);
        self.commit(bytes.bytes());
        let mark = self.lend(&bytes);
        self.cut(Some(bytes));
        Ok(mark)
    }

    fn read(&mut self, remote: RemoteAddress, to: Local) -> TransferId {
        let Range { start, end } = to.addresses();
        let key = to.registration().local_key;
        let len = u32::try_from(end - start).expect("a read is a chunk, far below 4 GiB");
        let work = Work { action: Action::Read, address: start, len, key, remote };
        let mark = self.lend(&to);
        self.waiting.push_back(Waiting { work, reaches: self.cut, loan: Some(to) });
        mark
    }

    fn has_passed(&self, mark: TransferId) -> bool {
        mark <= self.passed
    }

    fn meter(&self) -> &Arc<NicCounters> {
        &self.meter
    }
}

impl Drop for VerbsLink {
    fn drop(&mut self) {
        let queues = self.seat.queues.clone();
        if queues.adapter.fork.is_forked() {
            return;
        }
        // A peer that only waits has no completion of its own to tell it what broke.
        if let Err(error) = self.check()
            && error.kind() == io::ErrorKind::Other
        {
            self.seat.say(&error.to_string());
        }
        // Destroying the queue pair would cut short what it is still sending.
        let is_sending = self.posted > 0 && self.pair.posted > self.completed;
        if self.broken.is_none() && is_sending && !queues.impatient.load(Relaxed) {
            let timed_out =
                self.probe(0, LINGER).is_err_and(|error| error.kind() == io::ErrorKind::TimedOut);
            queues.impatient.fetch_or(timed_out, Relaxed);
        }
        self.pair.stop();
    }
}

#[cfg(test)]
mod tests;
