//! The token by which a server or a scheduler admits its callers.

use super::coordinator_thread::CoordinatorThread;
use crate::config::{Access, Config};
use crate::error::{Result, bail};
use crate::net::control_connection::ControlConnection;
use crate::net::user_key;

/// `config` with the token of the job that this process coordinates, or else has reached.
pub(super) fn with_job_token(
    config: &Config,
    coordinator: Option<&CoordinatorThread>,
    control: Option<&ControlConnection>,
) -> Result<Config> {
    let token = match (coordinator, control) {
        (Some(coordinator), _) => user_key::token(&config.access, coordinator.invitation().job)?,
        (None, Some(control)) => control.token.clone(),
        (None, None) => config.access.token()?,
    };
    // Anyone may be listening at the root, so its word does not open this process's ports.
    if token.is_none() && !matches!(config.access, Access::Open) {
        bail!(
            Config,
            "the job is open to everyone, and a server joins such a job only if it is told to; \
             give every process of the job the same token (ROWIRE_TOKEN), which may be none"
        );
    }
    Ok(config.clone().with_access(Access::of_job(token)))
}
