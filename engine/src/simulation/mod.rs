//! A whole cluster in one thread, from one seed: random programs over tiny rings with random
//! delays, checked against a plain model.
//!
//! The schedulers, lanes and coordinator are the real ones. They run only when a real thread
//! would be awake, so a lost wake-up shows as a deadlock. `ROWIRE_SEEDS=a..b` picks the seeds.

mod cluster;
mod link;
mod model;
mod program;

use fastrand::Rng;

#[test]
fn a_simulated_cluster_agrees_with_the_model() {
    let seeds = std::env::var("ROWIRE_SEEDS").unwrap_or_else(|_| "0..600".to_owned());
    let (first, end) = seeds.split_once("..").expect("ROWIRE_SEEDS is a range, such as 5..6");
    for seed in first.parse().unwrap()..end.parse().unwrap() {
        let simulate = || {
            let mut random = Rng::with_seed(seed);
            let job = program::Job::random(&mut random);
            let pulled = cluster::run(&job, &mut random);
            model::check(&job, &pulled);
        };
        assert!(std::panic::catch_unwind(simulate).is_ok(), "seed {seed} failed");
    }
}
