//! The secret that a job's processes share.

use std::fmt;
use std::sync::Arc;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

/// Shows that its maker has the token, and tells nothing else of it.
pub(crate) type Proof = [u8; 32];

/// Only proofs come out of it, so no message or log can hold the secret.
#[derive(Clone)]
pub(crate) struct Token(Arc<str>);

impl Token {
    /// Space around it does not count, as in any other setting.
    pub(super) fn new(secret: &str) -> Token {
        Token(secret.trim().into())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn prove(&self, claim: &[u8]) -> Proof {
        self.mac(claim).finalize().into_bytes().into()
    }

    /// Takes the same time wherever `proof` is wrong.
    pub fn accepts(&self, claim: &[u8], proof: &Proof) -> bool {
        self.mac(claim).verify_slice(proof).is_ok()
    }

    fn mac(&self, claim: &[u8]) -> Hmac<Sha256> {
        let mac = Hmac::<Sha256>::new_from_slice(self.0.as_bytes());
        mac.expect("HMAC takes a key of any length").chain_update(claim)
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(..)")
    }
}
