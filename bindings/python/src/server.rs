//! Running a server.

use pyo3::prelude::*;
use rowire::Key;

use crate::config::Config;
use crate::error::{Error, Result};
use crate::init::Update;
use crate::interpreter::without_gil;
use crate::tensor::{Imported, import_ids, import_input};
use crate::{Object, key};

/// Runs a server that brings these `rowire.Shard`s, each with its key, until its job ends.
#[pyfunction]
pub fn serve(py: Python<'_>, config: &Config, shards: Vec<(Object<'_>, Object<'_>)>) -> Result<()> {
    let shards = shards.iter().map(|(key, shard)| Shard::import(key, shard));
    let shards = shards.collect::<Result<Vec<_>>>()?;
    let views: Vec<_> = shards.iter().map(Shard::view).collect();
    without_gil(py, || rowire::Server::bind(&config.0)?.run_with(&views))
}

struct Shard {
    key: Key,
    values: Imported,
    ids: Imported,
    update: Option<rowire::Update>,
}

impl Shard {
    fn import(key: &Object<'_>, shard: &Object<'_>) -> Result<Shard> {
        let key = key::read(key)?;
        let named = |error: Error| error.within(format_args!("the shard of {key}"));
        let values = import_input(&shard.getattr("values")?, None, None).map_err(named)?;
        let ids = import_ids(&shard.getattr("ids")?, None, None).map_err(named)?;
        let update = shard.getattr("update")?.extract::<Option<Update>>()?.map(Into::into);
        Ok(Shard { key, values, ids, update })
    }

    fn view(&self) -> rowire::Shard<'_> {
        let shard = rowire::Shard::new(&self.key, self.values.view(), self.ids.view());
        match &self.update {
            Some(update) => shard.update(update.clone()),
            None => shard,
        }
    }
}
