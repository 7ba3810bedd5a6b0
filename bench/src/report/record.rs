//! The figures of one workload on one medium.

use crate::timing::percentile;
use crate::{Cluster, Medium, Outcome, Workload};

/// Times are seconds a step, over the steps of all workers. Rates are for all workers together.
pub(crate) struct Record {
    pub workload: Workload,
    pub medium: Medium,
    pub cluster: Cluster,
    /// The timed steps of each worker.
    pub steps: usize,
    pub median: f64,
    pub p99: f64,
    /// `None` in a launcher's job.
    pub bare: Option<f64>,
    pub wrong: u64,
    /// The sum of the separate servers' peak resident bytes, over their whole job.
    pub server_peak: Option<usize>,
}

impl Record {
    pub fn new(
        workload: Workload,
        medium: Medium,
        cluster: Cluster,
        outcome: Outcome,
        bare: Option<f64>,
        server_peak: Option<usize>,
    ) -> Record {
        let Outcome { mut seconds, wrong } = outcome;
        let steps = seconds.len() / cluster.workers.max(1) as usize;
        let [median, p99] = [50.0, 99.0].map(|percent| percentile(&mut seconds, percent));
        Record { workload, medium, cluster, steps, median, p99, bare, wrong, server_peak }
    }

    pub fn gigabytes_per_second(&self) -> f64 {
        self.per_second(self.workload.payload_bytes()) / 1e9
    }

    pub fn rows_per_second(&self) -> Option<f64> {
        self.workload.rows_per_step().map(|rows| self.per_second(rows))
    }

    /// What `server_peak` should stay within: the tables, 5% more, and 64 MiB for each server.
    pub fn memory_limit(&self) -> usize {
        let tables = self.workload.table_bytes();
        tables + tables / 20 + self.cluster.servers as usize * (64 << 20)
    }

    fn per_second(&self, per_step: usize) -> f64 {
        f64::from(self.cluster.workers) * per_step as f64 / self.median
    }
}
