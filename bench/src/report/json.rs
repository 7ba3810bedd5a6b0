//! Results for programs: one object a line.

use serde::Serialize;

use super::Record;
use crate::{Cluster, Medium, Workload};

/// The fields are those of the benchmarks of other stores, so that their lines can be compared.
#[derive(Serialize)]
struct Line {
    peer: &'static str,
    workload: &'static str,
    /// The table's size, in a sweep.
    #[serde(skip_serializing_if = "Option::is_none")]
    bytes: Option<usize>,
    transport: Medium,
    #[serde(flatten)]
    cluster: Cluster,
    steps: usize,
    /// Whether the allocator was tuned for the run. It never is.
    malloc: &'static str,
    median_s: f64,
    p99_s: f64,
    bare_s: Option<f64>,
    payload_gb_s: f64,
    rows_s: Option<u64>,
    server_peak_rss_mib: Option<usize>,
    wrong: u64,
    load_average: Option<f64>,
}

#[derive(Serialize)]
struct IdleLine {
    peer: &'static str,
    workload: &'static str,
    transport: Medium,
    #[serde(flatten)]
    cluster: Cluster,
    cpu_share: f64,
}

pub(super) fn record(record: &Record) -> serde_json::Result<String> {
    serde_json::to_string(&Line {
        peer: "rowire",
        workload: record.workload.name(),
        bytes: matches!(record.workload, Workload::Sweep(_)).then(|| record.workload.table_bytes()),
        transport: record.medium,
        cluster: record.cluster,
        steps: record.steps,
        malloc: "default",
        median_s: round(record.median, 9),
        p99_s: round(record.p99, 9),
        bare_s: record.bare.map(|bare| round(bare, 9)),
        payload_gb_s: round(record.gigabytes_per_second(), 4),
        rows_s: record.rows_per_second().map(|rows| rows.round() as u64),
        server_peak_rss_mib: record.server_peak.map(|bytes| bytes >> 20),
        wrong: record.wrong,
        load_average: load_average(),
    })
}

pub(super) fn idle(transport: Medium, cluster: Cluster, share: f64) -> serde_json::Result<String> {
    let (peer, workload, cpu_share) = ("rowire", "idle", round(share, 6));
    serde_json::to_string(&IdleLine { peer, workload, transport, cluster, cpu_share })
}

fn round(value: f64, decimals: i32) -> f64 {
    (value * 10f64.powi(decimals)).round() / 10f64.powi(decimals)
}

/// Over the last minute. It shows whether a run had the machine to itself.
fn load_average() -> Option<f64> {
    std::fs::read_to_string("/proc/loadavg").ok()?.split(' ').next()?.parse().ok()
}
