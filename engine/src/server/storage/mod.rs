//! Where the arrays of a slice live.

pub(super) mod host;
