//! A lane: frames in, frames out, and the only writer of its slices.
//!
//! A lane never waits. It takes in every push at once, and is asked only for values that are ready.

use std::collections::{BTreeMap, VecDeque};
use std::io;

use rowire_gpu::Values;
use rowire_kernels::{DType, Pick, cpu};
use rowire_transport::{SeqlockMemory, SeqlockReader};
use rustc_hash::FxHashMap;
use slab::Slab;

use super::remote_read::RemoteReads;
use super::round::{LaneScratch, Part, Round};
use super::slice::{News, Slice};
use super::weights::Weights;
use crate::error::Error;
use crate::protocol::channel::Channel;
use crate::protocol::control::RoundMember;
use crate::protocol::frame::{
    CONFIRM, Header, IF_CHANGED, Kind, LARGEST_PAYLOAD, LAST, LEND, RETURN,
};
use crate::protocol::report::Traffic;
use crate::protocol::sample::{SliceSample, rule_name};
use crate::protocol::table::{Rule, TableId, deleted};
use crate::protocol::updater::Updaters;
use crate::protocol::violation;

/// A worker reads while it sends, so only a broken one lets this many notes pile up.
const MOST_NOTES: usize = 1 << 20;
const LONGEST_MESSAGE: usize = 8 << 10;

/// A worker or guest, as one lane sees it.
#[derive(Default)]
struct Client {
    seat: Option<RoundMember>,
    /// Small frames to send, which come before the answer to `pull`.
    notes: VecDeque<(Header, Vec<u8>)>,
    pull: Option<Header>,
    ids: Vec<u64>,
    /// Its pushes in progress, where each is a round of its own.
    rounds: FxHashMap<TableId, Round>,
    loans: RemoteReads,
    traffic: Traffic<u64>,
}

impl Client {
    /// Answers the waiting pull with an error. Returns a count that shows progress.
    fn refuse(&mut self, table: TableId, why: Error) -> usize {
        self.tell(table, &News::Failed(why));
        self.notes.push_back((Header::new(Kind::Refused, table), Vec::new()));
        self.pull = None;
        size_of::<Header>()
    }

    fn tell(&mut self, table: TableId, news: &News) {
        let note = match news {
            News::Applied { round, reached } => {
                let outdated = |(last, _): &mut (Header, _)| {
                    last.kind() == Kind::Applied && last.table == table
                };
                self.notes.pop_back_if(outdated);
                (
                    Header::new(Kind::Applied, table).in_round(*round).starting_at(*reached),
                    Vec::new(),
                )
            }
            News::Failed(error) => {
                let mut message = error.to_string();
                message.truncate(message.floor_char_boundary(LONGEST_MESSAGE));
                (Header::new(Kind::Failed, table), message.into_bytes())
            }
        };
        self.notes.push_back(note);
    }
}

pub(crate) struct Lane {
    slices: FxHashMap<TableId, Slice>,
    clients: Slab<Client>,
    updaters: Updaters,
    shop: LaneScratch,
    /// Notes were left for clients other than the sender of a frame.
    broadcast: bool,
}

impl Lane {
    /// `local` says that the lane is a local store's.
    pub fn new(updaters: Updaters, local: bool) -> Lane {
        let mut shop = LaneScratch::default();
        shop.local = local;
        Lane {
            slices: FxHashMap::default(),
            clients: Slab::new(),
            updaters,
            shop,
            broadcast: false,
        }
    }

    pub fn install(&mut self, weights: Weights) {
        self.slices.insert(weights.table.id, Slice::new(weights));
    }

    pub fn remove(&mut self, table: TableId) {
        self.slices.remove(&table);
        self.clients.iter_mut().for_each(|(_, client)| drop(client.rounds.remove(&table)));
    }

    pub fn reader(&self, table: TableId) -> Option<SeqlockReader> {
        self.weights(table)?.published().map(SeqlockMemory::reader)
    }

