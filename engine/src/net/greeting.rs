//! The first bytes of every connection, in which each end shows that it belongs to the job.
//!
//! 1. Both ends send a magic number, a version and a [`GreetingHeader`] at once.
//! 2. With a token, the caller proves that it has it.
//! 3. Only then does the listener, so that a stranger who calls gets nothing from which to guess
//!    it.
//!
//! A proof covers both headers and says which end made it. So it fits no other connection, and
//! cannot be sent back. Everything here has a fixed size.

use std::io::{self, ErrorKind, Read, Write};

use bytemuck::{Pod, Zeroable};

use super::wire;
use crate::config::{Proof, Token};
use crate::protocol::VERSION;

const MAGIC: [u8; 8] = *b"\x89ROWIRE\n";
const ADVICE: &str = "give every process of the job the same token (ROWIRE_TOKEN)";

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct GreetingHeader {
    /// The job that its sender coordinates, or 0.
    job: u64,
    has_token: u64,
    challenge: [u8; 32],
}

#[derive(Clone, Copy)]
enum Prover {
    Caller,
    Listener,
}

/// A connection whose other end speaks our protocol, and has yet to prove anything.
pub(crate) struct Greeting<'a> {
    token: Option<&'a Token>,
    ours: GreetingHeader,
    theirs: GreetingHeader,
}

impl<'a> Greeting<'a> {
    /// Both ends send before they read, so that each can name the other's version. An error of the
    /// kind `InvalidData` is another protocol, and `Unsupported` another version.
    pub fn exchange(
        mut socket: impl Read + Write,
        token: Option<&'a Token>,
        job: Option<u64>,
    ) -> io::Result<Greeting<'a>> {
        let ours = GreetingHeader {
            job: job.unwrap_or(0),
            has_token: token.is_some().into(),
            challenge: crate::os::random()?,
        };
        socket
            .write_all(&[&MAGIC, &VERSION.to_le_bytes()[..], bytemuck::bytes_of(&ours)].concat())?;
        if wire::read_array(&mut socket)? != MAGIC {
            let why = "it does not speak Rowire's protocol";
            return Err(io::Error::new(ErrorKind::InvalidData, why));
        }
        let version = u32::from_le_bytes(wire::read_array(&mut socket)?);
        if version != VERSION {
            let why = format!(
                "it speaks version {version} of the protocol and we speak {VERSION}; use one \
                 release of Rowire for the whole job"
            );
            return Err(io::Error::new(ErrorKind::Unsupported, why));
        }
        let theirs: [u8; size_of::<GreetingHeader>()] = wire::read_array(socket)?;
        Ok(Greeting { token, ours, theirs: bytemuck::pod_read_unaligned(&theirs) })
    }

    /// The job that the other end says it coordinates.
    pub(super) fn job(&self) -> u64 {
        self.theirs.job
    }

    /// The caller's side of the proofs. `PermissionDenied` means that the tokens differ.
    pub(super) fn prove(self, mut socket: impl Read + Write) -> io::Result<()> {
        let Some(token) = self.token()? else { return Ok(()) };
        socket.write_all(&token.prove(&claim(Prover::Caller, self.ours, self.theirs)))?;
        let proof = wire::read_array(socket)?;
        if !token.accepts(&claim(Prover::Listener, self.ours, self.theirs), &proof) {
            return Err(denied("its token differs from this process's"));
        }
        Ok(())
    }

    /// The listener's side. A wrong proof is answered with zeros, which tells the caller why the
    /// connection closes.
    pub(super) fn verify(self, mut socket: impl Read + Write) -> io::Result<()> {
        let Some(token) = self.token()? else { return Ok(()) };
        let proof = wire::read_array(&mut socket)?;
        if !token.accepts(&claim(Prover::Caller, self.theirs, self.ours), &proof) {
            socket.write_all(&Proof::default()).ok();
            return Err(denied("its token differs from this process's"));
        }
        socket.write_all(&token.prove(&claim(Prover::Listener, self.theirs, self.ours)))
    }

    /// The token, if both ends have one.
    fn token(&self) -> io::Result<Option<&'a Token>> {
        match (self.token, self.theirs.has_token != 0) {
            (None, true) => Err(denied("it has a token, and this process has none")),
            (Some(_), false) => Err(denied("it has no token, and this process has one")),
            (token, _) => Ok(token),
        }
    }
}

fn claim(prover: Prover, caller: GreetingHeader, listener: GreetingHeader) -> Vec<u8> {
    [&MAGIC, &[prover as u8][..], bytemuck::bytes_of(&[caller, listener])].concat()
}

fn denied(why: &str) -> io::Error {
    io::Error::new(ErrorKind::PermissionDenied, format!("{why}; {ADVICE}"))
}
