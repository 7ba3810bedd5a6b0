//! Settings.

use std::ffi::c_char;

use rowire::Config;

use crate::argument::{free, hand_out, required, text};
use crate::status::{Failure, Result, RowireStatus, guard};

/// The settings of a worker, a server or a guest.
pub struct RowireConfig(Config);

/// The settings that a process starts with: those of `config`, or if it is null, the environment's.
///
/// # Safety
///
/// The header's rule for pointers.
pub(crate) unsafe fn starting(config: *const RowireConfig) -> Result<Config> {
    crate::log::start();
    if config.is_null() {
        return Ok(Config::from_env()?);
    }
    // SAFETY: our caller's promise.
    Ok(unsafe { required(config, "config") }?.0.clone())
}

/// Makes the default settings, whatever the environment says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowire_config_new(config: *mut *mut RowireConfig) -> RowireStatus {
    // SAFETY: the header's rule for pointers.
    guard(|| unsafe { hand_out(config, "config", || Ok(RowireConfig(Config::default()))) })
}

/// Makes the settings that ROWIRE_* and a launcher's variables give. A null config stands for
/// these in rowire_create, rowire_connect and rowire_serve.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowire_config_from_env(config: *mut *mut RowireConfig) -> RowireStatus {
    // SAFETY: the header's rule for pointers.
    guard(|| unsafe { hand_out(config, "config", || Ok(RowireConfig(Config::from_env()?))) })
}

/// Sets a setting, such as "root" or "workers", from the text that its variable would have.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowire_config_set(
    config: *mut RowireConfig,
    name: *const c_char,
    value: *const c_char,
) -> RowireStatus {
    // SAFETY: the header's rules for pointers and threads, by which we alone use the config.
    guard(|| unsafe {
        let (name, value) = (text(name, "name")?, text(value, "value")?);
        let changed = required(config, "config")?.0.clone().set(name, value);
        (*config).0 = changed.map_err(|error| Failure::from(error).within(name))?;
        Ok(())
    })
}

/// Frees settings. What was made from them has its own copy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rowire_config_free(config: *mut RowireConfig) {
    // SAFETY: the header's rule for handles.
    unsafe { free(config) }
}
