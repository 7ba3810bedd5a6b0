//! Times one-key calls on a local store: the Rust side of `bench/python_overhead.py`.
//!
//! Usage: `one_key CALL COUNT`. It prints the mean time of a call, in seconds.

use std::error::Error;
use std::time::Instant;

use rowire::{Config, DType, Init, Kind};

fn main() -> Result<(), Box<dyn Error>> {
    let args: Vec<String> = std::env::args().collect();
    let [_, call, count] = args.as_slice() else { return Err("usage: one_key CALL COUNT".into()) };
    let count: u32 = count.parse()?;

    let store = rowire::create(Kind::Local, &Config::default())?;
    let table = store.init("x", Init::zeros(&[8, 8], DType::F32))?;
    let (value, mut out, ids) = ([1.0f32; 64], [0.0f32; 64], [7i64, 6, 5, 4, 3, 2, 1, 0]);
    let mut call: Box<dyn FnMut() -> rowire::Result<()>> = match call.as_str() {
        "push" => Box::new(|| table.push(&value)),
        "pull" => Box::new(|| table.pull(&mut out)),
        "pushpull" => Box::new(|| table.pushpull(&value, &mut out)),
        "push_rows" => Box::new(|| table.push_rows(&ids, &value)),
        "pull_rows" => Box::new(|| table.pull_rows(&ids, &mut out)),
        "write_rows" => Box::new(|| table.write_rows(&ids, &value)),
        other => return Err(format!("unknown call {other:?}").into()),
    };

    (0..count).try_for_each(|_| call())?; // to warm up
    let began = Instant::now();
    (0..count).try_for_each(|_| call())?;
    println!("{:e}", began.elapsed().as_secs_f64() / f64::from(count));
    Ok(())
}
