//! The start of every connection: a magic number and a version each way, a hello and its answer.

use std::io::{self, Read, Write};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::wire;
use crate::config::Invitation;
use crate::error::{Result, Role};
use crate::protocol::VERSION;
use crate::protocol::control::Seat;
use crate::protocol::coordinator::MemberId;
use crate::protocol::table::TableId;

const MAGIC: [u8; 8] = *b"\x89ROWIRE\n";

/// What a connection is for. `server` is the nonce of the server that the caller means.
#[derive(Serialize, Deserialize)]
pub(super) enum Hello {
    /// Answered with an [`Introduction`]. `job` is set by a caller that has an invitation.
    Control { job: Option<u64> },
    /// Answered with nothing, and then with that server's samples or else the coordinator's roll.
    Status { server: Option<u64>, patience: std::time::Duration },
    /// Answered with the size of the rings, at most `ring`. With `verbs`, both ends go on to connect
    /// their NICs.
    Link { server: u64, lane: u32, rank: Option<u32>, seat: Option<Seat>, ring: u64, verbs: bool },
    /// Answered with whether the slice's file follows.
    Map { server: u64, table: TableId, slice: u32 },
    /// Answered with nothing, and then heartbeats. `to` is a server's nonce; or a job's, for the
    /// heartbeats of its `member`.
    Pulse { to: u64, member: Option<MemberId> },
}

/// What a coordinator says of itself.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Introduction {
    pub role: Role,
    pub invitation: Invitation,
    /// It listens at every address of its host.
    pub everywhere: bool,
    /// What it calls the caller.
    pub member: MemberId,
}

/// The name of a server's Unix socket.
pub(super) fn socket_name(server: u64) -> String {
    format!("rowire-{server:016x}")
}

/// The caller's side. The outer error is the connection's, and the inner one a refusal.
pub(super) fn call<T: DeserializeOwned>(
    mut socket: impl Read + Write,
    hello: &Hello,
) -> io::Result<Result<T>> {
    greet(&mut socket)?;
    check_greeting(&mut socket)?;
    wire::send(&mut socket, hello)?;
    wire::receive(socket, wire::SHORT)
}

/// The listener's side, up to the hello. A caller of another version is greeted, so it can say so.
pub(super) fn take_call(mut socket: impl Read + Write) -> io::Result<Hello> {
    greet(&mut socket)?;
    check_greeting(&mut socket)?;
    wire::receive(socket, wire::SHORT)
}

pub(super) fn answer<T: Serialize>(socket: impl Write, answer: &Result<T>) -> io::Result<()> {
    wire::send(socket, answer)
}

fn greet(mut socket: impl Write) -> io::Result<()> {
    socket.write_all(&[&MAGIC[..], &VERSION.to_le_bytes()].concat())
}

fn check_greeting(mut socket: impl Read) -> io::Result<()> {
    let foreign = |why: String| Err(io::Error::new(io::ErrorKind::InvalidData, why));
    if wire::read_array(&mut socket)? != MAGIC {
        return foreign("it does not speak Rowire's protocol".into());
    }
    match u32::from_le_bytes(wire::read_array(socket)?) {
        VERSION => Ok(()),
        theirs => foreign(format!(
            "it speaks version {theirs} of the protocol and we speak {VERSION}; use one release of Rowire for the whole job"
        )),
    }
}
