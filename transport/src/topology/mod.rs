//! Which GPUs, NICs, CPUs and memory are near each other.
//!
//! hwloc is asked once, and what it says is kept as plain data. A build without the `hwloc` feature
//! knows nothing: every answer is empty.

mod affinity;
#[cfg(feature = "hwloc")]
mod hwloc;

use std::fmt;

use rustix::thread::{CpuSet, sched_getaffinity};

pub use affinity::Affinity;

/// The PCI devices of a host, and where they are attached.
#[derive(Clone, Debug, Default)]
pub struct Topology {
    devices: Vec<PciDevice>,
    nodes: usize,
}

#[derive(Clone, Debug)]
struct PciDevice {
    address: PciAddress,
    /// The RDMA devices that it provides.
    nics: Vec<String>,
    /// Its ancestors, from the machine down: the id of each, and the distance between two devices
    /// whose paths meet there.
    ancestors: Vec<(u64, Distance)>,
    /// Its NUMA node, unless it is as near to one as to another.
    node: Option<usize>,
    /// The CPUs beside it that we may use.
    cpus: Vec<usize>,
}

/// The farthest that traffic between two devices has to go. The least is best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Distance {
    /// It stays below the CPU, which is where GPUDirect is fast.
    Switch,
    /// Through one of the CPU's PCIe host bridges.
    HostBridge,
    /// Between two host bridges of one NUMA node.
    Node,
    /// Between NUMA nodes.
    System,
}

impl Topology {
    /// Whether this build can learn anything.
    pub const AVAILABLE: bool = cfg!(feature = "hwloc");

    /// This host's, within the CPUs that the calling thread may use. If hwloc fails, it is empty.
    pub fn load() -> Topology {
        #[cfg(feature = "hwloc")]
        let whole = hwloc::read(None).unwrap_or_else(|error| {
            tracing::warn!("hwloc cannot read this host ({error}); NICs are used in turn");
            Topology::default()
        });
        #[cfg(not(feature = "hwloc"))]
        let whole = Topology::default();
        let allowed = sched_getaffinity(None).unwrap_or_default();
        whole.within(|cpu| cpu < CpuSet::MAX_CPU && allowed.is_set(cpu))
    }

    /// That of another host, as `lstopo --of xml` describes it.
    #[cfg(feature = "hwloc")]
    pub fn from_xml(xml: &str) -> Result<Topology, String> {
        hwloc::read(Some(xml)).map_err(|error| error.to_string())
    }

    /// The same, with only the CPUs that are `allowed`.
    pub fn within(mut self, allowed: impl Fn(usize) -> bool) -> Topology {
        for device in &mut self.devices {
            device.cpus.retain(|&cpu| allowed(cpu));
        }
        self
    }

    /// Those of `nics` that are nearest to the GPU with that PCI bus id, in the order given. A NIC
    /// that is nowhere on the bus is never among them.
    pub fn nearest_nics(&self, gpu_pci: &str, nics: &[&str]) -> Vec<String> {
        let shared = |nic: &str| self.shared_ancestors(gpu_pci, nic).map(<[_]>::len);
        let Some(most) = nics.iter().filter_map(|nic| shared(nic)).max() else { return Vec::new() };
        let mut nearest = Vec::new();
        for &nic in nics {
            if shared(nic) == Some(most) && !nearest.iter().any(|known| known == nic) {
                nearest.push(nic.to_owned());
            }
        }
        nearest
    }

    /// How far `nic` is from the GPU with that PCI bus id.
    pub fn distance(&self, gpu_pci: &str, nic: &str) -> Option<Distance> {
        self.shared_ancestors(gpu_pci, nic)?.last().map(|&(_, distance)| distance)
    }

    /// Where a thread that drives `nic` belongs. `None` if that is unknown, if the host has one NUMA
    /// node, or if we may use no CPU of the NIC's.
    pub fn affinity(&self, nic: &str) -> Option<Affinity> {
        let device = self.nic(nic).filter(|device| self.nodes > 1 && !device.cpus.is_empty())?;
        Some(Affinity::new(device.node?, device.cpus.clone()))
    }

    /// The NUMA node of the device with that PCI bus id.
    pub fn node(&self, pci: &str) -> Option<usize> {
        self.at(pci)?.node
    }

    /// How many NUMA nodes there are; 0 if that is unknown.
    pub fn nodes(&self) -> usize {
        self.nodes
    }

    fn shared_ancestors(&self, pci: &str, nic: &str) -> Option<&[(u64, Distance)]> {
        let (one, other) = (&self.at(pci)?.ancestors, &self.nic(nic)?.ancestors);
        Some(&one[..one.iter().zip(other).take_while(|(a, b)| a == b).count()])
    }

    fn at(&self, pci: &str) -> Option<&PciDevice> {
        let address = PciAddress::parse(pci)?;
        self.devices.iter().find(|device| device.address == address)
    }

    fn nic(&self, name: &str) -> Option<&PciDevice> {
        self.devices.iter().find(|device| device.nics.iter().any(|nic| nic == name))
    }
}

/// A place on the PCI bus: domain, bus, device and function.
#[derive(Clone, Copy, Debug, PartialEq)]
struct PciAddress([u32; 4]);

impl PciAddress {
    /// sysfs writes `0000:3b:00.0`, CUDA `0000:3B:00.0`, NVML `00000000:3B:00.0` and lspci `3b:00.0`.
    fn parse(text: &str) -> Option<PciAddress> {
        let fields = text.trim().split([':', '.']).map(|field| u32::from_str_radix(field, 16).ok());
        match fields.collect::<Option<Vec<_>>>()?[..] {
            [domain, bus, device, function] => Some(PciAddress([domain, bus, device, function])),
            [bus, device, function] => Some(PciAddress([0, bus, device, function])),
            _ => None,
        }
    }
}

impl fmt::Display for Distance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Distance::Switch => "same PCIe switch",
            Distance::HostBridge => "same host bridge",
            Distance::Node => "same NUMA node",
            Distance::System => "across NUMA nodes",
        })
    }
}
