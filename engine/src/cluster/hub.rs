//! The thread that runs the coordinator, and those that listen to its members.

use std::collections::HashMap;
use std::io::BufReader;
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::JoinHandle;

use super::wire;
use crate::error::{Result, Role};
use crate::protocol::control::Request;
use crate::protocol::coordinator::{Coordinator, MemberId};

enum Event {
    Opened(MemberId, Connection),
    Request(MemberId, Request),
    Closed(MemberId),
    Stop,
}

/// Dropping it delivers what is still to be said, and closes every member's connection.
pub(crate) struct Hub {
    entrance: Entrance,
    thread: Option<JoinHandle<()>>,
}

/// Leads new connections to a [`Hub`].
#[derive(Clone)]
pub(crate) struct Entrance {
    /// What the coordinator's process is.
    pub role: Role,
    events: Sender<Event>,
    members: Arc<AtomicU64>,
}

impl Hub {
    pub fn spawn(role: Role, workers: u32, servers: u32) -> Result<Hub> {
        let ((events, inbox), coordinator) =
            (mpsc::channel(), Coordinator::new(super::nonce()?, workers, servers));
        let thread = super::spawn("hub", move || coordinate(coordinator, &inbox))?;
        Ok(Hub {
            entrance: Entrance { role, events, members: Arc::default() },
            thread: Some(thread),
        })
    }

    pub fn entrance(&self) -> Entrance {
        self.entrance.clone()
    }
}

impl Drop for Hub {
    fn drop(&mut self) {
        self.entrance.events.send(Event::Stop).ok();
        self.thread.take().map(JoinHandle::join);
    }
}

impl Entrance {
    /// Passes on a connection's requests until it closes.
    pub fn listen(&self, socket: TcpStream) -> std::io::Result<()> {
        socket.set_read_timeout(None)?;
        let (id, address, socket) =
            (self.members.fetch_add(1, Relaxed), socket.peer_addr()?, Arc::new(socket));
        let (mut event, mut reader) = (
            Event::Opened(id, Connection(socket.clone(), address.to_string())),
            BufReader::new(&*socket),
        );
        while self.events.send(event).is_ok() {
            match wire::receive(&mut reader, wire::LONG) {
                Ok(request) => event = Event::Request(id, request),
                Err(_) => break,
            }
        }
        self.events.send(Event::Closed(id)).ok();
        Ok(())
    }
}

/// Closes when dropped, even though its listener shares it.
struct Connection(Arc<TcpStream>, String);

impl Drop for Connection {
    fn drop(&mut self) {
        self.0.shutdown(Shutdown::Both).ok();
    }
}

fn coordinate(mut coordinator: Coordinator, inbox: &Receiver<Event>) {
    let mut connections = HashMap::new();
    for event in inbox {
        match event {
            Event::Opened(id, connection) => drop(connections.insert(id, connection)),
            Event::Request(id, request) => {
                if let Some(Connection(_, address)) = connections.get(&id) {
                    coordinator.handle(id, address, request);
                }
            }
            Event::Closed(id) => {
                connections.remove(&id);
                coordinator.disconnect(id);
            }
            Event::Stop => break,
        }
        while let Some((id, notice)) = coordinator.poll() {
            // Its listener still passes on what the member said before it went, and then `Closed`.
            if let Some(Connection(socket, _)) = connections.get(&id)
                && wire::send(&**socket, &notice).is_err()
            {
                socket.shutdown(Shutdown::Both).ok();
            }
        }
    }
}
