//! `rowire export`: one table of a checkpoint, as one plain file.

use std::path::PathBuf;

use rowire::{Checkpoint, Error, ErrorKind, Key, Result};

use crate::{FAILURE, SUCCESS, fail};

/// An error lists so many of the checkpoint's keys.
const KEYS_SHOWN: usize = 20;

/// Write a saved table's values to one .safetensors or .npy file, for serving
#[derive(Debug, clap::Args)]
pub struct Args {
    /// The folder that was given to save
    folder: PathBuf,
    /// The table's key
    #[arg(allow_negative_numbers = true)]
    table: String,
    /// The file to write. Its ending chooses the format; in .npy, bfloat16 becomes float32
    output: PathBuf,
    /// Take TABLE as a string key, even if there is such an integer key
    #[arg(long)]
    name: bool,
}

pub fn run(args: &Args) -> u8 {
    export(args).map_or_else(|error| fail(FAILURE, error), |()| SUCCESS)
}

fn export(args: &Args) -> Result<()> {
    let checkpoint = Checkpoint::open(&args.folder)?;
    let (keys, name) = (checkpoint.keys(), Key::from(args.table.as_str()));
    // "007" and "+7" parse as 7, but are not how that key is spelled.
    let number = args.table.parse().ok().map(Key::Int);
    let number = number.filter(|number| !args.name && number.to_string() == args.table);
    match number.iter().chain([&name]).find(|key| keys.contains(key)) {
        Some(key) => checkpoint.export(key, &args.output),
        None => {
            let shown: Vec<_> = keys.iter().take(KEYS_SHOWN).map(Key::to_string).collect();
            let more = if keys.len() > KEYS_SHOWN { ", ..." } else { "" };
            let has = format!("it has [{}{more}]", shown.join(", "));
            let message = format!("the checkpoint has no table {name}; {has}");
            Err(Error::new(ErrorKind::UnknownKey, message))
        }
    }
}
