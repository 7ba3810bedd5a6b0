//! Times `save` beside a plain synced write of as many bytes, and measures its extra memory.
//!
//! Usage: `checkpoint FOLDER [MEBIBYTES]`. The job is one worker with its server in this process,
//! and its table is under Adam. Settings such as `ROWIRE_THREADS` come from the environment.

use std::error::Error;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::time::Instant;

use rowire::{Adam, Config, DType, Fill, Init, Kind, Partition};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const MIB: usize = 1 << 20;
const WIDTH: usize = 128;
const RUNS: usize = 5;

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().collect();
    let (parent, mebibytes) = match args.as_slice() {
        [_, folder] => (folder, 3072),
        [_, folder, size] => (folder, size.parse()?),
        _ => return Err("usage: checkpoint FOLDER [MEBIBYTES]".into()),
    };
    let folder = Path::new(parent).join(format!("rowire-bench-{}", std::process::id()));
    fs::create_dir(&folder)?;
    let measured = [("range", Partition::Range), ("hash", Partition::Hash)]
        .into_iter()
        .try_for_each(|(name, partition)| measure(&folder, mebibytes, name, partition));
    fs::remove_dir_all(&folder)?;
    measured
}

fn measure(folder: &Path, mebibytes: usize, name: &str, partition: Partition<'_>) -> Result<()> {
    let store = rowire::create(Kind::DistSync, &Config::from_env()?)?;
    let rows = mebibytes * MIB / (3 * WIDTH * size_of::<f32>());
    let fill = Fill::Uniform { low: -1.0, high: 1.0, seed: 1 };
    let init = Init::zeros(&[rows, WIDTH], DType::F32).fill(fill).update(Adam::new(0.01));
    let table = store.init("table", init.partition(partition))?;
    // A step leaves no zeros in the state, which some disks would skip.
    let mut values = vec![0.0f32; rows * WIDTH];
    table.pull(&mut values)?;
    table.push(&values)?;
    store.barrier()?;

    let (saved, mut times, mut extra) = (folder.join("saved"), [const { Vec::new() }; 3], [0; 2]);
    let mut bytes = 0;
    for _ in 0..RUNS {
        times[0].push(time(&mut extra[0], || Ok(store.save(&saved)?))?);
        times[1].push(time(&mut extra[1], || Ok(store.load(&saved)?))?);
        let sizes = fs::read_dir(&saved)?.map(|file| Ok(file?.metadata()?.len() as usize));
        bytes = sizes.sum::<Result<usize>>()?;
        fs::remove_dir_all(&saved)?;
        File::open(folder)?.sync_all()?;

        let plain = folder.join("plain");
        times[2].push(time(&mut 0, || write_plain(&plain, bytemuck::cast_slice(&values), bytes))?);
        fs::remove_file(&plain)?;
        File::open(folder)?.sync_all()?;
    }
    let [save, load, plain] = times.map(|mut times| {
        times.sort_by(f64::total_cmp);
        (bytes / MIB) as f64 / times[RUNS / 2]
    });
    println!("{name}: {} MiB, median of {RUNS}", bytes / MIB);
    println!("  plain write  {plain:6.0} MiB/s");
    let (share, [saving, loading]) = (100.0 * save / plain, extra.map(|kib| kib as f64 / 1024.0));
    println!(
        "  save         {save:6.0} MiB/s, {share:.0}% of that; peak extra memory {saving:.1} MiB"
    );
    println!(
        "  load         {load:6.0} MiB/s, from the page cache; peak extra memory {loading:.1} MiB"
    );
    Ok(store.close()?)
}

/// Writes `len` bytes, going round and round `source`, and syncs them.
fn write_plain(path: &Path, source: &[u8], mut len: usize) -> Result<()> {
    let (mut file, mut chunks) = (File::create_new(path)?, source.chunks(MIB).cycle());
    while let Some(chunk) = chunks.next().filter(|_| len > 0) {
        let chunk = &chunk[..chunk.len().min(len)];
        file.write_all(chunk)?;
        len -= chunk.len();
    }
    Ok(file.sync_all()?)
}

/// Returns the seconds that `work` takes, and raises `extra` to the KiB by which the process grew.
fn time(extra: &mut u64, work: impl FnOnce() -> Result<()>) -> Result<f64> {
    // This resets the peak.
    fs::write("/proc/self/clear_refs", "5")?;
    let (before, began) = (peak_memory()?, Instant::now());
    work()?;
    let seconds = began.elapsed().as_secs_f64();
    *extra = (*extra).max(peak_memory()?.saturating_sub(before));
    Ok(seconds)
}

fn peak_memory() -> Result<u64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).ok_or("no VmHWM")?;
    Ok(peak.trim().trim_end_matches(" kB").parse()?)
}
