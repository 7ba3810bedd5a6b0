//! The hook through which PyTorch's store carries a job's address.

use std::{fmt, io};

/// A key-value store that every process of a torchrun job can reach: PyTorch's own, at
/// `MASTER_ADDR` and `MASTER_PORT`. Rank 0 sets one key, and the others ask for it until it leads
/// them to their job. Without `LOCAL_WORLD_SIZE`, each of the others first sets one of its own.
///
/// Rank 0's value may hold the job's token, so the job is only as closed as the store. A
/// [token](crate::Config::token) that was given never goes there.
///
/// Only the thread in [`create`](crate::create) or [`connect`](crate::connect) calls it, and only
/// when it is needed, so it should connect on first use. An error ends that call.
///
/// ```
/// use std::{collections::HashMap, io, sync::Mutex};
///
/// struct InMemory(Mutex<HashMap<String, String>>);
///
/// impl rowire::Rendezvous for InMemory {
///     fn set(&self, key: &str, value: &str) -> io::Result<()> {
///         self.0.lock().unwrap().insert(key.into(), value.into());
///         Ok(())
///     }
///
///     fn get(&self, key: &str) -> io::Result<Option<String>> {
///         Ok(self.0.lock().unwrap().get(key).cloned())
///     }
/// }
///
/// let config = rowire::Config::from_env()?.rendezvous(InMemory(Mutex::default()));
/// # Ok::<(), rowire::Error>(())
/// ```
pub trait Rendezvous: Send + Sync {
    /// Stores `value` under `key`, in place of any earlier one.
    fn set(&self, key: &str, value: &str) -> io::Result<()>;

    /// The value of `key`, if it has one. It must not wait for one.
    fn get(&self, key: &str) -> io::Result<Option<String>>;
}

impl fmt::Debug for dyn Rendezvous {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Rendezvous")
    }
}
