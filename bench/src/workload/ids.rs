//! The row ids of the sparse workloads. They depend only on the rank, so that any worker can work
//! out what the others pushed.

use fastrand::Rng;

const ZIPF_EXPONENT: f64 = 1.05;

/// How often each row is asked for.
pub(crate) enum Popularity {
    Uniform {
        rows: u64,
    },
    /// Row `by_fame[k]` has the weight `(k + 1)^-1.05`, and `cumulative` sums the weights.
    Zipf {
        cumulative: Vec<f64>,
        by_fame: Vec<u64>,
    },
}

impl Popularity {
    pub fn uniform(rows: usize) -> Popularity {
        Popularity::Uniform { rows: rows as u64 }
    }

    /// The popular rows are scattered over the table.
    pub fn zipf(rows: usize) -> Popularity {
        let cumulative = (1..=rows).scan(0.0, |sum, fame| {
            *sum += (fame as f64).powf(-ZIPF_EXPONENT);
            Some(*sum)
        });
        let mut by_fame: Vec<u64> = (0..rows as u64).collect();
        Rng::with_seed(0).shuffle(&mut by_fame);
        Popularity::Zipf { cumulative: cumulative.collect(), by_fame }
    }

    /// One worker's ids, a batch of `len` for each step, without end.
    pub fn batches(&self, rank: u32, len: usize) -> impl Iterator<Item = Vec<u64>> {
        let mut rng = Rng::with_seed(1 + u64::from(rank));
        std::iter::repeat_with(move || (0..len).map(|_| self.draw(&mut rng)).collect())
    }

    fn draw(&self, rng: &mut Rng) -> u64 {
        match self {
            Popularity::Uniform { rows } => rng.u64(..*rows),
            Popularity::Zipf { cumulative, by_fame } => {
                let point = rng.f64() * cumulative[cumulative.len() - 1];
                by_fame[cumulative.partition_point(|&sum| sum < point)]
            }
        }
    }
}
