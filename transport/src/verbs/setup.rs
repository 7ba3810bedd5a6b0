//! Making a link: both ends take the same steps, and tell each other how each went.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::sync::{Arc, Mutex, Weak};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::End;
use super::adapter::{Adapter, blame_lock_limit};
use super::flow::LARGEST;
use super::link::VerbsLink;
use super::queue_pair::QueuePairInfo;
use super::queues::SharedQueues;
use crate::memory::page_size;
use crate::one_sided::RemoteAddress;
use crate::{Link, lock};

/// Two of the largest packets, so that a switch with a smaller MTU shows now and not mid-job.
const PROBE: usize = 8 << 10;

/// The RDMA devices that a worker or a server has opened, each on first use.
#[derive(Debug, Default)]
pub struct Devices(Mutex<HashMap<String, OpenDevice>>);

#[derive(Debug)]
struct OpenDevice {
    adapter: Arc<Adapter>,
    /// The queues that each lane's next link joins.
    lanes: HashMap<u32, Weak<SharedQueues>>,
}

#[derive(Serialize, Deserialize)]
struct LinkOffer {
    info: QueuePairInfo,
    ring: u64,
    key: u32,
    /// Ring sizes depend on the page size too.
    size: usize,
}

impl Devices {
    /// Connects to a peer that does the same at the other end of `socket`, which must be blocking
    /// and have timeouts. If either end fails, both get its reason.
    pub fn connect(&self, socket: TcpStream, end: End<'_>) -> io::Result<Box<dyn Link>> {
        Ok(self.link(socket, end)?)
    }

    pub(super) fn link(&self, socket: TcpStream, end: End<'_>) -> io::Result<Box<VerbsLink>> {
        let socket = Arc::new(socket);
        let made = self.make(&socket, end).map_err(|error| within(end.rail, error));
        let offer = made.as_ref().map(|link| LinkOffer {
            info: link.queue_pair.info.clone(),
            ring: link.incoming.address(),
            key: link.incoming.key,
            size: link.incoming.size(),
        });
        let theirs = exchange(&socket, offer);
        // Our own failure comes first, but only after the peer has been told of it.
        let mut link = made?;
        let theirs = theirs?;
        if theirs.size != link.incoming.size() {
            return Err(io::Error::other("the two ends disagree on the size of the rings"));
        }
        link.remote = RemoteAddress { address: theirs.ring, key: theirs.key };
        let no_route = |error| {
            let (from, to) = (end.rail, &theirs.info.rail);
            io::Error::other(format!(
                "there is no route from {from} to {to}: {error}; check the network and its MTU with \
                 ib_write_bw, or choose other ports with nic"
            ))
        };
        let connected =
            link.queue_pair.connect(&theirs.info, end.timeout).map_err(no_route).and_then(|()| {
                let VerbsLink { queue_pair, incoming: ring, .. } = &mut *link;
                if let Some(window) = &ring.window {
                    queue_pair.bind(window, ring.key, &ring.region)?;
                }
                link.settle(0, end.timeout)
                    .map_err(|error| within("binding a memory window", error))
            });
        exchange(&socket, connected.as_ref().copied())?;
        // Half of the time, so that the peer is still listening when we give up.
        let probed = link.probe(PROBE, end.timeout / 2).map_err(no_route);
        exchange(&socket, probed.as_ref().copied())?;
        link.attachment.watch()?;
        Ok(link)
    }

    fn make(&self, socket: &Arc<TcpStream>, end: End<'_>) -> io::Result<Box<VerbsLink>> {
        if !end.capacity.is_power_of_two() || !(page_size()..=LARGEST).contains(&end.capacity) {
            return Err(io::Error::other(format!("a ring cannot have {} bytes", end.capacity)));
        }
        // Held until the link is attached to its queues.
        let mut devices = lock(&self.0);
        if !devices.contains_key(&end.rail.device) {
            let adapter = Arc::new(Adapter::open(&end.rail.device)?);
            devices.insert(end.rail.device.clone(), OpenDevice { adapter, lanes: HashMap::new() });
        }
        let Some(OpenDevice { adapter, lanes }) = devices.get_mut(&end.rail.device) else {
            unreachable!()
        };
        let queues = match lanes.get(&end.lane).and_then(Weak::upgrade) {
            Some(queues) if queues.can_attach() => queues,
            _ => SharedQueues::new(adapter, end.links)
                .map_err(|error| blame_lock_limit(error, 2 * end.capacity as u64))?
                .into(),
        };
        lanes.insert(end.lane, Arc::downgrade(&queues));
        VerbsLink::new(&queues, adapter.clone(), socket.clone(), end).map(Box::new)
    }
}

fn within(place: impl std::fmt::Display, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{place}: {error}"))
}

/// Tells the peer how our step went, and returns the result of its own, unless ours failed.
fn exchange<T: Serialize + DeserializeOwned>(
    mut socket: &TcpStream,
    ours: Result<T, &io::Error>,
) -> io::Result<T> {
    let sent = postcard::to_stdvec(&ours.as_ref().map_err(ToString::to_string))
        .map_err(io::Error::other)?;
    let mut swap = || {
        socket.write_all(&[&(sent.len() as u16).to_le_bytes(), &sent[..]].concat())?;
        let mut len = [0; 2];
        socket.read_exact(&mut len)?;
        let mut received = vec![0; u16::from_le_bytes(len).into()];
        socket.read_exact(&mut received)?;
        postcard::from_bytes::<Result<T, String>>(&received).map_err(io::Error::other)
    };
    match (ours, swap()) {
        (Err(error), _) => Err(io::Error::new(error.kind(), error.to_string())),
        (Ok(_), Ok(theirs)) => {
            theirs.map_err(|why| io::Error::other(format!("at the other end, {why}")))
        }
        (Ok(_), Err(error)) => Err(within("the other end did not answer", error)),
    }
}
