//! Processes that have a deadline and never outlive their test.

use std::fs::{self, File};
use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use socket2::{Domain, Socket, Type};
use tempfile::NamedTempFile;

use crate::program;

pub const ROWIRE: &str = env!("CARGO_BIN_EXE_rowire");

/// A command whose only environment is `PATH`, what leads to this user's key, and the `NAME=value`
/// words of `env`.
pub fn command(words: impl IntoIterator<Item = impl AsRef<str>>, env: &str) -> Command {
    let mut words = words.into_iter().map(|word| word.as_ref().to_owned());
    let mut command = Command::new(words.next().unwrap());
    let kept =
        ["PATH", "HOME", "XDG_CONFIG_HOME"].map(|name| Some((name, std::env::var_os(name)?)));
    command.args(words).env_clear().envs(kept.into_iter().flatten());
    command.env(program::SEED, "1").envs(env.split(' ').filter_map(|word| word.split_once('=')));
    command
}

/// Starts the user's program.
pub fn program(env: &str) -> Process {
    Process::start(&mut command(program::words(), env))
}

/// Starts `rowire` with these words.
pub fn rowire(words: &str, env: &str) -> Process {
    Process::start(command([ROWIRE], env).args(words.split(' ')))
}

pub struct Process {
    child: Child,
    /// Both of its streams.
    output: NamedTempFile,
}

impl Process {
    pub fn start(command: &mut Command) -> Process {
        let output = NamedTempFile::new().unwrap();
        let stream = || File::options().append(true).open(&output).unwrap();
        let child = command.stdin(Stdio::null()).stdout(stream()).stderr(stream()).spawn();
        Process { child: child.unwrap_or_else(|error| panic!("{command:?}: {error}")), output }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn output(&self) -> String {
        fs::read_to_string(&self.output).unwrap()
    }

    /// Waits until it has printed `words` so many times.
    #[track_caller]
    pub fn await_words(&self, words: &str, times: usize) {
        let printed = eventually(|| (self.output().matches(words).count() >= times).then_some(()));
        assert!(printed.is_some(), "it never said {words:?}:\n{}", self.output());
    }

    /// Waits for its end, checks its status and that it said `words`, and returns all that it said.
    #[track_caller]
    pub fn ends(mut self, code: i32, words: &[&str]) -> String {
        let status = eventually(|| self.child.try_wait().unwrap());
        let output = self.output();
        assert_eq!(status.map(|status| status.code()), Some(Some(code)), "{output}");
        assert!(words.iter().all(|words| output.contains(words)), "no {words:?} in:\n{output}");
        output
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

/// Checks that all exit with 0 and that `workers` ranks took part, and returns all that they said.
#[track_caller]
pub fn succeed(job: impl IntoIterator<Item = Process>, workers: u32) -> String {
    let (job, mut output): (Vec<_>, _) = (job.into_iter().collect(), String::new());
    for process in job {
        output += &process.ends(0, &[]);
    }
    for rank in 0..workers {
        assert!(output.contains(&format!("worker {rank} of {workers} reached")), "{output}");
    }
    output
}

pub fn invitation_in(output: &str) -> &str {
    output.lines().find_map(|line| line.strip_prefix("invitation ")).unwrap()
}

/// `None` if it has not happened by the deadline.
pub fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        match attempt() {
            None if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(10)),
            result => return result,
        }
    }
}

/// A port on 127.0.0.1 that a job can bind, and that the system gives to nobody else.
pub struct Port {
    pub address: SocketAddr,
    _held: Socket,
}

impl Port {
    pub fn new() -> Port {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.set_reuse_address(true).unwrap();
        socket.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
        Port { address: socket.local_addr().unwrap().as_socket().unwrap(), _held: socket }
    }

    /// The settings of a job that has its root here.
    pub fn job(&self, workers: u32, servers: u32) -> String {
        job(&self.address.to_string(), workers, servers)
    }

    pub fn dmlc(&self, workers: u32, servers: u32) -> String {
        format!(
            "DMLC_PS_ROOT_URI=127.0.0.1 DMLC_PS_ROOT_PORT={} DMLC_NUM_WORKER={workers} \
             DMLC_NUM_SERVER={servers}",
            self.address.port()
        )
    }
}

pub fn job(root: &str, workers: u32, servers: u32) -> String {
    format!("ROWIRE_ROOT={root} ROWIRE_WORKERS={workers} ROWIRE_SERVERS={servers}")
}
