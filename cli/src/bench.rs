//! `rowire bench`: its flags, and the plan that they make.

use std::ffi::OsString;
use std::time::Duration;

use clap::value_parser;
use rowire_bench::{Cluster, Error, Format, Launcher, Medium, Plan, Result, Size, Workload};

use crate::{FAILURE, SUCCESS, USAGE, bench_child, fail};

const BEGIN: Size = Size(4);
const END: Size = Size(64 << 20);
const FACTOR: usize = 4;

/// Time pushes and pulls between real processes, beside the bare link
///
/// With no flags, it runs a size sweep, five workloads and an idle job, on shared memory and on
/// TCP. Any of -b, -e, -f, --workload and --idle runs only what it names. Every answer is checked,
/// and a wrong one makes the exit status 1.
#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// The sweep's first size, in bytes or with K, M or G [default: 4]
    #[arg(short, long, value_name = "SIZE")]
    begin: Option<Size>,

    /// The sweep's largest size [default: 64M]
    #[arg(short, long, value_name = "SIZE")]
    end: Option<Size>,

    /// The factor from each size of the sweep to the next [default: 4]
    #[arg(short, long)]
    factor: Option<usize>,

    /// Any of dense-64m, dense-resnet, latency, sparse-pull and sparse-step
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    workload: Vec<Workload>,

    /// Measure the CPU use of a job that does nothing
    #[arg(long)]
    idle: bool,

    /// Timed steps of each size and workload [default: its own]
    #[arg(short = 'n', long, value_parser = value_parser!(u32).range(1..=10_000_000))]
    steps: Option<u32>,

    /// Either of shm and tcp
    #[arg(long, value_name = "NAME", value_delimiter = ',', default_value = "shm,tcp")]
    transport: Vec<Medium>,

    /// Worker processes
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u32).range(1..=1024))]
    workers: u32,

    /// Server processes; with 0, each worker embeds a server
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u32).range(0..=1024))]
    servers: u32,

    /// Lanes of each server [default: one for every eight cores, from 1 to 4]
    #[arg(long, value_parser = value_parser!(u32).range(1..=256))]
    threads: Option<u32>,

    /// Give up on a job that has no result for this long
    #[arg(long, value_name = "SECONDS", default_value_t = 180)]
    #[arg(value_parser = value_parser!(u32).range(1..))]
    timeout: u32,

    /// Print a line of JSON for each result; by default, of the five workloads only
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(mut program: Vec<OsString>, args: &Args) -> u8 {
    program.push(bench_child::NAME.into());
    let launcher = Launcher { command: program, timeout: Duration::from_secs(args.timeout.into()) };
    let format = if args.json { Format::Json } else { Format::Text };
    if cfg!(debug_assertions) {
        tracing::warn!("this is a debug build; for real figures, build with --release");
    }
    match args.plan().and_then(|plan| rowire_bench::run(&plan, &launcher, format)) {
        Ok(()) => SUCCESS,
        Err(error @ Error::Invalid(_)) => fail(USAGE, error),
        Err(error) => fail(FAILURE, error),
    }
}

impl Args {
    fn plan(&self) -> Result<Plan> {
        let sweeps = self.begin.is_some() || self.end.is_some() || self.factor.is_some();
        let chosen = sweeps || self.idle || !self.workload.is_empty();
        let everything = !chosen && !self.json;
        Ok(Plan {
            media: self.transport.clone(),
            cluster: Cluster {
                workers: self.workers,
                servers: self.servers,
                threads: self.threads,
            },
            sweep: if sweeps || everything { self.sizes()? } else { Vec::new() },
            workloads: if chosen { self.workload.clone() } else { Workload::NAMED.to_vec() },
            idle: self.idle || everything,
            steps: self.steps.map(|steps| steps as usize),
        })
    }

    fn sizes(&self) -> Result<Vec<Size>> {
        let begin = self.begin.unwrap_or(BEGIN);
        rowire_bench::sweep(
            begin,
            self.end.unwrap_or(END.max(begin)),
            self.factor.unwrap_or(FACTOR),
        )
    }
}
