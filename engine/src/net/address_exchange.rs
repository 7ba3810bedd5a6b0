//! Posting a coordinator's invitation where the rest of its job will look for it.
//!
//! What a killed job leaves behind does no harm: an invitation leads to its own job or to none, so
//! those who read it keep looking until the new one replaces it.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::{root_file, search};
use crate::config::{AddressExchange, Config, Invitation, Root};
use crate::error::{Error, Result, bail};

/// How long the job of an earlier invitation has to show that it is alive.
const LIVENESS_TIMEOUT: Duration = Duration::from_secs(2);
const LONGEST_INVITATION: u64 = 64 << 10;

/// A file that is removed when this is dropped, unless another job has taken it over.
pub(crate) struct InvitationFile {
    path: PathBuf,
    invitation: Invitation,
}

/// Posts `invitation` if `root` is an address exchange. Returns the file, if one was written.
pub(crate) fn post(
    root: &Root,
    invitation: &Invitation,
    config: &Config,
) -> Result<Option<InvitationFile>> {
    let Root::AddressExchange(exchange) = root else { return Ok(None) };
    let config = config.clone().peer_timeout(LIVENESS_TIMEOUT);
    if read(exchange)?.is_some_and(|earlier| search::answers(&earlier, &config)) {
        bail!(Config, "another job is running at {root}; close its store, or set another root");
    }
    let path = match exchange {
        AddressExchange::Shared(path) => path.clone(),
        AddressExchange::Private { temp, launch } => root_file::path(temp, launch)?,
        AddressExchange::Store { store, key, .. } => {
            let set = store.set(key, &invitation.to_string());
            return set.map(|()| None).map_err(|error| Error::io(format!("set {root}"), error));
        }
    };
    write(&path, invitation)
        .map_err(|error| Error::io(format!("write the root file {}", path.display()), error))?;
    Ok(Some(InvitationFile { path, invitation: invitation.clone() }))
}

pub(crate) fn read(exchange: &AddressExchange) -> Result<Option<Invitation>> {
    match exchange {
        AddressExchange::Shared(path) => read_file(path),
        AddressExchange::Private { temp, launch } => read_file(&root_file::path(temp, launch)?),
        AddressExchange::Store { store, key, .. } => match store.get(key) {
            Ok(text) => Ok(text.as_deref().and_then(Invitation::parse)),
            Err(error) => Err(Error::io(format!("get {key} from PyTorch's store"), error)),
        },
    }
}

/// An empty file, as `mktemp` makes, is as good as none. Any other content is somebody's data.
fn read_file(path: &Path) -> Result<Option<Invitation>> {
    let mut bytes = Vec::new();
    let read = fs::metadata(path).and_then(|found| {
        if !found.is_file() {
            return Err(io::Error::other("it is not a plain file"));
        }
        File::open(path)?.take(LONGEST_INVITATION).read_to_end(&mut bytes)
    });
    let gone = [io::ErrorKind::NotFound, io::ErrorKind::StaleNetworkFileHandle];
    match (read, Invitation::parse(&String::from_utf8_lossy(&bytes))) {
        (Err(error), _) if gone.contains(&error.kind()) => Ok(None),
        (Err(error), _) => Err(Error::io(format!("read the root file {}", path.display()), error)),
        (Ok(1..), None) => bail!(
            Config,
            "root {} is a file that Rowire did not write; name a new or empty one",
            path.display()
        ),
        (Ok(_), invitation) => Ok(invitation),
    }
}

/// Readers see all of the old file or all of the new.
fn write(path: &Path, invitation: &Invitation) -> io::Result<()> {
    let draft = path.with_added_extension(format!("{:016x}", invitation.job));
    let mut file = File::create_new(&draft)?;
    let written = writeln!(file, "{invitation}").and_then(|()| file.sync_data());
    let renamed = written.and_then(|()| fs::rename(&draft, path));
    if renamed.is_err() {
        fs::remove_file(&draft).ok();
    }
    renamed
}

impl Drop for InvitationFile {
    fn drop(&mut self) {
        if read_file(&self.path).is_ok_and(|posted| posted.as_ref() == Some(&self.invitation)) {
            fs::remove_file(&self.path).ok();
        }
    }
}
