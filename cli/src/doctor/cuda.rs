//! The NVIDIA driver, its GPUs, and NCCL.

use std::fs;
use std::path::Path;

use rowire_bench::gpu_check;
use rowire_kernels::cuda;
use rowire_transport::topology::{Distance, Topology};
use serde::{Deserialize, Serialize};

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Cuda {
    /// The file that was loaded.
    pub library: Option<String>,
    /// The version of the kernel's module.
    pub driver: Option<String>,
    /// Whether the driver is the stand-in of the tests.
    pub emulated: bool,
    /// Whether the `nvidia-peermem` module is loaded.
    pub peermem: bool,
    pub gpus: Vec<Gpu>,
    /// Why there is none.
    pub problem: Option<String>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Gpu {
    pub ordinal: u32,
    pub name: String,
    pub pci: String,
    pub numa_node: Option<usize>,
    /// Among the NICs that a job would use.
    pub nearest_nics: Vec<String>,
    pub distance: Option<String>,
    /// Whether they are on another NUMA node.
    pub far: bool,
}

impl Cuda {
    /// What can be said without asking the driver.
    pub fn without_gpus(problem: Option<String>) -> Cuda {
        let version = fs::read_to_string("/sys/module/nvidia/version").ok();
        Cuda {
            driver: version.map(|version| version.trim().to_owned()),
            peermem: Path::new("/sys/module/nvidia_peermem").exists(),
            problem,
            ..Cuda::default()
        }
    }
}

pub(super) fn survey(nics: &[String]) -> Result<Cuda, String> {
    let nics: Vec<&str> = nics.iter().map(String::as_str).collect();
    let count = cuda::device_count().map_err(|error| error.to_string())?;
    if count == 0 {
        return Err(
            "the NVIDIA driver shows this process no GPU; check CUDA_VISIBLE_DEVICES".into()
        );
    }
    let topology = Topology::load();
    let describe = |ordinal| -> cuda::Result<Gpu> {
        let pci = cuda::pci_id(ordinal)?;
        let nearest_nics = topology.nearest_nics(&pci, &nics);
        let distance = nearest_nics.first().and_then(|nic| topology.distance(&pci, nic));
        Ok(Gpu {
            ordinal,
            name: cuda::name(ordinal)?,
            numa_node: topology.node(&pci),
            pci,
            nearest_nics,
            distance: distance.map(|distance| distance.to_string()),
            far: distance == Some(Distance::System),
        })
    };
    let gpus = (0..count).map(describe).collect::<Result<_, _>>();
    Ok(Cuda {
        library: loaded("libcuda.so"),
        emulated: gpu_check::is_emulated(),
        gpus: gpus.map_err(|error| error.to_string())?,
        ..Cuda::without_gpus(None)
    })
}

/// Says what NCCL did.
pub(super) fn try_nccl() -> Result<String, String> {
    gpu_check::nccl_sum().map_err(|error| error.to_string())?;
    Ok(format!("summed across all GPUs by {}", loaded("libnccl.so").as_deref().unwrap_or("NCCL")))
}

/// The path of a library that this process has loaded. It often ends in the version.
fn loaded(name: &str) -> Option<String> {
    let maps = fs::read_to_string("/proc/self/maps").ok()?;
    let mut paths = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
    paths.find(|path| path.contains(name)).map(str::to_owned)
}
