//! The messages between the coordinator and the other members of a job.

use std::net::SocketAddr;
use std::sync::Arc;

use rowire_kernels::DType;
use rowire_transport::verbs::Rail;
use serde::{Deserialize, Serialize};

use super::checkpoint::{CheckpointTask, Folder, Progress, TaskReport};
use super::key::Key;
use super::table::{Rule, TableId, TableInfo, TableSpec};
use crate::error::{Error, Peer, Result};

/// A count of rounds, or the number of a round, for some of the tables.
pub(crate) type Rounds = std::collections::BTreeMap<TableId, u64>;

/// To the coordinator.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Request {
    Join(Join),
    /// A worker has come to a collective, having pushed so many rounds. A guest's is served alone.
    Collective {
        id: u64,
        purpose: Purpose,
        pushed: Rounds,
    },
    /// Gives up the last `Collective`, and any table that was waiting for its initial value. A worker's
    /// barrier still gets its `CollectiveDone`, which says whether it had been passed.
    Withdraw,
    /// The rounds that blocked calls wait for. If one of those calls is a barrier, `pushed` is all
    /// that the worker will push before it.
    Stalled {
        waits: Rounds,
        pushed: Option<Rounds>,
    },
    /// The table was given a rule that counts empty rounds.
    Counted(TableId),
    /// Asks for a `Missing`.
    Who,
    /// The worker will push no more. Until it is `gone`, it still waits for its rounds.
    Leave {
        pushed: Rounds,
        gone: bool,
    },
    /// The member cannot go on.
    Quit(Error),
    /// A server has carried out a `Create`, a `Delete` or a `Task`.
    Done(Result<()>),
    Report(TaskReport),
}

/// From the coordinator.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Notice {
    Welcome(Welcome),
    /// To a server, an order to make its slices. To others, news of the table.
    Create(Arc<TableInfo>),
    /// To a server, an order to delete its slices. To others, news that the table is gone.
    Delete(TableId),
    /// From now on, every slice of the table is to hear of every push.
    Counted(TableId),
    /// Answers the `Collective` that had this id.
    CollectiveDone {
        id: u64,
        result: Result<Outcome>,
    },
    /// This round of the table and all later ones cannot complete.
    RoundImpossible {
        table: TableId,
        round: u64,
        error: Error,
    },
    /// A worker of a sync job will push no more than these rounds.
    Departed {
        peer: Peer,
        pushed: Rounds,
    },
    /// Those whom the start of the job or a barrier waits for.
    Missing(String),
    /// The job is over, or will not have this member.
    Ended(Result<()>),
    /// To a server, a step of a save or a load.
    Task(Arc<CheckpointTask>),
    /// To those who wait for a save or a load.
    Progress(Progress),
    /// A load overwrites the table, and gives it this rule.
    Reloaded {
        key: Key,
        rule: Rule,
        own_rule: bool,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Join {
    /// The job's size, as far as the member was told it.
    pub workers: Option<u32>,
    pub servers: Option<u32>,
    pub join_as: JoinAs,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum JoinAs {
    Worker {
        rank: Option<u32>,
        mode: Mode,
    },
    Server {
        id: Option<u32>,
        endpoint: Endpoint,
        shards: Vec<ShardSpec>,
    },
    /// `job` is set by a guest that must come back to the job it knew.
    Guest {
        job: Option<u64>,
    },
}

/// What all workers of a job must agree on.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Mode {
    pub sync: bool,
    pub deterministic: bool,
}

/// How to reach a server.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Endpoint {
    /// Random. It names the server's Unix socket, and tells it from others that had its port.
    pub nonce: u64,
    /// Lanes take these in turn. An unspecified address stands for the coordinator's host.
    pub addresses: Vec<SocketAddr>,
    /// Lanes take these in turn too.
    pub rails: Rails,
    pub lanes: u32,
}

impl Endpoint {
    /// That of a server which no network reaches.
    pub fn nowhere(lanes: u32) -> Endpoint {
        Endpoint { nonce: 0, addresses: Vec::new(), rails: Ok(Vec::new()), lanes }
    }
}

pub(crate) type Rails = Result<Vec<Rail>, RdmaUnavailable>;

/// Why RDMA cannot be had, and what to do about it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct RdmaUnavailable {
    pub why: String,
    /// The user had reason to expect RDMA, and so is warned.
    pub expected: bool,
}

/// Rows that a server brings.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct ShardSpec {
    pub key: Key,
    pub dtype: DType,
    pub row_shape: Vec<usize>,
    pub rule: Option<Rule>,
    pub ids: Vec<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Welcome {
    pub job: u64,
    /// A worker's rank or a server's id.
    pub rank: Option<u32>,
    pub workers: u32,
    pub servers: Vec<Endpoint>,
    pub tables: Vec<Arc<TableInfo>>,
}

/// What a collective is for. A collective is a call that every worker makes, so it is a barrier
/// too.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Purpose {
    Barrier,
    Init {
        spec: TableSpec,
        exist_ok: bool,
        book: Option<Vec<u16>>,
    },
    /// The initial value of the table just made is written.
    Publish,
    Delete(Key),
    /// Guests only: when this is answered, all earlier news has arrived.
    CatchUp,
    /// Guests only: fails in a sync job. Waits until the first worker says what kind it is.
    MayPush,
    /// Guests only: ends a pool of servers.
    Shutdown,
    Save(Folder),
    Load(Folder),
}

/// The result of a collective that succeeded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) enum Outcome {
    #[default]
    Done,
    /// The table awaits its initial value, and then a `Publish`.
    Unwritten,
}

/// A worker's place in the rounds of a sync job that has several.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct RoundMember {
    pub rank: u32,
    pub workers: u32,
    /// Shares are summed in the order of ranks.
    pub ordered: bool,
}

impl RoundMember {
    /// `None` where each push is a round of its own.
    pub fn of(rank: u32, workers: u32, mode: Mode) -> Option<RoundMember> {
        (mode.sync && workers > 1).then_some(RoundMember {
            rank,
            workers,
            ordered: mode.deterministic,
        })
    }
}

/// Names a control connection.
pub(crate) type MemberId = u64;

/// Carries requests to the coordinator.
pub(crate) trait Control: Send {
    /// A failure shows as a [`Notice::Ended`], which is also how all answers come.
    fn send(&mut self, request: Request);
    fn hang_up(&mut self);
}
