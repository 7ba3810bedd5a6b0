//! Promises 5 and 12: any mix of contexts gives what the host alone gives.

use crate::harness::*;
use crate::rig::*;
use crate::script::Script;

/// One to four inputs and outputs: alone, all on one GPU, spread out, and with the host among them.
const MIXES: &[(&str, &str)] = &[
    ("h", "0"),
    ("0", "h"),
    ("3", "3"),
    ("1", "20"),
    ("33", "h3"),
    ("h2", "11"),
    ("10", "hh"),
    ("210", "0123"),
    ("1h1", "2h0"),
    ("0123", "1"),
    ("3h03", "3303"),
];

fn rules() -> [Option<Update>; 9] {
    [
        Some(Update::ASSIGN),
        Some(Update::ADD),
        Some(Sgd::new(0.1).clip(50.0).into()),
        Some(Sgd::new(0.1).momentum(0.9).weight_decay(0.01).into()),
        Some(Adagrad::new(0.1).grad_scale(0.3).into()),
        Some(Adagrad::new(0.1).rowwise(true).into()),
        Some(Adam::new(0.1).into()),
        Some(Adam::new(0.1).weight_decay(0.1).decoupled(true).into()),
        None,
    ]
}

/// Checks each script all ways, with so many `ids`, in each of [`Rig::jobs`].
fn check<'a>(ids: usize, scripts: impl IntoIterator<Item = Script<'a>>) {
    let (rig, scripts) = (Rig::take(), Vec::from_iter(scripts));
    for job in rig.jobs() {
        job.run(|store, _| {
            scripts.iter().try_for_each(|script| script.check_all_ways(&rig, store, ids))
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn every_rule_takes_every_mix_of_contexts() {
    check(7, rules().map(|update| Script { update, calls: MIXES, ..Script::default() }));
}

#[test]
#[ignore = "needs a GPU"]
fn every_list_of_up_to_four_contexts_is_pushed_and_pulled() {
    let (rig, mut lists) = (Rig::take(), vec![String::new()]);
    for index in 0..1 + 5 + 25 + 125 {
        let longer = ['h', '0', '1', '2', '3'].map(|name| format!("{}{name}", lists[index]));
        lists.extend(longer);
    }
    let names = lists[1..].iter().map(String::as_str);
    let calls: Vec<_> = names.clone().zip(names.rev()).collect();
    let script = Script { calls: &calls, shape: [3, 2], ..Script::default() };
    rig.job(Net::Local).run(|store, _| script.check_all_ways(&rig, store, 2));
}

#[test]
#[ignore = "needs a GPU"]
fn async_jobs_and_servers_of_several_lanes_take_every_mix() {
    let rig = Rig::take();
    let script = Script { calls: MIXES, update: Some(Adam::new(0.1).into()), ..Script::default() };
    let job = rig.job(Net::Tcp).asynchronous(1).lanes(2);
    job.run(|store, _| script.check_all_ways(&rig, store, 7));
}

#[test]
#[ignore = "needs a GPU"]
fn a_device_store_updates_a_table_where_its_value_was_even_for_a_list_of_one() -> Result<()> {
    let rig = Rig::take();
    let store = create(Kind::Device, rig.job(Net::Local).settings())?;
    for home in rig.contexts("h03") {
        let value = rig.floats(home, &[1.0; 6]);
        let table = store.init(home.to_string(), Init::value(&value).update(updater_on(home)))?;
        for (input, expected) in rig.filled("h012", 2.0, 6).iter().zip([3.0, 5.0, 7.0, 9.0]) {
            let mut out = rig.floats(rig.context("1"), &[0.0; 6]);
            table.pushpull(input, &mut out)?;
            out.assert_all(expected);
        }
        store.delete(home.to_string())?;
    }
    Script { calls: MIXES, ..Script::default() }.check_all_ways(&rig, &store, 7)
}

#[test]
#[ignore = "needs a GPU"]
fn every_dtype_is_summed_and_written() {
    let script = |&dtype| Script { dtype, writes: true, ..Script::default() };
    let stored = |dtype: &&DType| ![DType::U16, DType::U32, DType::U64].contains(dtype);
    check(7, DType::ALL.iter().filter(stored).map(script));
}

#[test]
#[ignore = "needs a GPU"]
fn halves_are_summed_in_float32_and_keep_master_weights() {
    let scripts = [DType::F16, DType::BF16, DType::F64].into_iter().flat_map(|dtype| {
        let updates = [Update::ASSIGN, Sgd::new(1e-4).into(), Adam::new(0.01).into()];
        updates.into_iter().flat_map(move |update| {
            let script = Script { dtype, update: Some(update), ..Script::default() };
            [Script { calls: &MIXES[7..], ..script.clone() }, Script { writes: true, ..script }]
        })
    });
    check(7, scripts);
}

#[test]
#[ignore = "needs a GPU"]
fn tensors_ids_and_books_may_be_strided_or_unaligned() {
    let layouts = [Layout::Strided, Layout::Offset(8), Layout::Offset(1)];
    let script = Script { partition: None, writes: true, ..Script::default() };
    check(7, layouts.map(|layout| Script { layout, ..script.clone() }));
}

#[test]
#[ignore = "needs a GPU"]
fn rows_find_their_homes_under_every_placement() {
    let partitions = [Some(Partition::Auto), Some(Partition::Hash), None];
    let script = Script { shape: [1201, 64], writes: true, ..Script::default() };
    check(1500, partitions.map(|partition| Script { partition, ..script.clone() }));
}

#[test]
#[ignore = "needs a GPU"]
fn a_mean_divides_by_the_workers() {
    let script = Script { reduce: Reduce::Mean, ..Script::default() };
    check(7, rules().map(|update| Script { update, ..script.clone() }));
}

#[test]
#[ignore = "needs a GPU"]
fn empty_tensors_are_rounds_too() {
    let adam = Script { update: Some(Adam::new(0.1).into()), ..Script::default() };
    let shapes = [[0, 4], [4, 0], [4, 4]];
    check(0, shapes.map(|shape| Script { shape, writes: true, ..adam.clone() }));
    check(0, [Script { update: None, ..Script::default() }]);
}

#[test]
#[ignore = "needs a GPU"]
fn a_list_may_hold_empty_tensors() {
    let rig = Rig::take();
    for job in rig.jobs() {
        job.run(|store, _| {
            for home in rig.contexts("h3") {
                let table = store.init(home.to_string(), sums(&[2]).device(home))?;
                let (none, some) = (rig.filled("0h", 0.0, 0), rig.filled("1", 2.0, 2));
                let call = none.iter().fold(table.call(), |call, no| call.push_rows(&[0; 0], no));
                call.push_rows(&[1, 1], &some[0]).run()?;
                assert_eq!(table.values()?, [0.0, 4.0 * store.num_workers() as f32]);
            }
            Ok(())
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn rows_may_be_wider_than_a_chunk() {
    let wide = Script { shape: [3, 70_001], calls: &[("01", "2h")], ..Script::default() };
    let rowwise = Some(Adagrad::new(0.1).rowwise(true).into());
    let hashed = Script { partition: Some(Partition::Hash), update: rowwise, ..wide.clone() };
    // The widest row that travels whole, and twice as large once summed.
    let halves = Script { dtype: DType::F16, shape: [2, 128 << 10], ..wide.clone() };
    check(2, [wide, hashed, halves]);
}

#[test]
#[ignore = "needs a GPU"]
fn tensors_may_be_larger_than_the_pinned_ring() {
    let rig = Rig::take();
    let calls = &[("1", "0"), ("23", "01")];
    let script = Script { shape: [4301, 1024], calls, ..Script::default() };
    for job in [rig.job(Net::Local), rig.job(Net::Mixed).servers(3).lanes(3)] {
        job.run(|store, _| script.check(&rig, store));
    }
}

#[test]
#[ignore = "needs a GPU"]
fn deterministic_sums_round_as_the_hosts_do() {
    let rig = Rig::take();
    for job in rig.jobs() {
        job.with(|config| config.deterministic(true)).run(|store, _| {
            [DType::F32, DType::BF16].into_iter().try_for_each(|dtype| {
                let script = Script { dtype, calls: MIXES, inexact: true, ..Script::default() };
                script.check_all_ways(&rig, store, 20)
            })
        });
    }
}

#[test]
#[ignore = "needs a GPU"]
fn without_nccl_peer_copies_give_the_same_sums() {
    let Some((rig, stand_in)) = Rig::with_stand_in() else { return };
    stand_in.without_nccl(|| {
        assert!(!rig.machine.has_nccl());
        let small = Script { calls: MIXES, ..Script::default() };
        let large = Script { shape: [1025, 257], calls: &[("0123", "3210")], ..small.clone() };
        for job in rig.jobs() {
            job.run(|store, _| small.check_all_ways(&rig, store, 7).and(large.check(&rig, store)));
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn a_table_on_a_gpu_is_filled_as_one_on_the_host() {
    let (rig, fill) = (Rig::take(), Fill::Uniform { low: -1.0, high: 1.0, seed: 3 });
    for job in rig.jobs() {
        job.run(|store, _| {
            let init = zeros(&[301, 7]).fill(fill).partition(Partition::Hash);
            let expected = store.init("host", init.clone())?.values()?;
            store.init("gpu", init.device(rig.context("2")))?.assert_holds(&expected);
            Ok(())
        });
    }
}
