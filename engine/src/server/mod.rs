//! The server's side: lanes, each a thread with its own links and its own slices of the tables.
//!
//! A push goes from [`lane`] through [`slice`](mod@slice) and [`round`] to [`weights`].

mod accumulator;
pub(crate) mod build;
pub(crate) mod lane;
mod remote_read;
mod round;
mod slice;
pub(crate) mod state;
mod storage;
pub(crate) mod weights;
