//! The figures of one trial on GPUs, beside those of its baseline.

use crate::{Medium, Size};

pub(crate) enum Trial {
    Push(Medium),
    Pull(Medium),
    Sum {
        /// Why only the baseline was measured.
        without_nccl: Option<String>,
    },
    Gather,
}

impl Trial {
    pub fn name(&self) -> &'static str {
        match self {
            Trial::Push(_) => "push",
            Trial::Pull(_) => "pull",
            Trial::Sum { .. } => "sum",
            Trial::Gather => "gather",
        }
    }

    pub fn baseline(&self) -> &'static str {
        match self {
            Trial::Push(_) | Trial::Pull(_) => "pinned copy",
            Trial::Sum { .. } => "peer copies",
            Trial::Gather => "device copy",
        }
    }

    pub fn medium(&self) -> Option<Medium> {
        match *self {
            Trial::Push(medium) | Trial::Pull(medium) => Some(medium),
            Trial::Sum { .. } | Trial::Gather => None,
        }
    }

    /// The share of the baseline's rate that large sizes should reach. On TCP, the socket is the
    /// limit and the GPU's link is not.
    pub fn aim(&self) -> Option<f64> {
        match self {
            Trial::Push(Medium::Shm) | Trial::Pull(Medium::Shm) => Some(0.9),
            Trial::Gather => Some(0.7),
            _ => None,
        }
    }

    pub fn without_nccl(&self) -> Option<&str> {
        match self {
            Trial::Sum { without_nccl } => without_nccl.as_deref(),
            _ => None,
        }
    }
}

/// Times are the median seconds of a step.
pub(crate) struct Comparison {
    pub trial: Trial,
    pub gpus: Vec<u32>,
    /// Of one tensor.
    pub size: Size,
    pub steps: usize,
    /// `None` for a sum without NCCL.
    pub median: Option<f64>,
    pub baseline: f64,
    pub wrong: u64,
}

impl Comparison {
    /// The GPUs, as `--device` takes them.
    pub fn device(&self) -> String {
        format!("cuda:{}", self.gpus.iter().map(u32::to_string).collect::<Vec<_>>().join(","))
    }

    pub fn gigabytes_per_second(&self, seconds: f64) -> f64 {
        self.size.0 as f64 / seconds / 1e9
    }

    /// The trial's rate, as a share of the baseline's.
    pub fn share(&self) -> Option<f64> {
        self.median.map(|median| self.baseline / median)
    }
}
