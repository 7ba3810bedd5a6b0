//! The answers that MXNet 1.9.1 gave; see `data/README.md`.

use serde::Deserialize;

use crate::harness::*;

#[derive(Deserialize)]
struct Recording {
    cases: Vec<Case>,
}

#[derive(Deserialize)]
struct Case {
    name: String,
    kind: String,
    workers: u32,
    update: Rule,
    ops: Vec<Op>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Rule {
    rule: String,
    scale: Option<f32>,
    lr: Option<f64>,
    momentum: Option<f64>,
    eps: Option<f64>,
    betas: Option<(f64, f64)>,
    grad_scale: Option<f64>,
    clip: Option<f64>,
    weight_decay: Option<f64>,
}

#[derive(Deserialize)]
#[serde(tag = "op", rename_all = "snake_case")]
enum Op {
    Init {
        key: i64,
        shape: Vec<usize>,
        value: Vec<f32>,
    },
    Push {
        worker: u32,
        key: i64,
        values: Vec<Vec<f32>>,
        ids: Option<Vec<Vec<i64>>>,
    },
    Pull {
        worker: u32,
        key: i64,
        expect: Vec<f32>,
    },
    RowSparsePull {
        worker: u32,
        key: i64,
        ids: Vec<f32>,
        id_dtype: String,
        expect_ids: Vec<f32>,
        expect: Vec<f32>,
    },
}

impl Rule {
    /// The update, and how far an answer under it may be from MXNet's.
    fn update(&self) -> (Update, f32) {
        macro_rules! tuned {
            ($optimizer:expr) => {{
                let optimizer = $optimizer.grad_scale(self.grad_scale.unwrap_or(1.0));
                let optimizer = optimizer.clip(self.clip.unwrap_or(f64::INFINITY));
                (optimizer.weight_decay(self.weight_decay.unwrap_or(0.0)).into(), 2e-5)
            }};
        }
        match (&*self.rule, self.lr, self.eps, self.betas) {
            ("assign", ..) => (Update::ASSIGN, 0.0),
            ("add_scaled", ..) => (Update::named("add_scaled"), 0.0),
            ("SGD", Some(lr), ..) => tuned!(Sgd::new(lr).momentum(self.momentum.unwrap_or(0.0))),
            ("Adagrad", Some(lr), Some(eps), _) => tuned!(Adagrad::new(lr).eps(eps)),
            ("Adam", Some(lr), Some(eps), Some((b1, b2))) => {
                tuned!(Adam::new(lr).eps(eps).betas(b1, b2))
            }
            (other, ..) => panic!("an unknown or incomplete rule, {other}"),
        }
    }
}

impl Case {
    /// Plays one worker's part. A barrier after each op keeps the recorded order.
    fn replay(&self, store: &Store, rank: u32) -> Result<()> {
        let (update, tolerance) = self.update.update();
        let compare = |found: Vec<f32>, expect: &[f32]| {
            let close = found.iter().zip(expect).all(|(a, b)| (a - b).abs() <= tolerance);
            assert!(
                close && found.len() == expect.len(),
                "{}: {found:?}, not {expect:?}",
                self.name
            );
        };
        for op in &self.ops {
            match op {
                Op::Init { key, shape, value } => {
                    let init = Init::value(value).shape(shape).update(update.clone());
                    store.init(*key, init.partition(Partition::Range))?;
                }
                Op::Push { worker, key, values, ids } if *worker == rank => {
                    let mut call = store.table(*key)?.call();
                    for (index, values) in values.iter().enumerate() {
                        call = match ids {
                            Some(ids) => call.push_rows(&ids[index], values),
                            None => call.push(values),
                        };
                    }
                    call.run()?;
                }
                Op::Pull { worker, key, expect } if *worker == rank => {
                    compare(store.table(*key)?.values()?, expect);
                }
                Op::RowSparsePull { worker, key, ids, id_dtype, expect_ids, expect }
                    if *worker == rank =>
                {
                    // MXNet answers with each row once, and Rowire with one for each id.
                    let (table, place) =
                        (store.table(*key)?, |id| expect_ids.iter().position(|other| other == id));
                    let places: Vec<usize> = ids.iter().map(|id| place(id).unwrap()).collect();
                    compare(pull_rows(&table, ids, id_dtype)?, &table.pick(expect, &places));
                }
                _ => {}
            }
            store.barrier()?;
        }
        store.keys()?.iter().try_for_each(|key| store.delete(key))
    }
}

fn pull_rows(table: &Table, ids: &[f32], dtype: &str) -> Result<Vec<f32>> {
    let mut out = vec![f32::NAN; ids.len() * table.width()];
    match dtype {
        "int32" => table.pull_rows(&Vec::from_iter(ids.iter().map(|&id| id as i32)), &mut out),
        "int64" => table.pull_rows(&Vec::from_iter(ids.iter().map(|&id| id as i64)), &mut out),
        _ => table.pull_rows(ids, &mut out),
    }?;
    Ok(out)
}

/// Cases of one kind share a job. Those of a local store also hold for a lone worker.
fn replay_all(job: Job) {
    let Recording { cases } = serde_json::from_str(include_str!("../data/mxnet.json")).unwrap();
    let alike = |a: &Case, b: &Case| (&a.kind, a.workers) == (&b.kind, b.workers);
    for cases in cases.chunk_by(alike) {
        let job = match &*cases[0].kind {
            "local" => job.sync(1),
            _ if job.net == Net::Local => continue,
            "dist_sync" => job.sync(cases[0].workers),
            _ => job.asynchronous(cases[0].workers),
        };
        let scale = cases.iter().find_map(|case| case.update.scale).unwrap_or(f32::NAN);
        job.with(|config| config.updater("add_scaled", move |rows| add_scaled(rows, scale)))
            .run(|store, rank| cases.iter().try_for_each(|case| case.replay(store, rank)));
    }
}

contract!(
    #[also(local)]
    fn one_server_answers_as_mxnet_did(job: Job) {
        replay_all(job.servers(1));
    }

    fn three_servers_answer_as_mxnet_did(job: Job) {
        replay_all(job.servers(3));
    }
);
