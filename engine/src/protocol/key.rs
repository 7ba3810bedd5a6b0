//! The name of a table.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// A table's name: an integer or a string. `3` and `"3"` are different keys.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Key {
    /// An integer key.
    Int(i64),
    /// A string key.
    Name(Arc<str>),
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
