//! Hosts that are network namespaces, from which no route leads out.

use std::fs;

use tempfile::TempDir;

use crate::harness::*;
use crate::program;

/// A namespace with loopback and its own `/etc/hosts`. It ends with the process that holds it.
pub struct Host {
    pub holder: Process,
    pub folder: TempDir,
}

impl Host {
    pub fn new(names: &str) -> Host {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("hosts"), format!("127.0.0.1 localhost\n{names}\n")).unwrap();
        let script = "mount --bind hosts /etc/hosts; ip link set lo up; echo ready; exec sleep 600";
        let mut holder = command(["unshare", "--net", "--mount", "sh", "-ec", script], "");
        let holder = Process::start(holder.current_dir(&folder));
        holder.await_words("ready", 1);
        Host { holder, folder }
    }

    pub fn start(&self, words: impl IntoIterator<Item = impl AsRef<str>>, env: &str) -> Process {
        let target = self.holder.id().to_string();
        let mut command = command(["nsenter", "--net", "--mount", "--target", &target], env);
        command.env("TMPDIR", self.folder.path()).env("HOME", self.folder.path());
        // Hosts share the user's key, unless a test says where each has its own.
        if !env.contains("XDG_CONFIG_HOME") {
            command.env("XDG_CONFIG_HOME", env!("CARGO_TARGET_TMPDIR"));
        }
        Process::start(command.args(words.into_iter().map(|word| word.as_ref().to_owned())))
    }

    pub fn program(&self, env: &str) -> Process {
        self.start(program::words(), env)
    }

    pub fn rowire(&self, words: &str, env: &str) -> Process {
        self.start([ROWIRE].into_iter().chain(words.split(' ')), env)
    }

    pub fn ip(&self, words: &str) {
        self.start(["ip"].into_iter().chain(words.split(' ')), "").ends(0, &[]);
    }

    pub fn raise(&self, interface: &str, address: &str) {
        self.ip(&format!("address add {address}/24 dev {interface}"));
        self.ip(&format!("link set {interface} up"));
    }

    /// The kernel takes a moment to see that a cable is plugged in.
    pub fn await_carrier(&self, interface: &str) {
        let show = || self.start(["ip", "link", "show", interface], "").ends(0, &[]);
        assert!(eventually(|| show().contains("state UP").then_some(())).is_some());
    }

    pub fn bytes_received(&self, interface: &str) -> usize {
        let table = fs::read_to_string(format!("/proc/{}/net/dev", self.holder.id())).unwrap();
        let row = table.split_once(&format!("{interface}:")).unwrap().1;
        row.split_whitespace().next().unwrap().parse().unwrap()
    }
}