    pub fn weights(&self, table: TableId) -> Option<&Weights> {
        Some(&self.slices.get(&table)?.weights)
    }

    pub fn slice(&mut self, table: TableId) -> Option<&mut Slice> {
        self.slices.get_mut(&table)
    }

    /// Takes a whole write, or a whole round, that did not come in frames.
    pub fn change(
        &mut self,
        table: TableId,
        at: Pick<'_>,
        values: Values<'_>,
        writes: bool,
    ) -> Result<(), Error> {
        let Some(Slice { weights, .. }) = self.slices.get_mut(&table) else {
            return Err(deleted());
        };
        if writes {
            return weights.write(at, values, &mut self.shop.scratch);
        }
        let step = weights.begin_round();
        weights
            .apply(step, at, values, &mut self.shop.scratch)
            .inspect_err(|_| weights.undo_round())
    }

    /// Returns the number by which the client is known.
    pub fn connect(&mut self, seat: Option<RoundMember>) -> usize {
        self.clients.insert(Client { seat, ..Client::default() })
    }

    pub fn disconnect(&mut self, client: usize) {
        self.clients.try_remove(client);
    }

    pub fn traffic(&self, client: usize) -> Traffic<u64> {
        self.clients[client].traffic
    }

    pub fn sample_slices(&self) -> BTreeMap<TableId, SliceSample> {
        let sample = |slice: &Slice| {
            let (weights, (next, missing)) = (&slice.weights, slice.missing());
            SliceSample {
                key: weights.table.spec.key.clone(),
                bytes: (weights.len() * weights.dtype().size()) as u64,
                rule: rule_name(&weights.rule),
                rounds: next - 1,
                missing,
                traffic: slice.traffic,
            }
        };
        self.slices.iter().map(|(&table, slice)| (table, sample(slice))).collect()
    }

    /// Whether, since the last call, a frame left notes for others than its sender.
    pub fn take_broadcast(&mut self) -> bool {
        std::mem::take(&mut self.broadcast)
    }

    pub fn has_notes(&self, client: usize) -> bool {
        !self.clients[client].notes.is_empty()
    }

    /// Whether the client's next frame can be handled: not while a pull waits for credit.
    pub fn is_listening(&self, client: usize) -> bool {
        self.clients[client].pull.is_none()
    }

    /// Moves a few frames each way, and says whether anything moved.
    pub fn serve(&mut self, client: usize, channel: &mut Channel) -> io::Result<bool> {
        channel.begin_pass();
        let (mut moved, mut bytes) = (self.answer(client, channel)?, 0);
        while bytes < channel.chunk() && self.is_listening(client) {
            // A frame's answer is not held back for a look at an empty socket.
            if moved > 0 && !channel.has_more() {
                break;
            }
            let Some(header) = channel.header()? else { break };
            let Some(payload) = channel.payload()? else { break };
            self.handle(client, header, payload)?;
            channel.finish();
            let answered = self.answer(client, channel)?;
            bytes += header.len as usize + answered;
            moved += 1;
        }
        Ok(channel.flush()? || moved > 0)
    }

