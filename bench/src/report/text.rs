//! Results for people: tables.

use super::comparison::EMULATED;
use super::{Comparison, Record, Trial};
use crate::{Cluster, Medium, Workload};

pub(super) const ON_THIS_HOST: &str = "on this host.\n\
    \"Bare\" moves one worker's bytes with plain copies or a plain socket, and no protocol.";
pub(super) const LAUNCHED: &str = "in a launcher's job.";
pub(super) const ON_GPUS: &str = "on this host.\n\
    Rates are one tensor's GB/s; a share is the first over the second. Aims are for large sizes.";

/// A line of a table, and the heading that it belongs under.
pub(super) struct Row {
    pub heading: String,
    pub line: String,
}

impl Row {
    /// Each column is a name, a width and a value.
    fn new(title: &str, columns: &[(&str, usize, String)]) -> Row {
        let (mut heading, mut line) = (format!("{title}\n"), String::new());
        for (name, width, value) in columns {
            heading += &format!("  {name:>width$}");
            line += &format!("  {value:>width$}");
        }
        Row { heading, line }
    }
}

pub(super) fn preamble(cluster: Cluster, place: &str) -> String {
    let count = |count, noun| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
    let servers = match cluster.servers {
        0 => "a server in each worker".to_owned(),
        servers => count(servers, "server"),
    };
    format!(
        "Rowire {}: {} and {servers}, {place}",
        env!("CARGO_PKG_VERSION"),
        count(cluster.workers, "worker"),
    )
}

pub(super) fn record(record: &Record) -> Row {
    let rate = ("GB/s", 7, format!("{:.3}", record.gigabytes_per_second()));
    let of_bare = |show: &dyn Fn(f64) -> String| record.bare.map_or("-".to_owned(), show);
    let (bare, wrong) = (("bare", 9, of_bare(&time)), ("wrong", 5, record.wrong.to_string()));
    if let Workload::Sweep(size) = record.workload {
        let share =
            ("of bare", 7, of_bare(&|bare| format!("{:.0}%", 100.0 * bare / record.median)));
        let (size, median) = (("size", 9, size.to_string()), ("time", 9, time(record.median)));
        let title = format!("Push and pull one table, on {}", record.medium);
        return Row::new(&title, &[size, median, rate, bare, share, wrong]);
    }
    let memory = record
        .server_peak
        .map_or("-".to_owned(), |peak| format!("{} / {}", peak >> 20, record.memory_limit() >> 20));
    let columns = [
        ("workload", 12, record.workload.to_string()),
        ("median", 9, time(record.median)),
        ("p99", 9, time(record.p99)),
        rate,
        bare,
        ("x bare", 6, of_bare(&|bare| format!("{:.2}", record.median / bare))),
        wrong,
        ("server MiB / limit", 18, memory),
    ];
    Row::new(&format!("Workloads, on {}", record.medium), &columns)
}

pub(super) fn comparison(comparison: &Comparison, emulated: bool) -> Row {
    let Comparison { trial, size, median, baseline, wrong, .. } = comparison;
    let (title, ours) = match trial {
        Trial::Push(medium) | Trial::Pull(medium) => {
            (format!("Push from and pull to each GPU, on {medium}"), "Rowire")
        }
        Trial::Sum { .. } => ("Sum a list over the GPUs, and pull it back to all".into(), "NCCL"),
        Trial::Gather => ("Gather rows of 512 bytes".into(), "kernel"),
    };
    let title = [
        Some(title),
        trial.without_nccl().map(|why| format!("NCCL is not measured: {why}")),
        emulated.then(|| EMULATED.into()),
    ];
    let or_dash = |value: Option<String>| value.unwrap_or_else(|| "-".into());
    let rate = |seconds| format!("{:.3}", comparison.gigabytes_per_second(seconds));
    let percent = |share: f64| format!("{:.0}%", 100.0 * share);
    let device = comparison.device();
    let columns = [
        ("device", device.len().max(7), device),
        ("trial", 6, trial.name().into()),
        ("size", 9, size.to_string()),
        ("time", 9, or_dash(median.map(time))),
        (ours, 8, or_dash(median.map(rate))),
        (trial.baseline(), 11, rate(*baseline)),
        ("share", 6, or_dash(comparison.share().map(percent))),
        ("aim", 4, or_dash(trial.aim().map(percent))),
        ("wrong", 5, wrong.to_string()),
    ];
    Row::new(&title.into_iter().flatten().collect::<Vec<_>>().join("\n"), &columns)
}

pub(super) fn idle(medium: Medium, share: f64) -> Row {
    let share = ("of one core", 11, format!("{:.3}%", 100.0 * share));
    Row::new("CPU use of an idle job", &[("transport", 12, medium.to_string()), share])
}

fn time(seconds: f64) -> String {
    match seconds {
        ..1e-3 => format!("{:.2} us", seconds * 1e6),
        ..1.0 => format!("{:.2} ms", seconds * 1e3),
        _ => format!("{seconds:.2} s"),
    }
}
