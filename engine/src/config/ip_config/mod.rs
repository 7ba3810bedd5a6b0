//! DGL's `ip_config.txt`: a fixed list of servers.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::{HostPort, MOST_SERVERS, root, text};
use crate::error::{Result, bail};

const DEFAULT_PORT: u16 = 30050;
/// Room for the largest job. More is some other file.
const LARGEST: u64 = 16 << 20;

/// DGL's formats, from the oldest to the newest.
#[derive(Clone, Copy, PartialEq)]
enum LineFormat {
    /// `id host port`
    Server { id: u32 },
    /// `host first_port count`
    Group { count: u32 },
    /// `host [first_port]`; the machines share the `servers` setting equally.
    Machine,
}

struct IpConfigLine {
    line: usize,
    format: LineFormat,
    host: String,
    port: u16,
}

/// The servers' addresses, by id. `servers` is the setting, which counts all machines' servers.
pub(super) fn read(path: &Path, servers: Option<u32>) -> Result<Vec<HostPort>> {
    let listed = load(path).and_then(|bytes| parse(&bytes, servers));
    listed.map_err(|error| error.within(format_args!("ip_config {}", path.display())))
}

fn load(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    match File::open(path).and_then(|file| file.take(LARGEST).read_to_end(&mut bytes)) {
        Ok(len) if len as u64 == LARGEST => {
            bail!(Config, "it is too large to be a list of servers")
        }
        Ok(_) => Ok(bytes),
        Err(error) => bail!(Config, "cannot read it: {error}"),
    }
}

pub(crate) fn parse(bytes: &[u8], servers: Option<u32>) -> Result<Vec<HostPort>> {
    let mut entries: Vec<IpConfigLine> = Vec::new();
    for (line, text) in (1..).zip(decode(bytes).replace("\r\n", "\n").split(['\n', '\r'])) {
        let fields: Vec<_> = text.split('#').take(1).flat_map(str::split_whitespace).collect();
        if !fields.is_empty() {
            let entry = IpConfigLine::parse(line, &fields, entries.first());
            entries.push(entry.map_err(|error| error.within(format_args!("line {line}")))?);
        }
    }
    let machines = entries.len() as u32;
    if machines == 0 {
        bail!(Config, "it lists no servers");
    }
    let listed = expand(&entries, servers.map_or(1, |servers| servers / machines).max(1))?;
    match servers.filter(|&servers| servers as usize != listed.len()) {
        None => Ok(listed),
        Some(servers) if entries[0].format == LineFormat::Machine => bail!(
            Config,
            "its {machines} machines cannot share servers={servers} equally; servers counts those \
             of all machines"
        ),
        Some(servers) => bail!(Config, "it lists {} servers, but servers={servers}", listed.len()),
    }
}

/// UTF-8 or UTF-16, with or without a byte order mark. Any other bytes can be only in a comment.
fn decode(bytes: &[u8]) -> String {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    let text = match bytes {
        [0xff, 0xfe, ..] | [_, 0, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, _, ..] => utf16(u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into_owned(),
    };
    text.replace('\u{feff}', "")
}

/// One address for each server, with `each` on a line that does not say how many it has.
fn expand(entries: &[IpConfigLine], each: u32) -> Result<Vec<HostPort>> {
    let mut servers = BTreeMap::new();
    let mut lines = HashMap::new();
    for &IpConfigLine { line, format, ref host, port } in entries {
        let (first, count) = match format {
            LineFormat::Server { id } if id as usize >= entries.len() => {
                let last = entries.len() - 1;
                bail!(Config, "line {line}: the id is {id}, but the ids must run from 0 to {last}")
            }
            LineFormat::Server { id } => (id, 1),
            LineFormat::Group { count } => (servers.len() as u32, count),
            LineFormat::Machine => (servers.len() as u32, each),
        };
        if first + count > MOST_SERVERS {
            bail!(Config, "line {line}: a job may have at most {MOST_SERVERS} servers");
        }
        for (id, next) in (first..first + count).zip(u32::from(port)..) {
            let Ok(next) = u16::try_from(next) else {
                bail!(Config, "line {line}: {count} ports from {port} run past 65535");
            };
            let address = HostPort { host: host.clone(), port: next, setting: "ip_config" };
            if let Some(earlier) = lines.insert((host, next), line) {
                bail!(Config, "line {line}: line {earlier} has a server at {address} already");
            }
            if let Some((earlier, _)) = servers.insert(id, (line, address)) {
                bail!(Config, "line {line}: line {earlier} has the id {id} already");
            }
        }
    }
    Ok(servers.into_values().map(|(_, address)| address).collect())
}

impl IpConfigLine {
    fn parse<'a>(
        line: usize,
        fields: &[&'a str],
        first: Option<&IpConfigLine>,
    ) -> Result<IpConfigLine> {
        // A port may follow its host after a colon, as it does everywhere else.
        let split = |&field: &&'a str| match root::split_port(field) {
            Some((host, port)) => vec![host, port],
            None => vec![field],
        };
        let (format, host, port) = match fields.iter().flat_map(split).collect::<Vec<_>>()[..] {
            [id, host, port] if id.parse::<i64>().is_ok() => (
                LineFormat::Server { id: text::count(id, 0..=MOST_SERVERS - 1)? },
                host,
                Some(port),
            ),
            [host, port, count] => (
                LineFormat::Group { count: text::count(count, 1..=MOST_SERVERS)? },
                host,
                Some(port),
            ),
            [host, port] => (LineFormat::Machine, host, Some(port)),
            [host] if root::host(host).is_ok() => (LineFormat::Machine, host, None),
            _ => bail!(
                Config,
                "{:?} is none of `id host port`, `host port count` and `host [port]`, with spaces \
                 between the fields",
                fields.join(" ").chars().take(80).collect::<String>()
            ),
        };
        let host = root::host(host)?;
        let port = port.map_or(Ok(DEFAULT_PORT), text::port)?;
        if let Some(first) = first.filter(|first| first.format.name() != format.name()) {
            let (ours, theirs) = (format.name(), first.format.name());
            bail!(Config, "it is `{ours}`, but line {} is `{theirs}`; keep to one", first.line);
        }
        Ok(IpConfigLine { line, format, host, port })
    }
}

impl LineFormat {
    fn name(self) -> &'static str {
        match self {
            LineFormat::Server { .. } => "id host port",
            LineFormat::Group { .. } => "host port count",
            LineFormat::Machine => "host [port]",
        }
    }
}