    /// Sends the notes and then the pulled values, as credit allows. Returns about how many bytes.
    fn answer(&mut self, client: usize, channel: &mut Channel) -> io::Result<usize> {
        let (client, mut sent) = (&mut self.clients[client], 0);
        while let Some((header, payload)) = client.notes.front() {
            if !channel.can_send(payload.len())? {
                return Ok(sent);
            }
            channel.send(*header, payload)?;
            sent += size_of::<Header>();
            client.notes.pop_front();
        }
        let Some(pull) = client.pull else { return Ok(sent) };
        let Some(Slice { weights, traffic, .. }) = self.slices.get_mut(&pull.table) else {
            return Ok(sent + client.refuse(pull.table, deleted()));
        };
        let (at, dtype) = (pull.pick(&client.ids, weights.rows, weights.width)?, weights.dtype());
        let (header, len) = (Header::new(Kind::Values, pull.table), at.len() * dtype.size());
        if len > LARGEST_PAYLOAD {
            return Err(violation("a pull too large for a frame"));
        }
        let span = at.extent().start * dtype.size()..at.extent().end * dtype.size();
        if pull.has(LEND | IF_CHANGED)
            && let (Some(values), None) = (weights.published(), at.row_ids())
        {
            if !channel.can_send(0)? {
                return Ok(sent);
            }
            if let Some(answer) = client.loans.answer(pull, values, &span, channel.nic()) {
                let lent = if answer.kind() == Kind::Lent { len as u64 } else { 0 };
                count([traffic, &mut client.traffic], |of| of.pulled_bytes += lent);
                client.pull = None;
                return channel.send(answer, &[]).map(|()| sent + size_of::<Header>());
            }
        }
        if !channel.can_send(len)? {
            return Ok(sent);
        }
        match (weights.published().map(SeqlockMemory::bytes), at.row_ids()) {
            (Some(values), None) => channel.send(header, &values[span])?,
            (Some(values), Some(_)) => {
                channel.send_with(header, len, |packed| cpu::gather(dtype, packed, values, at))?
            }
            (None, _) => match weights.read(at, self.shop.scratch.stored.resize(len)) {
                Ok(()) => channel.send(header, &self.shop.scratch.stored)?,
                Err(error) => return Ok(sent + client.refuse(pull.table, error)),
            },
        }
        count([traffic, &mut client.traffic], |of| of.pulled_bytes += len as u64);
        client.pull = None;
        Ok(sent + len + 1)
    }

    /// The next small frame for a client that has no channel.
    pub fn next_note(&mut self, client: usize) -> Option<(Header, Vec<u8>)> {
        self.clients[client].notes.pop_front()
    }

    /// Handles one frame. An error means that the client broke the protocol.
    pub fn handle(&mut self, from: usize, header: Header, payload: &[u8]) -> io::Result<()> {
        self.dispatch(from, header, payload)?;
        if header.has(CONFIRM) {
            self.clients[from]
                .notes
                .push_back((Header::new(Kind::Confirmed, header.table), Vec::new()));
        }
        Ok(())
    }

    fn dispatch(&mut self, from: usize, header: Header, payload: &[u8]) -> io::Result<()> {
        let Lane { slices, clients, updaters, shop, .. } = self;
        let (client, table) = (&mut clients[from], header.table);
        if client.notes.len() > MOST_NOTES {
            return Err(violation("a client that does not read"));
        }
        if header.has(RETURN) {
            client.loans.take_back();
        }
        let Some(slice) = slices.get_mut(&table) else {
            match header.kind() {
                Kind::Flush => {}
                // The table may be made before the answer is sent, and the ids are not its own.
                Kind::Pull => (client.pull, client.ids) = (Some(header), Vec::new()),
                _ => client.tell(table, &News::Failed(deleted())),
            }
            return Ok(());
        };
        match (header.kind(), client.seat) {
            (Kind::Pull, _) => {
                read_ids(&header, payload, &slice.weights, &mut client.ids)?;
                client.pull = Some(header);
            }
            (Kind::Write, _) => {
                let dtype = slice.weights.dtype();
                let (at, packed) =
                    read_values(&header, payload, dtype, &slice.weights, &mut client.ids)?;
                let traffic = [&mut slice.traffic, &mut client.traffic];
                count(traffic, |of| of.written_bytes += packed.len() as u64);
                if let Err(error) =
                    slice.weights.write(at, Values::Host(dtype, packed), &mut shop.scratch)
                {
                    client.tell(table, &News::Failed(error));
                }
            }
            (Kind::Push, seat) => {
                let (mut ids, dtype) =
                    (std::mem::take(&mut client.ids), Part::dtype(&header, slice.weights.dtype()));
                let (at, packed) = read_values(&header, payload, dtype, &slice.weights, &mut ids)?;
                count([&mut slice.traffic, &mut client.traffic], |of| {
                    of.pushes += u64::from(header.has(LAST));
                    of.pushed_bytes += packed.len() as u64;
                });
                match seat {
                    Some(seat) => slice.push(seat, Part { header, at, packed }, shop)?,
                    None => {
                        push_alone(client, &mut slice.weights, Part { header, at, packed }, shop)?
                    }
                }
                client.ids = ids;
            }
            (Kind::Release, Some(seat)) => slice.release(seat, header.round)?,
            (Kind::Rule, seat) => {
                let rule: Rule = postcard::from_bytes(payload).map_err(violation)?;
                match seat {
                    Some(seat) => slice.schedule(seat, header.round, rule)?,
                    None => {
                        let failure = slice.weights.set_rule(&rule, updaters).err();
                        failure
                            .into_iter()
                            .for_each(|error| client.tell(table, &News::Failed(error)));
                    }
                }
            }
            (Kind::Who, _) => {
                let (round, ranks) = slice.missing();
                let header = Header::new(Kind::Missing, table).in_round(round);
                client.notes.push_back((header, bytemuck::cast_slice(&ranks).to_vec()));
            }
            (other, _) => return Err(violation(format_args!("a {other:?} frame at a lane"))),
        }
        slice.advance(shop, updaters, |news| {
            self.broadcast = true;
            let seated = clients.iter_mut().filter(|(_, client)| client.seat.is_some());
            seated.for_each(|(_, client)| client.tell(table, &news));
        });
        Ok(())
    }
}

