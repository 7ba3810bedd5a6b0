//! Paths in the user's home folder.

use std::env;
use std::path::{Path, PathBuf};

/// Where the user's key is kept. A relative `XDG_CONFIG_HOME` is ignored, as its standard asks.
pub(super) fn key_file() -> Option<PathBuf> {
    let chosen = env::var_os("XDG_CONFIG_HOME").map(|path| expand(Path::new(&path)));
    let folder = chosen.filter(|path| path.is_absolute()).or_else(|| Some(home()?.join(".config")));
    Some(folder?.join("rowire/key"))
}

/// Reads a leading `~` as a shell does. None does so in quotes, in a program or after `--flag=`.
pub(crate) fn expand(path: &Path) -> PathBuf {
    let expanded = path.strip_prefix("~").ok().and_then(|rest| Some(home()?.join(rest)));
    expanded.unwrap_or_else(|| path.to_owned())
}

fn home() -> Option<PathBuf> {
    env::home_dir().filter(|path| path.is_absolute())
}
