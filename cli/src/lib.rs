//! The `rowire` command line, as a function that any program can host.
//!
//! **Internal to Rowire.** The commands and their flags are stable; this crate's API is not.

#![forbid(unsafe_code)]

mod bench;
mod bench_child;
mod doctor;
mod export;
mod launch;
mod serve;
mod status;

use std::ffi::OsString;
use std::fmt::Display;
use std::io::{self, Write};

use clap::Parser;
use tracing::Level;

const SUCCESS: u8 = 0;
const FAILURE: u8 = 1;
/// The status that clap, too, gives a bad command line.
const USAGE: u8 = 2;

/// A parameter store for training: dense and row-sparse push/pull at the speed of the link
#[derive(Debug, Parser)]
#[command(name = "rowire", bin_name = "rowire", version, no_binary_name = true)]
enum Command {
    Launch(launch::Args),
    #[command(name = serve::NAME)]
    Serve(Box<serve::Args>),
    Status(status::Args),
    Bench(Box<bench::Args>),
    #[command(name = bench_child::NAME, hide = true)]
    BenchChild(bench_child::Args),
    Export(export::Args),
    Doctor(doctor::Args),
    #[command(name = doctor::probe::NAME, hide = true)]
    DoctorProbe(doctor::probe::Args),
}

/// Runs the command in `args`, which do not include the program's name, and returns its exit
/// status. It never exits the process itself.
///
/// `program` is how to reach this function in a new process: `["rowire"]`, say, or
/// `["python", "-m", "rowire"]`. Commands that start children append their arguments to it.
///
/// ```
/// assert_eq!(rowire_cli::main(vec!["rowire".into()], ["--version".into()]), 0);
/// ```
pub fn main(program: Vec<OsString>, args: impl IntoIterator<Item = OsString>) -> u8 {
    let command = match Command::try_parse_from(args) {
        Ok(command) => command,
        // Help and the version come this way too.
        Err(error) => {
            error.print().ok();
            return if error.use_stderr() { USAGE } else { SUCCESS };
        }
    };
    // A benchmark starts many jobs, and their routine lines would break up its tables.
    log_to_stderr(if matches!(command, Command::Serve(_)) { Level::INFO } else { Level::WARN });
    match command {
        Command::Launch(args) => launch::run(program, &args),
        Command::Serve(args) => serve::run(&args),
        Command::Status(args) => status::run(&args),
        Command::Bench(args) => bench::run(program, &args),
        Command::BenchChild(args) => bench_child::run(&args),
        Command::Export(args) => export::run(&args),
        Command::Doctor(args) => doctor::run(program, &args),
        Command::DoctorProbe(args) => doctor::probe::run(&args),
    }
}

/// A host that already has a subscriber keeps it.
fn log_to_stderr(level: Level) {
    let logger = tracing_subscriber::fmt().with_writer(io::stderr).with_max_level(level);
    tracing::subscriber::set_global_default(logger.with_target(false).finish()).ok();
}

/// Prints `error`, and returns `status`.
fn fail(status: u8, error: impl Display) -> u8 {
    writeln!(io::stderr(), "error: {error}").ok();
    status
}
