//! Placement by topology, on a synthetic host with two sockets, four GPUs and four NICs.

use rowire_transport::topology::Topology;

const GPUS: [&str; 4] = ["0000:01:00.0", "0000:02:00.0", "0000:81:00.0", "0000:82:00.0"];
const NICS: [&str; 4] = ["mlx5_0", "mlx5_1", "mlx5_2", "mlx5_3"];

#[test]
fn this_host_loads_and_knows_its_nodes_only_with_hwloc() {
    let host = Topology::load();
    assert_eq!(host.nodes() > 0, Topology::AVAILABLE);
    assert_eq!(host.affinity("absent"), None);
    assert!(host.nearest_nics(GPUS[0], &["absent"]).is_empty());
}

#[test]
fn an_empty_topology_has_no_opinion() {
    assert!(Topology::default().nearest_nics(GPUS[0], &NICS).is_empty());
    assert_eq!(Topology::default().affinity(NICS[0]), None);
}

#[cfg(feature = "hwloc")]
mod synthetic {
    use std::{fs, thread};

    use rowire_transport::topology::Distance;
    use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu};

    use super::*;

    const XML: &str = include_str!("data/topology-4gpu-4nic.xml");

    fn host() -> Topology {
        Topology::from_xml(XML).unwrap()
    }

    /// One socket, whose only CPU is `cpu`, and a NIC on it. With `second`, another socket too.
    fn small_host(cpu: usize, second: bool) -> Topology {
        let sets = |cpus: &[usize], nodes: u32| {
            let word = |word| {
                cpus.iter().filter(|&cpu| cpu / 32 == word).map(|cpu| 1 << (cpu % 32)).sum::<u32>()
            };
            let words: Vec<_> =
                (0..=(cpu + 1) / 32).rev().map(|i| format!("{:#010x}", word(i))).collect();
            let cpus = words.join(",");
            format!(
                r#"cpuset="{cpus}" complete_cpuset="{cpus}" nodeset="{nodes:#x}" complete_nodeset="{nodes:#x}""#
            )
        };
        let socket = |node: usize, devices: &str| {
            let (cpu, sets) = (cpu + node, sets(&[cpu + node], 1 << node));
            format!(
                r#"<object type="Package" os_index="{node}" {sets}>
                <object type="NUMANode" os_index="{node}" {sets}/>
                <object type="PU" os_index="{cpu}" {sets}/>{devices}</object>"#
            )
        };
        let nic = r#"<object type="PCIDev" pci_busid="0000:01:01.0" pci_type="0207 [15b3:0001] [0000:0000] 00">
            <object type="OSDev" name="mlx5_0" osdev_type="3"/></object>"#;
        let (all, other) = match second {
            true => (sets(&[cpu, cpu + 1], 3), socket(1, "")),
            false => (sets(&[cpu], 1), String::new()),
        };
        let machine = format!(r#"<object type="Machine" {all}>{}{other}</object>"#, socket(0, nic));
        Topology::from_xml(&format!(r#"<topology version="2.0">{machine}</topology>"#)).unwrap()
    }

    #[test]
    fn each_gpu_is_paired_with_the_nic_on_its_switch() {
        for (gpu, nic) in GPUS.into_iter().zip(NICS) {
            assert_eq!(host().nearest_nics(gpu, &NICS), [nic]);
        }
    }

    #[test]
    fn without_its_own_nic_a_gpu_stays_on_its_socket() {
        assert_eq!(host().nearest_nics(GPUS[3], &NICS[..3]), ["mlx5_2"]);
    }

    #[test]
    fn nics_that_are_equally_far_are_all_returned_once() {
        let nics = ["mlx5_3", "mlx5_2", "mlx5_3"];
        assert_eq!(host().nearest_nics(GPUS[0], &nics), ["mlx5_3", "mlx5_2"]);
    }

    #[test]
    fn distance_names_where_two_paths_meet() {
        let distances = NICS.map(|nic| host().distance(GPUS[0], nic).unwrap());
        use Distance::{HostBridge, Switch, System};
        assert_eq!(distances, [Switch, HostBridge, System, System]);
    }

    #[test]
    fn a_bus_id_may_be_spelt_in_any_tool_s_way() {
        let host = Topology::from_xml(&XML.replace("0000:82:00.0", "0000:82:0a.0")).unwrap();
        for id in ["0000:82:0a.0", "0000:82:0A.0", "00000000:82:0A.0", "82:0a.0"] {
            assert_eq!(host.nearest_nics(id, &NICS), ["mlx5_3"], "{id}");
        }
    }

    #[test]
    fn what_is_not_on_the_bus_is_near_nothing() {
        for id in ["0001:01:00.0", "0000:7f:00.0", "", "cuda0", "1:2:3:4:5"] {
            assert!(host().nearest_nics(id, &NICS).is_empty(), "{id}");
        }
        assert_eq!(host().nearest_nics(GPUS[0], &["rxe0", "cuda0", "mlx5_3"]), ["mlx5_3"]);
        assert_eq!(host().affinity("rxe0"), None);
    }

    #[test]
    fn a_nic_s_seat_is_its_numa_node() {
        let seats = NICS.map(|nic| host().affinity(nic).unwrap().to_string());
        let (first, second) = ("NUMA node 0, CPUs 0-1", "NUMA node 1, CPUs 2-3");
        assert_eq!(seats, [first, first, second, second]);
        assert_eq!(GPUS.map(|gpu| host().node(gpu).unwrap()), [0, 0, 1, 1]);
    }

    #[test]
    fn a_seat_holds_only_allowed_cpus() {
        let host = host().within(|cpu| cpu == 3);
        assert_eq!(host.affinity("mlx5_2").unwrap().cpus(), [3]);
        assert_eq!(host.affinity("mlx5_0"), None);
        assert_eq!(host.nearest_nics(GPUS[0], &NICS), ["mlx5_0"]);
    }

    #[test]
    fn a_host_with_one_node_binds_nothing() {
        let host = small_host(0, false);
        assert_eq!((host.node("0000:01:01.0"), host.affinity("mlx5_0")), (Some(0), None));
    }

    #[test]
    fn binding_moves_the_calling_thread_and_no_other() {
        let before = sched_getaffinity(None).unwrap();
        let cpu = (0..CpuSet::MAX_CPU).rfind(|&cpu| before.is_set(cpu)).unwrap();
        let seat = small_host(cpu, true).affinity("mlx5_0").unwrap();
        let bound = thread::spawn(move || {
            seat.bind_thread();
            (sched_getaffinity(None).unwrap().count(), sched_getcpu())
        });
        assert_eq!(bound.join().unwrap(), (1, cpu));
        assert_eq!(sched_getaffinity(None).unwrap(), before);
    }

    #[test]
    #[ignore = "needs a kernel with NUMA, and leave to call set_mempolicy"]
    fn binding_prefers_the_node_s_memory() {
        let maps = || fs::read_to_string("/proc/thread-self/numa_maps").unwrap();
        let seat = host().affinity("mlx5_0").unwrap();
        let bound = thread::spawn(move || {
            seat.bind_thread();
            maps()
        });
        assert!(bound.join().unwrap().contains(" prefer:0"));
        assert!(!maps().contains(" prefer:0"));
    }

    #[test]
    fn a_seat_that_this_host_lacks_changes_nothing() {
        let before = sched_getaffinity(None).unwrap();
        let seat = small_host(4000, true).affinity("mlx5_0").unwrap();
        let bound = thread::spawn(move || {
            seat.bind_thread();
            sched_getaffinity(None).unwrap()
        });
        assert_eq!(bound.join().unwrap(), before);
    }

    #[test]
    fn bad_xml_is_an_error() {
        assert!(Topology::from_xml("<topology").is_err());
    }
}
