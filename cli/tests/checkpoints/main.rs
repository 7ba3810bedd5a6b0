//! Checkpoints in the face of kills, full disks and short memory, with real processes.
//!
//! The ignored test needs a mount namespace, and `ci/test launchers` runs it.

#[path = "../starting/harness.rs"]
#[allow(dead_code)]
mod harness;

mod export;
mod mishaps;
mod program;
