//! Whatever reads bytes from outside, as functions that must take any bytes without a panic.
//!
//! The targets in `fuzz/` call them under libFuzzer, and the tests here with seeded inputs. Each
//! says whether its input was accepted.

mod frames;
#[cfg(test)]
mod tests;

pub use self::frames::frames;
use crate::checkpoint::manifest;
use crate::config::ip_config;
use crate::protocol::control::Notice;
use crate::protocol::limits::MOST_SERVERS;
use crate::protocol::table::TableInfo;

/// Reads a list of servers, with and without the `servers` setting.
pub fn ip_config(bytes: &[u8]) -> bool {
    let accepted = [None, Some(0), Some(4)].map(|servers| {
        let Ok(listed) = ip_config::parse(bytes, servers) else { return false };
        assert!((1..=MOST_SERVERS as usize).contains(&listed.len()));
        assert!(servers.is_none_or(|servers| servers as usize == listed.len()));
        listed.iter().for_each(|address| assert!(address.port > 0 && !address.host.is_empty()));
        true
    });
    accepted.contains(&true)
}

/// Reads a checkpoint's manifest. Its checksum is looked at last, and so hides no other check.
pub fn manifest(bytes: &[u8]) -> bool {
    let Ok(read) = manifest::parse(bytes) else { return false };
    manifest::parse(read.to_json().as_bytes()).expect("what was read can be written again");
    true
}

/// Decodes a notice of the coordinator, and looks up rows in the tables that it describes.
pub fn notice(bytes: &[u8]) -> bool {
    match postcard::from_bytes(bytes) {
        Ok(Notice::Create(table)) => find_rows(&table),
        Ok(Notice::Welcome(welcome)) if welcome.check(false).is_ok() => {
            welcome.tables.iter().for_each(|table| find_rows(table))
        }
        _ => return false,
    }
    true
}

fn find_rows(table: &TableInfo) {
    let TableInfo { spec, placement, .. } = table;
    let elements: usize = (0..placement.homes().len()).map(|slice| table.slice_len(slice)).sum();
    assert_eq!(elements * spec.dtype.size(), spec.bytes());
    let rows = 0..spec.rows() as u64;
    for row in rows.clone().take(64).chain(rows.rev().take(64)) {
        let mut position = [row];
        placement.to_positions(&mut position);
        let slice = placement.slice_at(position[0]);
        assert_eq!(
            placement.row(slice, position[0] - placement.positions(slice).start as u64),
            row
        );
    }
}
