//! Asking hwloc.

use std::error::Error;

use hwlocality::object::TopologyObject;
use hwlocality::object::attributes::{ObjectAttributes, UpstreamAttributes};
use hwlocality::object::types::{OSDeviceType, ObjectType};
use hwlocality::topology::builder::{BuildFlags, TypeFilter};

use super::{Distance, PciAddress, PciDevice, Topology};

/// Parts of hwloc that do more than read sysfs: they start a GPU's runtime, which a later fork does
/// not survive, dial X displays, or move the calling thread over every CPU.
const INTRUSIVE: [&str; 7] = ["cuda", "gl", "levelzero", "nvml", "opencl", "rsmi", "x86"];

/// Reads `xml`, or else this host.
pub(super) fn read(xml: Option<&str>) -> Result<Topology, Box<dyn Error>> {
    // A cgroup must not make a host of two NUMA nodes look like a host of one.
    let mut builder = hwlocality::Topology::builder()
        .with_flags(BuildFlags::INCLUDE_DISALLOWED)?
        .with_io_type_filter(TypeFilter::KeepImportant)?;
    for part in INTRUSIVE {
        // Naming a part that is not installed costs the builder, so a spare one goes first.
        if hwlocality::Topology::builder().without_component(part).is_ok() {
            builder = builder.without_component(part)?;
        }
    }
    if let Some(xml) = xml {
        builder = builder.from_xml(xml)?;
    }
    let host = builder.build()?;
    Ok(Topology {
        devices: host.objects_with_type(ObjectType::PCIDevice).filter_map(device).collect(),
        nodes: host.objects_with_type(ObjectType::NUMANode).count(),
    })
}

fn device(object: &TopologyObject) -> Option<PciDevice> {
    let ObjectAttributes::PCIDevice(pci) = object.attributes()? else { return None };
    let (bus, slot, function) = (pci.bus_id(), pci.bus_device(), pci.function());
    let mut ancestors: Vec<_> = object
        .ancestors()
        .map(|above| (above.global_persistent_index(), distance(above)))
        .collect();
    ancestors.reverse();
    let home = object.first_non_io_ancestor()?;
    Some(PciDevice {
        address: PciAddress([pci.domain().into(), bus.into(), slot.into(), function.into()]),
        nics: object.io_children().filter_map(rdma_name).collect(),
        ancestors,
        node: node(home),
        cpus: home.cpuset()?.iter_set().map(usize::from).collect(),
    })
}

fn rdma_name(object: &TopologyObject) -> Option<String> {
    let ObjectAttributes::OSDevice(device) = object.attributes()? else { return None };
    let name = object.name().filter(|_| device.device_type() == OSDeviceType::OpenFabrics)?;
    Some(name.to_string_lossy().into_owned())
}

/// The NUMA node that all CPUs of `home` share. Where they share several, the first is ordinary
/// memory, and the rest are HBM or CXL.
fn node(home: &TopologyObject) -> Option<usize> {
    let cpus = home.cpuset()?;
    // A machine's one socket has the same CPUs, and holds the memory.
    let mut innermost = home;
    while let Some(child) = innermost.normal_child_covering_cpuset(cpus) {
        innermost = child;
    }
    let mut outwards = std::iter::once(innermost).chain(innermost.ancestors());
    let holder = outwards.find(|object| object.memory_arity() > 0)?;
    holder.memory_children().next()?.os_index()
}

/// How near two devices are whose paths first meet at `object`.
fn distance(object: &TopologyObject) -> Distance {
    match object.attributes() {
        Some(ObjectAttributes::Bridge(bridge)) => match bridge.upstream_attributes() {
            Some(UpstreamAttributes::PCI(_)) => Distance::Switch,
            _ => Distance::HostBridge,
        },
        _ if node(object).is_some() => Distance::Node,
        _ => Distance::System,
    }
}