/// All traffic counts twice: for its slice, and for its link.
fn count(traffic: [&mut Traffic<u64>; 2], add: impl Fn(&mut Traffic<u64>)) {
    traffic.into_iter().for_each(add);
}

/// Takes in a frame of a push that is a round by itself.
fn push_alone(
    client: &mut Client,
    weights: &mut Weights,
    part: Part<'_>,
    shop: &mut LaneScratch,
) -> io::Result<()> {
    let Header { table, round: number, .. } = part.header;
    let round = client.rounds.entry(table).or_insert_with(|| {
        let mut round = Round::default();
        round.open(1, false, weights, shop);
        round
    });
    round.take(0, part, weights, shop)?;
    let reached = round.advance(weights, shop);
    let (failure, streamed) = (round.failure.take(), round.streamed);
    failure.into_iter().for_each(|error| client.tell(table, &News::Failed(error)));
    if reached == usize::MAX {
        client.rounds.remove(&table);
        client.tell(table, &News::Applied { round: number, reached: 0 });
    } else if streamed && reached > 0 {
        client.tell(table, &News::Applied { round: number.saturating_sub(1), reached });
    }
    Ok(())
}

/// Copies a frame's row ids to `ids`, checked, and returns the rest of its payload.
fn read_ids<'a>(
    header: &Header,
    payload: &'a [u8],
    weights: &Weights,
    ids: &mut Vec<u64>,
) -> io::Result<&'a [u8]> {
    let (listed, rest) =
        payload.split_at_checked(header.ids_len()).ok_or_else(|| violation("missing row ids"))?;
    ids.clear();
    if header.rows > 0 {
        let listed = &listed[..usize::from(header.rows) * size_of::<u64>()];
        cpu::read_ids(DType::U64, listed, weights.rows as u64, ids).map_err(violation)?;
    }
    Ok(rest)
}

fn read_values<'a>(
    header: &Header,
    payload: &'a [u8],
    dtype: DType,
    weights: &Weights,
    ids: &'a mut Vec<u64>,
) -> io::Result<(Pick<'a>, &'a [u8])> {
    let packed = read_ids(header, payload, weights, ids)?;
    let at = header.pick(ids, weights.rows, weights.width)?;
    if packed.len() != at.len() * dtype.size() {
        return Err(violation("values of the wrong length"));
    }
    Ok((at, packed))
}
