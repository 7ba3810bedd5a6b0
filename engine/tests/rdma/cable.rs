//! The two Soft-RoCE devices, and the cable between them.

use std::process::Command;

/// A device's count of packets or errors.
pub fn counter(device: &str, name: &str) -> u64 {
    // The kernel serves counts that are up to 10 ms old.
    std::thread::sleep(std::time::Duration::from_millis(30));
    let file = format!("/sys/class/infiniband/{device}/ports/1/hw_counters/{name}");
    std::fs::read_to_string(file).unwrap().trim().parse().unwrap()
}

/// A fault, which is mended on drop.
pub struct Fault(&'static str);

impl Fault {
    pub fn loss(percent: u32) -> Fault {
        run(&format!(
            "for r in rail0 rail1; do tc qdisc add dev $r root netem loss {percent}%; done"
        ));
        Fault("for r in rail0 rail1; do tc qdisc del dev $r root; done")
    }

    /// A third device, `rxe2`, whose port is down.
    pub fn dead_port() -> Fault {
        run("ip link add rail2 type dummy; rdma link add rxe2 type rxe netdev rail2");
        Fault("rdma link delete rxe2; ip link delete rail2")
    }
}

impl Drop for Fault {
    fn drop(&mut self) {
        run(self.0);
    }
}

fn run(script: &str) {
    let interface = std::fs::read_to_string("/sys/class/infiniband/rxe0/parent");
    assert_eq!(interface.unwrap_or_default().trim(), "rail0", "run this under ci/softroce");
    assert!(Command::new("sh").args(["-ec", script]).status().unwrap().success(), "{script}");
}
