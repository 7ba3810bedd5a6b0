//! The name of a table.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// A table's name: an integer or a string. `3` and `"3"` are different keys.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Key {
    /// An integer key.
    Int(i64),
    /// A string key.
    Name(Arc<str>),
}

impl Key {
    /// The seed of a random fill that was given none. Users' initial values depend on it, so it
    /// never changes: the first eight bytes, little-endian, of the SHA-256 of `int:` and the decimal
    /// number, or of `str:` and the string.
    pub(crate) fn seed(&self) -> u64 {
        let digest = match self {
            Key::Int(key) => Sha256::digest(format!("int:{key}")),
            Key::Name(key) => Sha256::new_with_prefix("str:").chain_update(&**key).finalize(),
        };
        u64::from_le_bytes(std::array::from_fn(|index| digest[index]))
    }
}

macro_rules! keys {
    ($($type:ty => $variant:ident),*) => {$(
        impl From<$type> for Key {
            fn from(key: $type) -> Key {
                Key::$variant(key.into())
            }
        }
    )*};
}

keys!(i32 => Int, u32 => Int, i64 => Int, &str => Name, String => Name);

impl From<&Key> for Key {
    fn from(key: &Key) -> Key {
        key.clone()
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Key::Int(key) => write!(f, "{key}"),
            Key::Name(key) => write!(f, "{key:?}"),
        }
    }
}
