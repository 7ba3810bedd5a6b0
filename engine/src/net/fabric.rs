//! A process's RDMA ports: which one each lane and each link takes.

use std::io;
use std::net::TcpStream;
use std::time::Duration;

use rowire_kernels::cuda;
use rowire_transport::Link;
use rowire_transport::topology::{Affinity, Topology};
use rowire_transport::verbs::{self, Devices, End, NicSpec, Port, Rail};

use crate::config::Config;
use crate::error::{Result, bail};
use crate::protocol::control::{Rails, RdmaUnavailable};
use crate::protocol::transport::Transport;

pub(crate) struct Fabric {
    /// The ports that would serve a lane.
    pub rails: Rails,
    ports: Vec<Port>,
    wanted: Vec<NicSpec>,
    topology: Topology,
    devices: Devices,
    timeout: Duration,
}

impl Fabric {
    /// Looks at this host, and opens nothing. It fails only if verbs are forced and cannot be had.
    pub fn survey(config: &Config) -> Result<Fabric> {
        let allowed = config.transport.allows(Transport::Verbs);
        let wanted = config.nics()?;
        let ports = if allowed { verbs::ports() } else { Vec::new() };
        let rails = match verbs::rails(&ports, &wanted) {
            _ if !allowed => Err(format!("transport is {}", config.transport)),
            Err(why) if ports.is_empty() => Err(why),
            rails => verbs::check_library().and(rails),
        };
        if let (Transport::Verbs, Err(why)) = (config.transport, &rails) {
            bail!(Config, "transport is verbs, but {why}");
        }
        let expected = allowed && !(ports.is_empty() && wanted.is_empty());
        Ok(Fabric {
            topology: if rails.is_ok() { Topology::load() } else { Topology::default() },
            rails: rails.map_err(|why| RdmaUnavailable { why, expected }),
            ports,
            wanted,
            devices: Devices::default(),
            timeout: config.peer_timeout,
        })
    }

    /// The rail of a server's lane.
    pub fn rail(&self, lane: u32) -> Option<&Rail> {
        self.rails.iter().flatten().cycle().nth(lane as usize)
    }

    /// Where a lane and its memory belong: next to its NIC.
    pub fn affinity(&self, lane: u32) -> Option<Affinity> {
        self.topology.affinity(&self.rail(lane)?.device)
    }

    /// Gives the devices that are nearest to the GPU with an ordinal; none, if that is not known.
    pub fn nearest(&self) -> impl Fn(u32) -> Vec<String> + use<> {
        let (rails, topology) = (self.rails.clone(), self.topology.clone());
        move |ordinal| {
            let names: Vec<&str> = rails.iter().flatten().map(|rail| &*rail.device).collect();
            if topology.nodes() == 0 {
                return Vec::new();
            }
            let Ok(pci_id) = cuda::pci_id(ordinal) else { return Vec::new() };
            topology.nearest_nics(&pci_id, &names)
        }
    }

    /// The rails from which a worker tries to reach a lane of a server that has `theirs`.
    /// The lane's own rail comes with them.
    pub fn rails_to(
        &self,
        theirs: &Rails,
        lane: u32,
        turn: usize,
    ) -> Result<(Vec<Rail>, Rail), RdmaUnavailable> {
        if let Err(unavailable) = &self.rails {
            return Err(unavailable.clone());
        }
        let theirs = theirs.as_ref().map_err(|unavailable| RdmaUnavailable {
            why: format!("at the server, {}", unavailable.why),
            ..*unavailable
        })?;
        let Some(peer) = theirs.iter().cycle().nth(lane as usize) else {
            return Err(RdmaUnavailable {
                why: "the server has no RDMA port".into(),
                expected: false,
            });
        };
        let mut near: Vec<_> =
            cuda::active_ordinals().into_iter().flat_map(self.nearest()).collect();
        // Hosts with several NICs are often cabled so that devices of the same name are closest.
        if near.is_empty() && theirs.len() > 1 {
            near.push(peer.device.clone());
        }
        verbs::rails_to(&self.ports, &self.wanted, peer, &near, turn)
            .map(|ours| (ours, peer.clone()))
            .map_err(|why| RdmaUnavailable { why, expected: true })
    }

    /// Makes our end of a link, as one of about `links` that the thread of `lane` will drive.
    pub fn connect(
        &self,
        socket: TcpStream,
        rail: &Rail,
        lane: u32,
        links: usize,
        capacity: usize,
    ) -> io::Result<Box<dyn Link>> {
        self.devices.connect(socket, End { rail, lane, links, capacity, timeout: self.timeout })
    }
}
