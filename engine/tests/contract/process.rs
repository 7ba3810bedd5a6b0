//! Workers and servers that can be killed: this test binary, run again as a child.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

use crate::harness::*;

const ROLE: &str = "CONTRACT_CHILD";
const READY: &str = "ready at ";

/// The table that a child worker makes: larger than a ring, so that a death cuts a push short.
pub const SHAPE: [usize; 2] = [1024, 1024];

/// Dropping it kills it.
pub struct Process {
    child: Child,
    /// Where a server listens.
    pub address: String,
}

impl Process {
    /// Server `id` of a job of two workers and two servers.
    pub fn server(job: &Job, root: &str, id: u32) -> Process {
        Process::spawn("server", root, ("SERVER_ID", id), job.server_transport(id))
    }

    /// Worker 1 of such a job. It makes the table `"w"`, and then pushes ones to it for ever.
    pub fn worker(job: &Job, root: &str, kind: Kind) -> Process {
        Process::spawn(&kind.to_string(), root, ("RANK", 1), job.worker_transport(1))
    }

    fn spawn(role: &str, root: &str, (seat, number): (&str, u32), transport: Transport) -> Process {
        let (number, transport) = (number.to_string(), transport.to_string());
        let settings = [
            ("ROOT", root),
            ("WORKERS", "2"),
            ("SERVERS", "2"),
            ("TRANSPORT", &transport),
            (seat, &number),
        ];
        let child = Command::new(std::env::current_exe().unwrap())
            .args(["process::child", "--exact", "--ignored", "--nocapture"])
            .envs(settings.map(|(name, value)| (format!("ROWIRE_{name}"), value)))
            .env(ROLE, role)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn();
        let mut process = Process { child: child.unwrap(), address: String::new() };
        let mut lines = BufReader::new(process.child.stdout.as_mut().unwrap()).lines();
        let address = lines.find_map(|line| Some(line.ok()?.split_once(READY)?.1.to_owned()));
        process.address = address.expect("the child ended before it was ready");
        process
    }

    pub fn kill(self) {}
}

impl Drop for Process {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

#[test]
#[ignore = "not a test, but the body of a child process"]
fn child() -> Result<()> {
    let Ok(role) = std::env::var(ROLE) else { return Ok(()) };
    // The pipe closes when the parent ends, however it does.
    std::thread::spawn(|| {
        std::io::stdin().read_line(&mut String::new()).ok();
        std::process::exit(1)
    });
    let config = Config::from_env()?;
    if role == "server" {
        let server = Server::bind(&config)?;
        println!("{READY}{}", server.address());
        server.run().ok();
        return Ok(());
    }
    let store = create(role.parse()?, &config)?;
    println!("{READY}");
    let (table, ones) = (store.init("w", sums(&SHAPE))?, vec![1.0f32; SHAPE[0] * SHAPE[1]]);
    loop {
        table.push(&ones)?;
    }
}
