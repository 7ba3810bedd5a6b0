//! The RDMA ports, and which of them a job would use.

use std::fs;
use std::path::Path;

use rowire_transport::topology::Topology;
use rowire_transport::verbs::{self, NicSpec, Rail};
use serde::{Deserialize, Serialize};

const MELLANOX: &str = "0x15b3";

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Rdma {
    pub ports: Vec<Port>,
    /// Why no port can be chosen, if there is one or one was named.
    pub problem: Option<String>,
    /// Why this build, on this host, cannot use verbs whatever the ports.
    pub library_problem: Option<String>,
    /// Whether `/dev/infiniband` is there. A container often sees the ports but not that.
    pub device_files: bool,
    /// Whether the PCI bus has a ConnectX card, with or without its RDMA driver.
    pub connectx: bool,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Port {
    pub device: String,
    pub port: u8,
    pub state: String,
    pub rate: String,
    pub lid: u16,
    pub pci: Option<String>,
    pub numa_node: Option<usize>,
    /// Where its lanes would run.
    pub seat: Option<String>,
    pub gids: Vec<Gid>,
    /// The GID that a job would offer, if it would use this port.
    pub chosen_gid: Option<u8>,
    /// Why it would not.
    pub passed_over: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Gid {
    pub index: u8,
    pub address: String,
    pub protocol: String,
    pub interface: Option<String>,
}

/// `nic` is the setting of that name.
pub(super) fn survey(nic: Option<&str>) -> Rdma {
    let ports = verbs::ports();
    let topology = if ports.is_empty() { Topology::default() } else { Topology::load() };
    let named = nic.into_iter().flat_map(|list| list.split(',')).filter(|it| !it.trim().is_empty());
    let wanted: Result<Vec<NicSpec>, String> = named.map(str::parse).collect();
    let rails = wanted.and_then(|wanted| verbs::rails(&ports, &wanted));
    let chosen = rails.as_deref().unwrap_or_default();
    Rdma {
        ports: ports.iter().map(|port| describe(port, chosen, nic.is_some(), &topology)).collect(),
        problem: rails.err().filter(|_| !ports.is_empty() || nic.is_some()).map(|why| match nic {
            Some(nic) => format!("with ROWIRE_NIC={nic}, {why}"),
            None => why,
        }),
        library_problem: verbs::check_library().err(),
        device_files: Path::new("/dev/infiniband").exists(),
        connectx: has_connectx(),
    }
}

fn describe(port: &verbs::Port, rails: &[Rail], named: bool, topology: &Topology) -> Port {
    let rail = rails.iter().find(|rail| rail.device == port.device && rail.port == port.number);
    let passed_over = || match verbs::rails(std::slice::from_ref(port), &[]) {
        Err(why) => why,
        Ok(_) if named => "ROWIRE_NIC does not choose it".into(),
        Ok(_) => "other ports are likelier to reach a peer; set ROWIRE_NIC to use this one".into(),
    };
    let gid = |gid: &verbs::Gid| Gid {
        index: gid.index,
        address: gid.ip().to_string(),
        protocol: gid.protocol.to_string(),
        interface: gid.interface.clone(),
    };
    Port {
        device: port.device.clone(),
        port: port.number,
        state: port.state.clone(),
        rate: port.rate.clone(),
        lid: port.lid,
        pci: port.pci.clone(),
        numa_node: port.pci.as_ref().and_then(|pci| topology.node(pci)),
        seat: topology.affinity(&port.device).map(|affinity| affinity.to_string()),
        gids: port.gids.iter().map(gid).collect(),
        chosen_gid: rail.map(|rail| rail.gid_index),
        passed_over: rail.is_none().then(passed_over),
    }
}

fn has_connectx() -> bool {
    fs::read_dir("/sys/bus/pci/devices").into_iter().flatten().flatten().any(|device| {
        let read = |file| fs::read_to_string(device.path().join(file)).unwrap_or_default();
        read("vendor").trim() == MELLANOX && read("class").starts_with("0x02")
    })
}

impl Rdma {
    /// The ports that a job would use.
    pub fn chosen(&self) -> impl Iterator<Item = &Port> {
        self.ports.iter().filter(|port| port.chosen_gid.is_some())
    }

    /// Why verbs is not worth trying.
    pub fn obstacle(&self) -> Option<&str> {
        match self.ports.is_empty() {
            true => self.problem.as_deref().or(Some("this host has no RDMA device")),
            false => self.library_problem.as_deref().or(self.problem.as_deref()),
        }
    }
}

impl Port {
    /// As in `mlx5_0:1`.
    pub fn name(&self) -> String {
        format!("{}:{}", self.device, self.port)
    }

    /// The value of `nic` that picks this port, and its chosen GID.
    pub fn setting(&self) -> String {
        let gid = self.chosen_gid.map(|index| format!(":{index}"));
        self.name() + &gid.unwrap_or_default()
    }
}
