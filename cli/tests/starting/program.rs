//! The user's program, which tests start as a process: this binary, running only [`program`].

use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::{fs, io};

use rowire::{Config, DType, Init, Kind, Rendezvous, Result, Store};

/// Its value is what the workers push, times their step. Jobs that met would get wrong sums.
pub const SEED: &str = "PROGRAM_SEED";
/// How many stores it makes, one after another.
pub const STORES: &str = "PROGRAM_STORES";
/// The rank that exits with status 7 once it has joined.
pub const QUITTER: &str = "PROGRAM_QUITTER";
/// Once it has joined, it starts a child and waits for SIGTERM, which the child must outlive.
pub const AWAITS_TERM: &str = "PROGRAM_AWAITS_TERM";
/// With an invitation in it, or `root`, the program is a guest that only looks in.
pub const GUEST: &str = "PROGRAM_GUEST";
/// A folder that stands in for PyTorch's store.
pub const STORE: &str = "PROGRAM_STORE";

/// Large enough to be split over every server and lane of these tests.
pub const FLOATS: usize = 1 << 19;

pub fn words() -> Vec<String> {
    let binary = std::env::current_exe().unwrap().display().to_string();
    [&binary, "--exact", "program::program", "--nocapture", "--quiet"].map(String::from).into()
}

struct Folder(PathBuf);

impl Rendezvous for Folder {
    fn set(&self, key: &str, value: &str) -> io::Result<()> {
        fs::write(self.0.join(key.replace('/', "-")), value)
    }

    fn get(&self, key: &str) -> io::Result<Option<String>> {
        Ok(fs::read_to_string(self.0.join(key.replace('/', "-"))).ok())
    }
}

fn number(name: &str) -> Option<u32> {
    std::env::var(name).ok().map(|value| value.parse().unwrap())
}

#[test]
fn program() {
    let Some(seed) = number(SEED) else { return };
    let ran = match std::env::var(GUEST) {
        Ok(invitation) => visit(&invitation),
        Err(_) => (0..number(STORES).unwrap_or(1)).try_for_each(|_| train(seed)),
    };
    if let Err(error) = ran {
        eprintln!("{error:?}");
        std::process::exit(1);
    }
}

fn train(seed: u32) -> Result<()> {
    let mut config = Config::from_env()?;
    if let Some(folder) = std::env::var_os(STORE) {
        config = config.rendezvous(Folder(folder.into()));
    }
    let store = rowire::create("dist_device_sync".parse::<Kind>()?, &config)?;
    if store.rank() == number(QUITTER) {
        store.abort("it was told to");
        std::thread::sleep(std::time::Duration::from_millis(100));
        std::process::exit(7);
    }
    let table = store.init("w", Init::zeros(&[FLOATS], DType::F32))?;
    let child = number(AWAITS_TERM).map(|_| await_term());
    for step in 0..5 {
        let mut values = vec![(seed * step) as f32; FLOATS];
        table.push(&values)?;
        table.pull(&mut values)?;
        assert!(values.iter().all(|&sum| sum == (store.num_workers() * seed * step) as f32));
    }
    if let Some(mut child) = child {
        drop(child.stdin.take());
        assert!(child.wait().unwrap().success());
    }
    report(&format!("worker {} of {}", store.rank().unwrap(), store.num_workers()), &store)
}

/// Returns a child that runs until its input closes.
fn await_term() -> Child {
    let mut signals = signal_hook::iterator::Signals::new([libc::SIGTERM]).unwrap();
    let child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
    println!("waiting for SIGTERM");
    signals.forever().next();
    child
}

fn visit(invitation: &str) -> Result<()> {
    let config = Config::from_env()?;
    let config = if invitation == "root" { config } else { config.invitation(invitation)? };
    report("guest", &rowire::connect(&config)?)
}

fn report(who: &str, store: &Store) -> Result<()> {
    let links =
        store.links()?.into_iter().map(|link| format!("{}:{}", link.transport, link.address));
    println!("{who} reached {}", links.collect::<Vec<_>>().join(" "));
    println!("invitation {}", store.invitation().unwrap());
    store.close()
}
