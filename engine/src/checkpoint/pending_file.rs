//! A file that appears only once it is complete, and leaves nothing behind if it never is.
//!
//! It is written without a name, so the kernel frees it however the process ends. It does need a
//! hidden name for its rename, and from the start on a file system such as NFS. Its writer holds a
//! lock on it, so the next one in that folder can tell what a killed writer has left.

use std::fs::{self, File, Permissions, TryLockError};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use tempfile::{Builder, NamedTempFile, TempPath};

/// A hidden name is this, and then so many random letters and digits.
const PREFIX: &str = ".rowire-export-";
const RANDOM_CHARACTERS: usize = 6;
/// Before the umask.
const MODE: u32 = 0o666;

pub(super) struct PendingFile {
    /// Dropping it removes the name, while the file is still locked.
    hidden: Option<TempPath>,
    pub file: File,
    folder: PathBuf,
}

impl PendingFile {
    pub fn create(folder: &Path) -> io::Result<PendingFile> {
        remove_leftovers(folder);
        PendingFile::without_name(folder).or_else(|_| PendingFile::with_hidden_name(folder))
    }

    fn without_name(folder: &Path) -> io::Result<PendingFile> {
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(folder, flags, Mode::from_raw_mode(MODE))?);
        // Without `/proc` it could never be given a name.
        fs::metadata(descriptor_path(&file))?;
        file.try_lock().ok();
        Ok(PendingFile { hidden: None, file, folder: folder.to_owned() })
    }

    fn with_hidden_name(folder: &Path) -> io::Result<PendingFile> {
        loop {
            let made = hidden_names().permissions(Permissions::from_mode(MODE)).tempfile_in(folder);
            let (file, hidden) = made?.into_parts();
            // Until it is locked, another writer may take it for a leftover.
            let is_taken = matches!(file.try_lock(), Err(TryLockError::WouldBlock));
            if !is_taken && file.metadata()?.nlink() > 0 {
                return Ok(PendingFile { hidden: Some(hidden), file, folder: folder.to_owned() });
            }
        }
    }

    /// Syncs the file, and puts it at `path`, in the same folder, in place of whatever is there.
    pub fn complete(mut self, path: &Path) -> io::Result<()> {
        self.file.sync_all()?;
        let hidden = match self.hidden.take() {
            Some(hidden) => hidden,
            None => self.link()?.into_temp_path(),
        };
        hidden.persist(path).map_err(|refusal| refusal.error)
    }

    /// Gives the file a hidden name. A link cannot replace a file, as a rename does.
    fn link(&self) -> io::Result<NamedTempFile<()>> {
        let from = descriptor_path(&self.file);
        hidden_names().make_in(&self.folder, |to| {
            Ok(rustix::fs::linkat(CWD, &from, CWD, to, AtFlags::SYMLINK_FOLLOW)?)
        })
    }
}

fn hidden_names() -> Builder<'static, 'static> {
    let mut builder = Builder::new();
    builder.prefix(PREFIX).rand_bytes(RANDOM_CHARACTERS);
    builder
}

fn is_hidden_name(name: &str) -> bool {
    name.strip_prefix(PREFIX).is_some_and(|rest| {
        rest.len() == RANDOM_CHARACTERS && rest.bytes().all(|byte| byte.is_ascii_alphanumeric())
    })
}

fn descriptor_path(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

/// Removes the hidden files that nobody is writing.
fn remove_leftovers(folder: &Path) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        // NFS locks only a file that is open for writing.
        if entry.file_name().to_str().is_some_and(is_hidden_name)
            && entry.file_type().is_ok_and(|kind| kind.is_file())
            && let Ok(file) = File::options().write(true).open(entry.path())
            && file.try_lock().is_ok()
        {
            fs::remove_file(entry.path()).ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn names(folder: &Path) -> Vec<String> {
        let entries = fs::read_dir(folder).unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    #[test]
    fn a_file_replaces_the_old_one_only_when_it_is_complete() {
        for create in [PendingFile::create, PendingFile::with_hidden_name] {
            let folder = tempfile::tempdir().unwrap();
            let (folder, path) = (folder.path(), folder.path().join("out"));
            fs::write(&path, "old").unwrap();
            create(folder).unwrap().file.write_all(b"given up").unwrap();
            let mut pending = create(folder).unwrap();
            pending.file.write_all(b"new").unwrap();
            assert_eq!(fs::read(&path).unwrap(), b"old");
            pending.complete(&path).unwrap();
            assert_eq!(fs::read(&path).unwrap(), b"new");
            assert_eq!(names(folder), ["out"]);
        }
    }

    #[test]
    fn what_a_killed_writer_left_is_removed_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let folder = folder.path();
        let running = PendingFile::with_hidden_name(folder).unwrap();
        for name in [".rowire-export-killed", ".rowire-export-notes.txt"] {
            fs::write(folder.join(name), "").unwrap();
        }
        drop(PendingFile::create(folder).unwrap());
        running.complete(&folder.join("out")).unwrap();
        assert_eq!(names(folder), [".rowire-export-notes.txt", "out"]);
    }
}
