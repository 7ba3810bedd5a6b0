//! The hidden command that `rowire bench` starts its servers and workers with.

use crate::{FAILURE, SUCCESS, fail};

pub(crate) const NAME: &str = "bench-child";

/// One process of a benchmark. Only `rowire bench` runs this
#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    assignment: String,
}

pub(crate) fn run(args: &Args) -> u8 {
    match rowire_bench::child(&args.assignment) {
        Ok(true) => SUCCESS,
        Ok(false) => FAILURE,
        Err(error) => fail(FAILURE, error),
    }
}
