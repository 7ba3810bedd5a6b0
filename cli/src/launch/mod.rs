//! `rowire launch`: a whole job on this machine.

mod group;
mod programs;
mod signals;
mod watch;

use std::ffi::OsString;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::process::Command;
use std::sync::mpsc;
use std::time::Duration;

use clap::value_parser;
use rowire::Role;
use socket2::{Domain, Socket, Type};

use self::group::{Group, Member};
use crate::{FAILURE, fail, serve};

/// The statuses that a shell gives a command that it cannot run, and one that it cannot find.
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

/// Run a job on this machine: servers, and copies of a command as its workers
///
/// The first process to fail stops the rest, and its exit status is ours. A signal goes to the
/// workers, and the servers stay until those have ended. Other settings reach every process as
/// ROWIRE_<NAME> in the environment.
#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// Copies of the command
    #[arg(short = 'n', long, value_parser = value_parser!(u32).range(1..=4096))]
    workers: u32,

    /// Server processes; with 0, each worker embeds a server
    #[arg(short, long, default_value_t = 0, value_parser = value_parser!(u32).range(0..=4096))]
    servers: u32,

    /// How long the workers have to end, after a signal or a failure, before the job is killed
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = seconds)]
    grace: Duration,

    /// The worker's program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.0..=1e6).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("give a number of seconds from 0 to 1000000")
}

pub(crate) fn run(mut program: Vec<OsString>, args: &Args) -> u8 {
    program.push(serve::NAME.into());
    launch(&program, args)
        .unwrap_or_else(|error| fail(FAILURE, format_args!("cannot run the job: {error}")))
}

fn launch(server: &[OsString], args: &Args) -> io::Result<u8> {
    let (report, events) = mpsc::channel();
    let _signals = signals::forward(report.clone())?;
    let (_port, root) = hold_port()?;
    let mut group = Group::new(report)?;

    let servers = (0..args.servers).map(|rank| (Member { role: Role::Server, rank }, server));
    let workers =
        (0..args.workers).map(|rank| (Member { role: Role::Worker, rank }, &*args.command));
    for (member, words) in servers.chain(workers) {
        let (program, arguments) = words.split_first().ok_or(io::ErrorKind::InvalidInput)?;
        let mut command = Command::new(program);
        args.place(command.args(arguments), member, root);
        if let Err(error) = group.start(member, &mut command) {
            let found = error.kind() != io::ErrorKind::NotFound;
            let status = if found { CANNOT_RUN } else { NOT_FOUND };
            return Ok(fail(status, format_args!("cannot start {member} as {program:?}: {error}")));
        }
    }
    watch::until_done(&mut group, &events, args.grace)
}

impl Args {
    /// Gives a process its place in this job, and none that an outer job gave us.
    fn place(&self, command: &mut Command, member: Member, root: SocketAddr) {
        for name in ["ROWIRE_IP_CONFIG", "ROWIRE_SCHEDULER", "ROWIRE_RANK", "ROWIRE_SERVER_ID"] {
            command.env_remove(name);
        }
        let number = if member.role == Role::Worker { "ROWIRE_RANK" } else { "ROWIRE_SERVER_ID" };
        command.envs([
            ("ROWIRE_ROOT", root.to_string()),
            ("ROWIRE_WORKERS", self.workers.to_string()),
            ("ROWIRE_SERVERS", self.servers.to_string()),
            ("ROWIRE_ROLE", member.role.to_string()),
            (number, member.rank.to_string()),
        ]);
    }
}

/// A free port that stays ours. While a socket is bound to it, the system gives it to nobody else;
/// since that socket does not listen, server 0 can still bind it by its number.
fn hold_port() -> io::Result<(Socket, SocketAddr)> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into())?;
    let address = socket.local_addr()?.as_socket().ok_or(io::ErrorKind::AddrNotAvailable)?;
    Ok((socket, address))
}
