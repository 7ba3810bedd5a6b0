//! Choosing ports and GIDs: pure functions over the tables of [`Port`].

use std::fmt;
use std::net::Ipv6Addr;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::port::{Gid, Port, Protocol};

/// A port and one of its GIDs: one end of a link.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rail {
    /// The device.
    pub device: String,
    /// The port's number.
    pub port: u8,
    /// The GID's place in the port's table.
    pub gid_index: u8,
    /// The GID.
    pub gid: Ipv6Addr,
    /// How many leading bits of `gid` its subnet shares.
    pub prefix: u8,
    /// The port's address within an InfiniBand subnet.
    pub lid: u16,
    /// What is on the wire.
    pub protocol: Protocol,
}

/// A device that the user named, as `device`, `device:port` or `device:port:gid_index`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NicSpec {
    device: String,
    port: Option<u8>,
    gid_index: Option<u8>,
}

/// The best GID of each port that is up, among those `wanted`; of all, if none is. The error says
/// why there is none, and what to do.
pub fn rails(ports: &[Port], wanted: &[NicSpec]) -> Result<Vec<Rail>, String> {
    let mut all = best_of_each(ports, wanted, None)?;
    // A management port with only a link-local address must not take a lane from the real fabric.
    let best = all.iter().map(Rail::reach).min();
    all.retain(|rail| !wanted.is_empty() || Some(rail.reach()) == best);
    Ok(all)
}

/// The rails from which to try to reach `peer`, in order: one of those `near` our GPUs, and one in
/// the peer's subnet. Among equals, successive values of `turn` take each in turn. On InfiniBand,
/// where separate fabrics mostly keep the same default prefix, the port with the peer's own device
/// name and number is tried last.
pub fn rails_to(
    ports: &[Port],
    wanted: &[NicSpec],
    peer: &Rail,
    near: &[String],
    turn: usize,
) -> Result<Vec<Rail>, String> {
    rails(ports, wanted)?;
    let all = best_of_each(ports, wanted, Some(peer)).map_err(|_| {
        format!("no port here has a GID like that of {peer}; choose matching ports with nic")
    })?;
    let beside = |rail: &&Rail| rail.shares_subnet(peer);
    let nearest: Vec<&Rail> = all.iter().filter(|rail| near.contains(&rail.device)).collect();
    let pick = |among: Vec<&Rail>| {
        let direct: Vec<&Rail> = among.iter().copied().filter(beside).collect();
        let among = if direct.is_empty() { among } else { direct };
        among.get(turn.checked_rem(among.len())?).map(|&rail| rail.clone())
    };
    let first = pick(nearest);
    let settled = first.as_ref().is_some_and(|rail| rail.shares_subnet(peer));
    let second = pick(all.iter().collect()).filter(|rail| !settled && Some(rail) != first.as_ref());
    let mut order: Vec<Rail> = first.into_iter().chain(second).collect();
    let same_name = all.iter().find(|rail| (&rail.device, rail.port) == (&peer.device, peer.port));
    let untried = |rail: &&Rail| peer.protocol == Protocol::InfiniBand && !order.contains(rail);
    order.extend(same_name.filter(untried).cloned());
    Ok(order)
}

