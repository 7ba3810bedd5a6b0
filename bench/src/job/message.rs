//! What a parent and its children say to each other, as one line of JSON each.

use std::fmt;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::time::Duration;

use rowire::Config;
use serde::{Deserialize, Serialize};

use super::Cluster;
use crate::growth::Case;
use crate::{Medium, Outcome, Result, Steps, Workload};

/// All that a child needs to know. It is the child's last argument.
#[derive(Serialize, Deserialize)]
pub(super) struct Assignment {
    pub role: Role,
    pub root: SocketAddr,
    pub cluster: Cluster,
    pub medium: Medium,
    pub nic: Option<String>,
    pub task: Task,
    /// Of a job on two hosts. A child gets it in its environment, which other users cannot read.
    #[serde(skip)]
    pub token: Option<String>,
}

impl Assignment {
    /// The settings that all members of the job share.
    pub fn config(&self) -> Result<Config> {
        let mut config = Config::from_env()?
            .root(self.root.to_string())
            .workers(self.cluster.workers)
            .servers(self.cluster.servers)
            .transport(self.medium.transport());
        if let Some(nic) = &self.nic {
            config = config.nic(nic);
        }
        if let Some(token) = &self.token {
            config = config.token(token);
        }
        Ok(match self.cluster.threads {
            Some(threads) => config.threads(threads),
            None => config,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Role {
    Server(u32),
    Worker(u32),
}

/// What the workers do.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Task {
    /// These in turn, on one store.
    Run(Vec<(Workload, Steps)>),
    Grow(Case, Steps),
    /// Wake every part of the store, and then do nothing until [`Order::Resume`].
    Idle,
}

/// From the parent, on a child's standard input.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) enum Order {
    /// Answer with [`News::CpuTime`].
    TellCpuTime,
    Resume,
}

/// From a child, on its standard output.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum News {
    Listening(SocketAddr),
    /// Of the workload at this place in the task.
    Outcome(usize, Outcome),
    Idling,
    /// Of all the child's threads, so far.
    CpuTime(Duration),
    /// A server's most resident bytes, told when its job has ended.
    PeakMemory(usize),
    Failed(String),
}

pub(super) fn send(mut pipe: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    pipe.write_all(&line)?;
    pipe.flush()
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Role::Server(id) => write!(f, "server {id}"),
            Role::Worker(rank) => write!(f, "worker {rank}"),
        }
    }
}
