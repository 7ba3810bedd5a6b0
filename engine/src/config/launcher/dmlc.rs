//! The variables of dmlc's tracker, as MXNet and ps-lite read them.

use crate::config::env::Vars;
use crate::config::plan::JobPlace;
use crate::config::{Advertise, HostPort, MOST_SERVERS, MOST_WORKERS, Root, root, text};
use crate::error::{Result, Role, bail};

const HOST: &str = "DMLC_PS_ROOT_URI";
const PORT: &str = "DMLC_PS_ROOT_PORT";

#[derive(Clone, Debug)]
pub(in crate::config) struct Dmlc {
    pub place: JobPlace,
    host: Option<String>,
    port: Option<u16>,
}

impl Dmlc {
    pub fn detect(vars: &Vars) -> Result<Option<Dmlc>> {
        let Some(role) = vars.parse("DMLC_ROLE", text::role)? else { return Ok(None) };
        let workers = vars.parse("DMLC_NUM_WORKER", |n| text::count(n, 1..=MOST_WORKERS))?;
        let servers = vars.parse("DMLC_NUM_SERVER", |n| text::count(n, 0..=MOST_SERVERS))?;
        let task = |tasks: u32| vars.parse("DMLC_TASK_ID", |id| text::count(id, 0..=tasks - 1));
        let most_workers = workers.unwrap_or(MOST_WORKERS);
        let (rank, server_id) = match role {
            Role::Worker => (task(most_workers)?, None),
            // The tracker numbers workers first. A server that is numbered otherwise is given an
            // id.
            Role::Server => {
                let task = task(most_workers + servers.unwrap_or(MOST_SERVERS))?;
                (None, task.and_then(|task| task.checked_sub(workers?)))
            }
            Role::Scheduler => (None, None),
        };
        let node_host = vars.parse("DMLC_NODE_HOST", root::host)?.map(Advertise::NodeHost);
        let interface = vars.text("DMLC_INTERFACE").map(|list| Advertise::interfaces(&list));
        let place = JobPlace {
            role: Some(role),
            rank,
            server_id,
            workers,
            servers,
            scheduler: Some(true),
            advertise: node_host.or(interface),
        };
        let (host, port) = (vars.parse(HOST, root::host)?, vars.parse(PORT, text::port)?);
        Ok(Some(Dmlc { place, host, port }))
    }

    /// `place` has the settings merged in, which may stand in for the counts.
    pub fn root(&self, place: &JobPlace) -> Result<Root> {
        let missing = match (self.host.clone(), self.port) {
            (None, _) => HOST,
            (_, None) => PORT,
            _ if place.workers.is_none() => "DMLC_NUM_WORKER",
            _ if place.servers.is_none() => "DMLC_NUM_SERVER",
            (Some(host), Some(port)) => {
                let setting = "DMLC_PS_ROOT_URI and DMLC_PS_ROOT_PORT";
                return Ok(Root::Address(HostPort { host, port, setting }));
            }
        };
        bail!(Config, "DMLC_ROLE is set, so {missing} must be too")
    }
}
