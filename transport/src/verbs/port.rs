//! This host's RDMA ports, as sysfs lists them. Reading them needs no library and no permission.

use std::fmt;
use std::fs;
use std::net::{IpAddr, Ipv6Addr};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// One port of an RDMA device.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Port {
    /// The device, such as `mlx5_0`.
    pub device: String,
    /// Its number on the device, from 1.
    pub number: u8,
    /// `ACTIVE`, `DOWN`, `INIT` and so on.
    pub state: String,
    /// Its signalling rate, in the kernel's words.
    pub rate: String,
    /// Its address within an InfiniBand subnet, and 0 on Ethernet.
    pub lid: u16,
    /// The entries of its GID table that are in use.
    pub gids: Vec<Gid>,
    /// Where the device is on the PCI bus, such as `0000:3b:00.0`. An emulated one is nowhere.
    pub pci: Option<String>,
}

/// An entry of a port's table of addresses.
#[derive(Clone, Debug, PartialEq)]
pub struct Gid {
    /// Its place in the table.
    pub index: u8,
    /// An IPv4 address is mapped into it.
    pub value: Ipv6Addr,
    /// What packets from it look like.
    pub protocol: Protocol,
    /// The network interface that it belongs to, on Ethernet.
    pub interface: Option<String>,
    /// How many leading bits of `value` its subnet shares.
    pub prefix: u8,
}

/// What is on the wire. Both ends must agree.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Protocol {
    /// Native InfiniBand.
    InfiniBand,
    /// In Ethernet frames, which no router passes on.
    RoceV1,
    /// In UDP.
    RoceV2,
}

impl Port {
    /// Whether it can carry traffic.
    pub fn is_active(&self) -> bool {
        self.state == "ACTIVE"
    }
}

/// Every port, by device and number.
pub fn ports() -> Vec<Port> {
    let mut ports = Vec::new();
    for (name, device) in entries(Path::new("/sys/class/infiniband")) {
        let numbered = entries(&device.join("ports"))
            .filter_map(|(number, port)| Some((number.parse().ok()?, port)));
        ports.extend(numbered.map(|(number, port)| read_port(&name, &device, number, &port)));
    }
    // By length first, so that mlx5_10 comes after mlx5_2.
    ports.sort_by_key(|port| (port.device.len(), port.device.clone(), port.number));
    ports
}

fn read_port(name: &str, device: &Path, number: u8, port: &Path) -> Port {
    let text = |file: &str| read(&port.join(file)).unwrap_or_default();
    let native = text("link_layer") == "InfiniBand";
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    let gid = |(index, path): (String, PathBuf)| {
        let value: Ipv6Addr = read(&path)?.parse().ok()?;
        // An unused entry is zeros, but may keep the subnet's prefix.
        (value.to_bits() as u64 != 0).then_some(())?;
        let protocol = match &*text(&format!("gid_attrs/types/{index}")) {
            _ if native => Protocol::InfiniBand,
            "RoCE v2" => Protocol::RoceV2,
            _ => Protocol::RoceV1,
        };
        let owner = interfaces.iter().find(|interface| interface.ip() == value.to_canonical());
        let prefix = owner.map_or(64, |owner| match &owner.addr {
            if_addrs::IfAddr::V4(address) => 96 + address.prefixlen,
            if_addrs::IfAddr::V6(address) => address.prefixlen,
        });
        let interface = read(&port.join(format!("gid_attrs/ndevs/{index}")));
        Some(Gid { index: index.parse().ok()?, value, protocol, interface, prefix })
    };
    let mut gids: Vec<Gid> = entries(&port.join("gids")).filter_map(gid).collect();
    gids.sort_by_key(|gid| gid.index);
    let slot = fs::canonicalize(device.join("device")).ok();
    let slot = slot.filter(|slot| slot.join("vendor").exists());
    Port {
        device: name.to_owned(),
        number,
        // As in "4: ACTIVE".
        state: text("state").rsplit(' ').next().unwrap_or_default().to_owned(),
        rate: text("rate"),
        lid: u16::from_str_radix(text("lid").trim_start_matches("0x"), 16).unwrap_or(0),
        gids,
        pci: slot.and_then(|slot| Some(slot.file_name()?.to_str()?.to_owned())),
    }
}

fn entries(folder: &Path) -> impl Iterator<Item = (String, PathBuf)> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| Some((entry.file_name().into_string().ok()?, entry.path())))
}

fn read(file: &Path) -> Option<String> {
    Some(fs::read_to_string(file).ok()?.trim().to_owned())
}

impl Gid {
    /// The address, as IPv4 if it is one.
    pub fn ip(&self) -> IpAddr {
        self.value.to_canonical()
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Protocol::InfiniBand => "InfiniBand",
            Protocol::RoceV1 => "RoCEv1",
            Protocol::RoceV2 => "RoCEv2",
        })
    }
}
