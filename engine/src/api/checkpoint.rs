//! Saving and loading a store's tables.

use std::path::{Path, PathBuf};

use super::Store;
use crate::config::home;
use crate::error::{Result, bail};
use crate::protocol::checkpoint::Folder;
use crate::protocol::control::{Outcome, Purpose};
use crate::protocol::key::Key;

/// How [`Store::load_with`] loads.
#[derive(Clone, Debug)]
pub struct LoadOptions {
    strict: bool,
}

impl Default for LoadOptions {
    fn default() -> LoadOptions {
        LoadOptions { strict: true }
    }
}

impl LoadOptions {
    /// Whether to refuse a checkpoint that lacks a table of the job, or has it with another shape or
    /// dtype. Otherwise such tables stay as they are. The default is `true`.
    pub fn strict(self, strict: bool) -> LoadOptions {
        LoadOptions { strict }
    }
}

/// What a load did.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Loaded {
    /// The tables that it made or overwrote, sorted.
    pub keys: Vec<Key>,
    /// The tables of the job that it left as they were, sorted. A strict load leaves none.
    pub untouched: Vec<Key>,
}

impl Store {
    /// Writes every table, with its rule and optimizer state, to a folder that all servers share.
    /// Every worker calls it, and it is a barrier.
    ///
    /// On return the checkpoint is on the disk. Until then, and if the save fails, the folder's
    /// previous checkpoint stays loadable. `docs/checkpoints.md` has the whole story.
    ///
    /// ```
    /// # use rowire::*;
    /// # let folder = tempfile::tempdir().unwrap();
    /// let store = create(Kind::Local, &Config::default())?;
    /// let table = store.init("w", Init::value(&[1.0f32, 2.0]))?;
    /// store.save(&folder)?;
    /// table.write(&[0.0f32, 0.0])?;
    /// store.load(&folder)?;
    /// let mut out = [0.0f32; 2];
    /// table.pull(&mut out)?;
    /// assert_eq!(out, [1.0, 2.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn save(&self, folder: impl AsRef<Path>) -> Result<()> {
        let saved = self.checkpoint(folder.as_ref(), "saving", Purpose::Save);
        saved.map(drop).map_err(|error| error.within("save"))
    }

    /// Creates or overwrites the tables of a checkpoint, whatever number of servers saved it. Every
    /// worker calls it, and it is a barrier.
    ///
    /// A table that exists keeps its partition, its device and its handles. A damaged checkpoint is
    /// refused before any table changes, and so is one that lacks a table of the job or has it with
    /// another shape or dtype. If a load fails later, the tables that it was overwriting refuse every
    /// call until a load succeeds or they are deleted.
    pub fn load(&self, folder: impl AsRef<Path>) -> Result<()> {
        self.load_with(folder, &LoadOptions::default()).map(drop)
    }

    /// [`Store::load`], with options, and with an account of what it did.
    ///
    /// ```
    /// # use rowire::*;
    /// # let folder = tempfile::tempdir().unwrap();
    /// let store = create(Kind::Local, &Config::default())?;
    /// store.init("old", Init::value(&[1.0f32]))?;
    /// store.save(&folder)?;
    /// store.init("new", Init::value(&[2.0f32]))?;
    /// let loaded = store.load_with(&folder, &LoadOptions::default().strict(false))?;
    /// assert_eq!((loaded.keys, loaded.untouched), (vec!["old".into()], vec!["new".into()]));
    /// # Ok::<(), Error>(())
    /// ```
    pub fn load_with(&self, folder: impl AsRef<Path>, options: &LoadOptions) -> Result<Loaded> {
        let purpose = |folder| Purpose::Load { folder, strict: options.strict };
        match self.checkpoint(folder.as_ref(), "loading", purpose) {
            Ok(Outcome::Loaded { mut keys, untouched }) => {
                keys.sort_unstable();
                Ok(Loaded { keys, untouched })
            }
            Ok(other) => bail!(Io, "load: the coordinator answered {other:?}"),
            Err(error) => Err(error.within("load")),
        }
    }

    fn checkpoint(
        &self,
        folder: &Path,
        doing: &'static str,
        purpose: impl FnOnce(Folder) -> Purpose,
    ) -> Result<Outcome> {
        let folder = Folder(resolve(folder)?.into());
        let run = || self.session.collective(purpose(folder));
        self.session.exclusively(|| match self.rank() {
            None | Some(0) => self.session.driver.meter.show(doing, run),
            Some(_) => run(),
        })
    }
}

/// The absolute path that a user means by `folder`.
fn resolve(folder: &Path) -> Result<PathBuf> {
    let path = home::expand(folder);
    match path.components().next().and_then(|first| first.as_os_str().to_str()) {
        Some("~") => bail!(Invalid, "{folder:?} begins with ~, but the home folder is unknown"),
        // A path type may have merged the two slashes after the scheme.
        Some(first) if is_scheme(first) => bail!(
            Invalid,
            "{folder:?} is a URL, but a checkpoint needs a folder that the servers have mounted"
        ),
        _ => {}
    }
    match std::path::absolute(path) {
        Ok(path) => Ok(path.components().collect()),
        Err(why) => bail!(Invalid, "{folder:?} is not the name of a folder: {why}"),
    }
}

/// Whether it is the start of a URL, such as `s3:`.
fn is_scheme(text: &str) -> bool {
    text.strip_suffix(':').is_some_and(|scheme| {
        scheme.starts_with(|first: char| first.is_ascii_alphabetic())
            && scheme.chars().all(|letter| letter.is_ascii_alphanumeric() || "+-.".contains(letter))
    })
}
