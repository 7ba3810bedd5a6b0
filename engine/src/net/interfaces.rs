//! This host's network interfaces.

use std::net::IpAddr;

use crate::config::Advertise;
use crate::error::{Error, Result, bail};

/// Every address at which this host might be reached, the likeliest first.
pub(crate) fn all() -> Result<Vec<IpAddr>> {
    Ok(list()?.into_iter().map(|(_, ip)| ip).collect())
}

/// An address for each interface that the settings name.
pub(crate) fn chosen(advertise: &Advertise) -> Result<Vec<IpAddr>> {
    let Advertise::Interfaces(names) = advertise else { return Ok(Vec::new()) };
    let list = list()?;
    let choose = |wanted: &String| {
        let found = list.iter().find(|&&(ref name, ip)| name == wanted || wanted.parse() == Ok(ip));
        let Some(&(_, ip)) = found else {
            let choices: Vec<_> = list.iter().map(|(name, ip)| format!("{name} ({ip})")).collect();
            bail!(
                Config,
                "this host has no interface {wanted:?} that is up and has an address; set \
                 interface (ROWIRE_INTERFACE or DMLC_INTERFACE) to one of {}",
                choices.join(", ")
            );
        };
        Ok(ip)
    };
    names.iter().map(choose).collect()
}

/// The addresses of the interfaces that are up, with their names: IPv4 first, and loopback last.
fn list() -> Result<Vec<(String, IpAddr)>> {
    let found = if_addrs::get_if_addrs().map_err(|error| Error::io("list interfaces", error))?;
    let up = found.iter().filter(|interface| interface.is_oper_up());
    let mut list: Vec<_> = up.map(|interface| (interface.name.clone(), interface.ip())).collect();
    // A link-local address is useless without a scope id, which differs from host to host.
    list.retain(|(_, ip)| !matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local()));
    list.sort_by_key(|(_, ip)| (ip.is_loopback(), ip.is_ipv6()));
    Ok(list)
}