/// With a `peer`, only GIDs that can reach it count, and those in its subnet come first.
fn best_of_each(
    ports: &[Port],
    wanted: &[NicSpec],
    peer: Option<&Rail>,
) -> Result<Vec<Rail>, String> {
    if ports.is_empty() {
        return Err("this host has no RDMA device".into());
    }
    if let Some(unknown) = wanted.iter().find(|one| !ports.iter().any(|port| one.names(port))) {
        let known: Vec<_> = ports.iter().map(|p| format!("{}:{}", p.device, p.number)).collect();
        return Err(format!(
            "there is no RDMA port {unknown}; set nic to one of {}",
            known.join(", ")
        ));
    }
    let mut rails = Vec::new();
    let mut problems = Vec::new();
    for port in ports {
        let named = wanted.iter().filter(|one| one.names(port));
        let named = named.min_by_key(|one| one.gid_index.is_none());
        if named.is_none() && !wanted.is_empty() {
            continue;
        }
        let index = named.and_then(|one| one.gid_index);
        let gids = port.gids.iter().filter(|gid| index.is_none_or(|index| index == gid.index));
        let best = gids.map(|gid| Rail::new(port, gid));
        let best = best.filter(|rail| peer.is_none_or(|peer| rail.speaks_like(peer)));
        let routed = |rail: &Rail| peer.is_some_and(|peer| !rail.shares_subnet(peer));
        let name = format!("{} port {}", port.device, port.number);
        match (best.min_by_key(|rail| (rail.reach(), !rail.is_ipv4(), routed(rail))), index) {
            _ if port.foreign => {
                problems.push(format!("{name} speaks neither InfiniBand nor RoCE; use tcp"))
            }
            _ if !port.is_active() => {
                problems.push(format!("{name} is {}; {}", port.state, remedy(port)))
            }
            (Some(rail), _) => rails.push(rail),
            (None, Some(index)) => {
                problems.push(format!("{name} has no GID {index}; leave the index out of nic"))
            }
            (None, None) => {
                problems.push(format!("{name} has no GID; give its interface an IP address"))
            }
        }
    }
    if rails.is_empty() { Err(problems.join(", and ")) } else { Ok(rails) }
}

fn remedy(port: &Port) -> &'static str {
    match &*port.state {
        "INIT" | "ARMED" => "start a subnet manager, such as opensm",
        _ => "check its cable, and that its interface is up",
    }
}

impl Rail {
    fn new(port: &Port, gid: &Gid) -> Rail {
        Rail {
            device: port.device.clone(),
            port: port.number,
            gid_index: gid.index,
            gid: gid.value,
            prefix: gid.prefix,
            lid: port.lid,
            protocol: gid.protocol,
        }
    }

    fn is_ipv4(&self) -> bool {
        self.gid.to_ipv4_mapped().is_some()
    }

    fn is_link_local(&self) -> bool {
        self.gid.to_ipv4_mapped().map_or(self.gid.is_unicast_link_local(), |ip| ip.is_link_local())
    }

    /// How well it can be expected to reach other hosts; the least is best.
    fn reach(&self) -> u8 {
        match (self.protocol, self.is_link_local()) {
            (Protocol::InfiniBand, _) => 0,
            (Protocol::RoceV2, false) => 1,
            (Protocol::RoceV2, true) => 2,
            (Protocol::RoceV1, _) => 3,
        }
    }

    fn speaks_like(&self, peer: &Rail) -> bool {
        (self.protocol, self.is_ipv4(), self.reach())
            == (peer.protocol, peer.is_ipv4(), peer.reach())
    }

    pub(super) fn shares_subnet(&self, peer: &Rail) -> bool {
        (self.gid.to_bits() ^ peer.gid.to_bits()).leading_zeros() >= self.prefix.into()
    }
}

impl fmt::Display for Rail {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Rail { device, port, gid_index, gid, lid, protocol, .. } = self;
        match protocol {
            Protocol::InfiniBand => write!(f, "{device} port {port} ({protocol}, LID {lid})"),
            _ => write!(
                f,
                "{device} port {port} ({protocol}, GID {gid_index}, {})",
                gid.to_canonical()
            ),
        }
    }
}

impl NicSpec {
    fn names(&self, port: &Port) -> bool {
        self.device == port.device && self.port.is_none_or(|number| number == port.number)
    }
}

impl FromStr for NicSpec {
    type Err = String;

    fn from_str(text: &str) -> Result<NicSpec, String> {
        let bad =
            || format!("{text:?} is not a NIC; write mlx5_0, mlx5_0:PORT or mlx5_0:PORT:GID_INDEX");
        let mut parts = text.split(':').map(str::trim);
        let device = parts.next().filter(|device| !device.is_empty()).ok_or_else(bad)?.to_owned();
        let mut number = || parts.next().map(str::parse).transpose().map_err(|_| bad());
        let wanted = NicSpec { device, port: number()?, gid_index: number()? };
        if parts.next().is_some() { Err(bad()) } else { Ok(wanted) }
    }
}

impl fmt::Display for NicSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.device)?;
        self.port.into_iter().chain(self.gid_index).try_for_each(|number| write!(f, ":{number}"))
    }
}
