//! The parent's hold on its children: it hears from them, notices their end, and ends them.

use std::io::{self, BufRead, BufReader};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

use super::Launcher;
use super::message::{self, Assignment, News, Order, Role};
use crate::{Error, Result};

/// A child's news, or `None` once its output has closed.
type Event = (Role, Option<News>);

/// The running children of one job. Dropping this kills them; if the parent dies first, they
/// notice that their input has closed.
pub(super) struct Children<'a> {
    launcher: &'a Launcher,
    running: Vec<(Role, Child)>,
    sender: Sender<Event>,
    events: Receiver<Event>,
}

impl<'a> Children<'a> {
    pub fn new(launcher: &'a Launcher) -> Children<'a> {
        let (sender, events) = mpsc::channel();
        Children { launcher, running: Vec::new(), sender, events }
    }

    pub fn len(&self) -> usize {
        self.running.len()
    }

    pub fn start(&mut self, assignment: &Assignment) -> Result<()> {
        let (role, command) = (assignment.role, &self.launcher.command);
        self.spawn(assignment).map_err(Error::io(format!("start {role} as {command:?}")))
    }

    fn spawn(&mut self, assignment: &Assignment) -> io::Result<()> {
        let (program, args) = self.launcher.command.split_first().ok_or(io::ErrorKind::NotFound)?;
        let mut child = Command::new(program)
            .args(args)
            .arg(serde_json::to_string(assignment)?)
            // The Python package's command loads NumPy, whose threads would spin beside the job.
            .env("OPENBLAS_NUM_THREADS", "1")
            .envs(assignment.token.iter().map(|token| ("ROWIRE_TOKEN", token)))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let (role, output, events) = (assignment.role, child.stdout.take(), self.sender.clone());
        self.running.push((role, child));
        let output = output.ok_or(io::ErrorKind::BrokenPipe)?;
        thread::Builder::new().spawn(move || relay(role, output, &events)).map(drop)
    }

    pub fn tell_all(&mut self, order: Order) {
        for input in self.running.iter_mut().filter_map(|(_, child)| child.stdin.as_mut()) {
            // A child that cannot be told has ended, and `next` will say how.
            message::send(input, &order).ok();
        }
    }

    /// Waits for news from any child, and gives `None` when all have ended well.
    pub fn next(&mut self) -> Result<Option<News>> {
        while !self.running.is_empty() {
            match self.events.recv_timeout(self.launcher.timeout) {
                Ok((role, Some(News::Failed(why)))) => {
                    return Err(Error::Child(format!("{role} failed: {why}")));
                }
                Ok((_, Some(news))) => return Ok(Some(news)),
                Ok((role, None)) => self.reap(role)?,
                Err(_) => return Err(self.silence()),
            }
        }
        Ok(None)
    }

    /// Waits for the first news that `pick` takes.
    pub fn wait_for<T>(&mut self, pick: impl Fn(News) -> Option<T>) -> Result<T> {
        while let Some(news) = self.next()? {
            if let Some(picked) = pick(news) {
                return Ok(picked);
            }
        }
        Err(Error::Child("the job's processes ended before they had done their work".into()))
    }

    fn reap(&mut self, role: Role) -> Result<()> {
        for (_, mut child) in self.running.extract_if(.., |(other, _)| *other == role) {
            let status = child.wait().map_err(Error::io(format!("wait for {role}")))?;
            if !status.success() {
                return Err(Error::Child(format!("{role} failed ({status})")));
            }
        }
        Ok(())
    }

    fn silence(&self) -> Error {
        let roles: Vec<_> = self.running.iter().map(|(role, _)| role.to_string()).collect();
        let (roles, timeout) = (roles.join(", "), self.launcher.timeout);
        Error::Child(format!("no result in {timeout:?} from {roles}; a long run needs --timeout"))
    }
}

impl Drop for Children<'_> {
    fn drop(&mut self) {
        // All are killed before any is waited for, so that none has time to mourn another.
        for (_, child) in &mut self.running {
            child.kill().ok();
        }
        for (_, child) in &mut self.running {
            child.wait().ok();
        }
    }
}

fn relay(role: Role, output: ChildStdout, events: &Sender<Event>) {
    for line in BufReader::new(output).split(b'\n').map_while(Result::ok) {
        match serde_json::from_slice(&line) {
            Ok(news) => drop(events.send((role, Some(news)))),
            // The program that hosts us may print lines of its own.
            Err(_) => tracing::warn!("{role} printed: {}", String::from_utf8_lossy(&line)),
        }
    }
    events.send((role, None)).ok();
}
