//! Calls that are made twice, on GPUs and on the host alone, and must give the same bytes.

use rowire_kernels::{Buffer, cpu};

use crate::harness::*;
use crate::rig::*;

/// Contexts are named as for [`Rig::contexts`].
#[derive(Clone, Debug)]
pub struct Script<'a> {
    pub table: &'a str,
    /// The inputs and the outputs of each call.
    pub calls: &'a [(&'a str, &'a str)],
    pub shape: [usize; 2],
    pub dtype: DType,
    pub layout: Layout,
    /// `None` is an updater.
    pub update: Option<Update>,
    pub reduce: Reduce,
    /// `None` is a book, on the table's context.
    pub partition: Option<Partition<'static>>,
    /// How many ids each tensor has, unless it is the whole table.
    pub ids: Option<usize>,
    /// Each call is followed by a write of its first input.
    pub writes: bool,
    /// Sums round, so their order shows.
    pub inexact: bool,
}

impl Default for Script<'_> {
    fn default() -> Self {
        Script {
            table: "h",
            calls: &[("1", "2"), ("0h23", "31h1")],
            shape: [11, 5],
            dtype: DType::F32,
            layout: Layout::Packed,
            update: Some(Update::ADD),
            reduce: Reduce::Sum,
            partition: Some(Partition::Range),
            ids: None,
            writes: false,
            inexact: false,
        }
    }
}

/// One worker's turn at a script.
struct Player<'a> {
    script: &'a Script<'a>,
    rig: &'a Rig,
    on_host: bool,
    random: fastrand::Rng,
}

impl Script<'_> {
    /// Checks the script with the table on the host and on a GPU, whole and with so many `ids`.
    pub fn check_all_ways(&self, rig: &Rig, store: &Store, ids: usize) -> Result<()> {
        let ways = [("h", None), ("h", Some(ids)), ("3", None), ("3", Some(ids))];
        ways.into_iter()
            .try_for_each(|(table, ids)| Script { table, ids, ..self.clone() }.check(rig, store))
    }

    pub fn check(&self, rig: &Rig, store: &Store) -> Result<()> {
        let seed = store.rank().unwrap_or(0).into();
        let play = |on_host| {
            Player { script: self, rig, on_host, random: fastrand::Rng::with_seed(seed) }
                .play(store)
        };
        let (expected, found) = (play(true)?, play(false).inspect_err(|_| eprintln!("{self:?}"))?);
        let differs = expected.iter().zip(&found).position(|(expected, found)| expected != found);
        assert_eq!(differs, None, "that result differs in {store:?}: {self:?}");
        Ok(())
    }
}

impl Player<'_> {
    /// Returns every output, and then the table.
    fn play(&mut self, store: &Store) -> Result<Vec<Vec<u8>>> {
        let (table, mut results) = (self.init(store)?, Vec::new());
        for (inputs, outputs) in self.script.calls {
            let (inputs, mut outputs) = (self.arrays(inputs), self.arrays(outputs));
            let call = inputs.iter().fold(table.call(), |call, (ids, input)| match ids {
                Some(ids) => call.push_rows(ids, input),
                None => call.push(input),
            });
            let call = outputs.iter_mut().fold(call, |call, (ids, output)| match ids {
                Some(ids) => call.pull_rows(&*ids, output),
                None => call.pull(output),
            });
            call.run()?;
            if self.script.writes {
                store.barrier()?;
                match &inputs[0] {
                    _ if store.rank() != Some(0) => {}
                    (Some(ids), input) => table.write_rows(ids, input)?,
                    (None, input) => table.write(input)?,
                }
                store.barrier()?;
            }
            results.extend(inputs.iter().chain(&outputs).map(|(_, array)| array.bytes()));
        }
        let mut whole = self.array(HOST, self.script.shape[0]);
        table.pull(&mut whole)?;
        results.push(whole.bytes());
        store.delete(table.key().clone()).map(|()| results)
    }

    fn init(&mut self, store: &Store) -> Result<Table> {
        let (script, context) = (self.script, self.contexts(self.script.table)[0]);
        let servers = i64::from(store.num_servers());
        let book: Vec<_> = (0..script.shape[0] as i64).map(|row| row * row / 3 % servers).collect();
        let book = self.rig.ids(context, script.layout, &book);
        let value = self.array(self.contexts("1")[0], script.shape[0]);
        let init = Init::value(&value)
            .device(context)
            .update(script.update.clone().unwrap_or_else(|| updater_on(context)))
            .reduce(script.reduce)
            .partition(script.partition.clone().unwrap_or(Partition::Book((&book).into())));
        store.init("scripted", init)
    }

    fn contexts(&self, names: &str) -> Vec<Context> {
        if self.on_host { vec![HOST; names.len()] } else { self.rig.contexts(names) }
    }

    /// Random arrays, each with its ids on its own context.
    fn arrays(&mut self, names: &str) -> Vec<(Option<Array>, Array)> {
        let Script { ids, shape: [rows, _], layout, .. } = *self.script;
        let contexts = self.contexts(names);
        let make = |on| {
            let id = |_| self.random.i64(0..rows as i64);
            let list = ids.map(|count| (0..count).map(id).collect::<Vec<_>>());
            (list.map(|list| self.rig.ids(on, layout, &list)), self.array(on, ids.unwrap_or(rows)))
        };
        contexts.into_iter().map(make).collect()
    }

    fn array(&mut self, on: Context, rows: usize) -> Array {
        let Script { dtype, layout, shape: [_, width], inexact, .. } = *self.script;
        // A prime period keeps large arrays cheap, and still shows any misplaced part.
        let (len, mut period) = (rows * width * dtype.size(), Buffer::default());
        if inexact {
            let fill = Fill::Uniform { low: -1.0, high: 1.0, seed: self.random.u64(..) };
            cpu::fill(dtype, period.resize(251 * dtype.size()), 0, &fill);
        } else {
            let most = if dtype == DType::Bool { 1 } else { 100 };
            for element in period.resize(251 * dtype.size()).chunks_mut(dtype.size()) {
                cpu::fill(dtype, element, 0, &Fill::Constant(self.random.u8(..=most).into()));
            }
        }
        let bytes = period.repeat(len.div_ceil(period.len()));
        self.rig.array(on, Form { dtype, layout }, &[rows, width], &bytes[..len])
    }
}
