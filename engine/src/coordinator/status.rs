//! What the coordinator tells an observer.

use super::Coordinator;
use super::changes::Stage;
use super::collective::describe;
use super::members::{Presence, Worker};
use crate::error::Role;
use crate::protocol::control::MemberId;
use crate::protocol::report::{Cause, Member, Part, Report, Slice, State, Table, Traffic, Wait};
use crate::protocol::sample::{JobSnapshot, rule_name};
use crate::protocol::table::{Spread, TableInfo};

impl Coordinator {
    /// Leaves out the member that asks.
    pub fn roll(&self, asker: MemberId) -> JobSnapshot {
        let mode = self.mode.map(|mode| match mode.sync {
            _ if self.workers.is_empty() => "pool",
            true => "sync",
            false => "async",
        });
        let report = Report {
            job: format!("{:016x}", self.job),
            mode: mode.map(str::to_owned),
            members: self.call_members(asker),
            tables: self.catalog.tables().map(|table| summarize(table)).collect(),
            waits: self.open_waits(),
            ..Report::default()
        };
        let servers = (0..).zip(&self.servers).filter_map(|(id, server)| {
            server.as_ref().map(|(_, endpoint)| (id, (endpoint.nonce, endpoint.addresses.clone())))
        });
        JobSnapshot { report, servers: servers.collect() }
    }

    fn call_members(&self, asker: MemberId) -> Vec<Member> {
        let connected = self.members.iter().filter(|&(&id, _)| id != asker).map(|(&id, member)| {
            let role = match member.role {
                Some(Role::Worker) => Part::Worker,
                Some(_) => Part::Server,
                None => Part::Guest,
            };
            let state = match self.rank_of(id).map(|rank| &self.workers[rank].presence) {
                Some(Presence::Left { .. }) => State::Leaving,
                _ if member.welcomed => State::Running,
                _ => State::Joining,
            };
            let (rank, address) = (self.peer(id).map(|peer| peer.rank), member.address.clone());
            Member { role, rank, address: Some(address), state, why: None }
        });
        let servers = (0..).zip(&self.servers).filter(|(_, server)| server.is_none());
        let servers = servers.map(|(id, _)| awaited(Part::Server, id));
        let workers = (0..).zip(&self.workers).filter_map(|(rank, worker)| {
            let (state, peer, why) = match &worker.presence {
                Presence::Awaited => (State::Awaited, None, None),
                Presence::Left { peer, member: None, .. } => (State::Left, Some(peer), None),
                Presence::Lost(error) => (State::Lost, error.peer(), Some(error.to_string())),
                _ => return None,
            };
            let address = peer.map(|peer| peer.address.clone());
            Some(Member { state, address, why, ..awaited(Part::Worker, rank) })
        });
        let mut members: Vec<_> = connected.chain(servers).chain(workers).collect();
        members.sort_by_key(|member| (member.role, member.rank.is_none(), member.rank));
        members
    }

    fn open_waits(&self) -> Vec<Wait> {
        let wait =
            |what, name: &str, role, ranks| Wait { what, name: name.to_owned(), role, ranks };
        let workers = |is: fn(&Worker) -> bool| -> Vec<u32> {
            (0..)
                .zip(&self.workers)
                .filter(|(_, worker)| is(worker))
                .map(|(rank, _)| rank)
                .collect()
        };
        let servers = (0..).zip(&self.servers).filter(|(_, server)| server.is_none());
        let awaited = workers(|worker| matches!(worker.presence, Presence::Awaited));
        let mut waits = vec![
            wait(Cause::Start, "the start", Part::Server, servers.map(|(id, _)| id).collect()),
            wait(Cause::Start, "the start", Part::Worker, awaited),
        ];
        if let Some(arrival) = self.workers.iter().find_map(|worker| worker.arrival.as_ref()) {
            let absent = workers(|worker| worker.arrival.is_none());
            waits.push(wait(Cause::Barrier, &describe(&arrival.purpose), Part::Worker, absent));
        }
        if let Stage::Ordered { waiting, .. } = &self.stage {
            let ids = waiting.iter().filter_map(|&server| Some(self.peer(server)?.rank));
            waits.push(wait(Cause::Order, "work on the tables", Part::Server, ids.collect()));
        }
        waits.retain(|wait| !wait.ranks.is_empty());
        waits
    }
}

fn awaited(role: Part, rank: u32) -> Member {
    Member { role, rank: Some(rank), address: None, state: State::Awaited, why: None }
}

fn summarize(TableInfo { id, spec, placement, .. }: &TableInfo) -> Table {
    let partition = match spec.spread {
        Spread::Auto => "auto",
        Spread::Range => "range",
        Spread::Hash => "hash",
        Spread::Book { .. } => "book",
    };
    let slices = placement.homes().iter().enumerate().map(|(slice, home)| Slice {
        server: home.server,
        lane: home.lane,
        rows: placement.positions(slice).len() as u64,
    });
    Table {
        key: spec.key.clone(),
        id: *id,
        shape: spec.shape.clone(),
        dtype: spec.dtype.to_string(),
        device: spec.context.to_string(),
        rule: rule_name(&spec.rule),
        partition: partition.to_owned(),
        bytes: spec.bytes() as u64,
        rounds: 0,
        slices: slices.collect(),
        total: Traffic::default(),
        rate: Traffic::default(),
    }
}
