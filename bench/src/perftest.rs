//! The bare rate of RDMA links, as perftest's `ib_write_bw` measures it.
//!
//! A pushpull moves a table each way at once, and its rate counts both. So it is set beside
//! `ib_write_bw --bidirectional`, which does the same, with messages of the table's size.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use rowire_transport::verbs::{Protocol, Rail};
use serde::{Deserialize, Serialize};

use crate::Workload;
use crate::job::hold_port;

const PROGRAM: &str = "ib_write_bw";
/// A port's limit on one message is at least this.
const LARGEST: usize = 1 << 30;
/// It writes as many messages as Rowire makes steps in this time.
const SECONDS: f64 = 0.5;

/// What both ends of a link write.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Writes {
    bytes: usize,
    count: u32,
    both_ways: bool,
}

impl Writes {
    /// The bytes of `workload`, whose step took Rowire this long.
    pub fn like(workload: Workload, step_seconds: f64) -> Writes {
        let both_ways = workload != Workload::SparsePull;
        let bytes = (workload.payload_bytes() / if both_ways { 2 } else { 1 }).min(LARGEST);
        // It refuses fewer than five.
        Writes { bytes, count: ((SECONDS / step_seconds) as u32).clamp(5, 1_000_000), both_ways }
    }

    fn command(self, rail: &Rail, port: u16) -> Command {
        let mut command = Command::new(PROGRAM);
        command.args(["--output=bandwidth", "--report_gbits", "--noPeak", "--CPU-freq"]);
        command.arg(format!("--ib-dev={}", rail.device)).arg(format!("--ib-port={}", rail.port));
        if rail.protocol != Protocol::InfiniBand {
            command.arg(format!("--gid-index={}", rail.gid_index));
        }
        command.arg(format!("--size={}", self.bytes)).arg(format!("--iters={}", self.count));
        command.arg(format!("--port={port}"));
        if self.both_ways {
            command.args(["--bidirectional", "--report-both"]);
        }
        command
    }
}

/// A running `ib_write_bw`. Dropping this kills it.
pub(crate) struct End {
    child: Child,
    deadline: Instant,
}

/// Starts one end, and gives the TCP port at which it waits for the other.
pub(crate) fn listen(rail: &Rail, writes: Writes, timeout: Duration) -> Result<(End, u16), String> {
    let (_held, address) = hold_port((Ipv4Addr::UNSPECIFIED, 0).into())
        .map_err(|error| format!("cannot find a free port: {error}"))?;
    let mut end = End::start(&mut writes.command(rail, address.port()), timeout)?;
    match end.wait_unless(|| is_listening(address.port()))? {
        None => Ok((end, address.port())),
        Some(_) => Err(format!("{PROGRAM} ended before it listened")),
    }
}

/// The bytes a second between `rail` and the end at `far`, or 0 if either could not time itself.
pub(crate) fn rate(
    rail: &Rail,
    far: SocketAddr,
    writes: Writes,
    timeout: Duration,
) -> Result<f64, String> {
    let mut end = End::start(writes.command(rail, far.port()).arg(far.ip().to_string()), timeout)?;
    let printed = end.wait_unless(|| false)?.unwrap_or_default();
    bytes_per_second(&printed).ok_or_else(|| format!("{PROGRAM} printed no rate: {printed:?}"))
}

impl End {
    fn start(command: &mut Command, timeout: Duration) -> Result<End, String> {
        match command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn() {
            Ok(child) => Ok(End { child, deadline: Instant::now() + timeout }),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                Err("install perftest, which gives that figure".into())
            }
            Err(error) => Err(format!("cannot start {PROGRAM}: {error}")),
        }
    }

    /// Waits for it to end well, and gives what it printed; or gives `None` once `enough` holds.
    fn wait_unless(&mut self, enough: impl Fn() -> bool) -> Result<Option<String>, String> {
        while !enough() {
            match self.child.try_wait().map_err(|error| format!("{PROGRAM} is lost: {error}"))? {
                Some(status) => {
                    let printed = read(self.child.stdout.take());
                    if status.success() {
                        return Ok(Some(printed));
                    }
                    let said = read(self.child.stderr.take()) + &printed;
                    let said = said.split_whitespace().collect::<Vec<_>>().join(" ");
                    return Err(format!("{PROGRAM} failed ({status}): {said}"));
                }
                None if Instant::now() > self.deadline => {
                    return Err(format!("{PROGRAM} took too long; --timeout allows more"));
                }
                None => thread::sleep(Duration::from_millis(20)),
            }
        }
        Ok(None)
    }
}

impl Drop for End {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

fn read(pipe: Option<impl io::Read>) -> String {
    pipe.and_then(|pipe| io::read_to_string(pipe).ok()).unwrap_or_default()
}

/// Its lines that hold one number are gigabits a second: the total, and then each direction's. An
/// end that fails to calibrate its clock reports 0, which would halve the total unnoticed.
fn bytes_per_second(printed: &str) -> Option<f64> {
    let rates: Vec<f64> = printed.lines().filter_map(|line| line.trim().parse().ok()).collect();
    let timed = rates.iter().all(|rate| rate.is_normal());
    rates.first().map(|gigabits| if timed { gigabits * 1e9 / 8.0 } else { 0.0 })
}

/// It accepts only one connection, so calling it to find out would use it up.
fn is_listening(port: u16) -> bool {
    const LISTEN: &str = "0A";
    let port = format!(":{port:04X}");
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(fs::read_to_string);
    tables.iter().flatten().flat_map(|table| table.lines()).any(|line| {
        let fields: Vec<_> = line.split_whitespace().collect();
        matches!(fields[..], [_, local, _, LISTEN, ..] if local.ends_with(&port))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Size;

    #[test]
    fn a_rate_counts_only_if_both_ends_timed_themselves() {
        let printed = |total, ours, theirs| {
            format!("{total}\n---\n Local results:\n{ours}\n---\n Remote results:\n{theirs}\n")
        };
        assert_eq!(bytes_per_second(&printed(196.0, 97.5, 98.5)), Some(24.5e9));
        assert_eq!(bytes_per_second(&printed(97.5, 97.5, 0.0)), Some(0.0));
        assert_eq!(bytes_per_second("Conflicting CPU frequency values: 1200.0 != 3400.0"), None);
    }

    #[test]
    fn the_writes_are_the_bytes_of_a_step_in_its_directions() {
        let writes = Writes::like(Workload::Sweep(Size(1 << 20)), 1.0 / 1024.0);
        assert_eq!(writes, Writes { bytes: 1 << 20, count: 512, both_ways: true });
        let writes = Writes::like(Workload::SparsePull, 1.0);
        assert_eq!(writes, Writes { bytes: 8 << 20, count: 5, both_ways: false });
    }
}
