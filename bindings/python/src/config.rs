//! The settings of a worker, a server or a guest.

use pyo3::prelude::*;
use rowire::Kind;

use crate::error::{Error, Result};
use crate::interpreter::{forward_logs, interrupted};
use crate::rendezvous::TorchStore;
use crate::updater;

/// The environment's settings, overridden by keywords.
#[pyclass(frozen, module = "rowire._native")]
pub struct Config(pub rowire::Config);

#[pymethods]
impl Config {
    #[new]
    fn new(
        settings: Vec<(String, String)>,
        updaters: Vec<(String, Py<PyAny>)>,
        rendezvous: Py<PyAny>,
        invitation: Option<&str>,
    ) -> Result<Config> {
        forward_logs();
        // With the GIL held, so that no Python thread changes the environment meanwhile.
        let mut config =
            rowire::Config::from_env()?.interrupt(interrupted).rendezvous(TorchStore(rendezvous));
        for (name, value) in settings {
            config = config.set(&name, &value).map_err(|error| Error::from(error).within(name))?;
        }
        for (name, adapter) in updaters {
            config = config.updater(name, updater::calling(adapter));
        }
        if let Some(invitation) = invitation {
            config = config.invitation(invitation)?;
        }
        Ok(Config(config))
    }

    /// Whether this process is to serve instead of making a store of this kind.
    fn serves(&self, kind: &str) -> Result<bool> {
        Ok(!matches!(kind.parse()?, Kind::Local | Kind::Device) && self.0.serves())
    }
}
