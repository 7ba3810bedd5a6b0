use super::*;

const BY_SERVER: &str = "0 10.0.0.1 30050\n1 10.0.0.1 30051\n2 node-b 30050\n3 node-b 30051\n";
const BY_GROUP: &str = "10.0.0.1 30050 2\nnode-b 30050 2\n";
const BY_MACHINE: &str = "10.0.0.1\nnode-b 30050\n";
const FOUR: &str = "10.0.0.1:30050 10.0.0.1:30051 node-b:30050 node-b:30051";

/// The addresses, or else the error.
fn listed(bytes: impl AsRef<[u8]>, servers: Option<u32>) -> String {
    match parse(bytes.as_ref(), servers) {
        Ok(listed) => listed.iter().map(HostPort::to_string).collect::<Vec<_>>().join(" "),
        Err(error) => error.to_string(),
    }
}

#[test]
fn each_of_the_three_formats_lists_the_servers_by_id() {
    assert_eq!(listed(BY_SERVER, None), FOUR);
    assert_eq!(listed(BY_GROUP, None), FOUR);
    assert_eq!(listed(BY_MACHINE, Some(4)), FOUR);
    assert_eq!(listed(BY_MACHINE, None), "10.0.0.1:30050 node-b:30050");
    assert_eq!(listed("1 b 2\n0 a 1", None), "a:1 b:2");
    assert_eq!(listed("fd00::1 7\n[fd00::2]", None), "[fd00::1]:7 [fd00::2]:30050");
}

#[test]
fn a_colon_may_stand_between_a_host_and_its_port() {
    for clean in [BY_SERVER, BY_GROUP, BY_MACHINE] {
        assert_eq!(listed(clean.replace(" 300", ":300"), Some(4)), FOUR);
    }
    assert_eq!(listed("[fd00::1]:7\nfd00::2:7", None), "[fd00::1]:7 [fd00::2:7]:30050");
}

#[test]
fn a_file_as_people_save_it_reads_as_the_clean_one() {
    for clean in [BY_SERVER, BY_GROUP, BY_MACHINE] {
        let texts = [
            clean.replace('\n', "\r\n"),
            clean.replace('\n', "\r"),
            clean.replace(' ', "\t"),
            clean.replace(' ', " \u{a0} "),
            clean.replace('\n', "  # 0 other 1\n\n \t\n  "),
            clean.trim_end().to_owned(),
            format!("\u{feff}{clean}"),
            format!("\u{feff}# Zoë's servers\r\n\r\n{clean}"),
        ];
        for text in texts {
            let utf16 = |unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect();
            let utf8 = text.as_bytes().to_vec();
            for bytes in [utf8, utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
                assert_eq!(listed(bytes, Some(4)), FOUR, "{text:?}");
            }
        }
        assert_eq!(listed([b"# caf\xe9\n", clean.as_bytes()].concat(), Some(4)), FOUR);
    }
}

#[test]
fn a_bad_line_is_refused_with_its_number_and_cause() {
    for (text, start) in [
        ("a 1\r\n\r\n# b\r\nb port", "line 4: \"port\" is not a port"),
        ("a 0", "line 1: \"0\" is not a port"),
        ("a 65536", "line 1: \"65536\" is not a port"),
        ("a 1\n10.0.0.256 1", "line 2: \"10.0.0.256\" is neither an IP address nor a host name"),
        ("0 a", "line 1: \"0\" is neither an IP address nor a host name"),
        ("10.0.0.1:http", "line 1: \"http\" is not a port"),
        ("a,1,2", "line 1: \"a,1,2\" is none of"),
        ("0 a 1 2", "line 1: \"0 a 1 2\" is none of"),
        ("a 1 0", "line 1: \"0\" is not a whole number from 1"),
        ("-1 a 1", "line 1: \"-1\" is not a whole number from 0"),
        ("a 1 2\nb 1", "line 2: it is `host [port]`, but line 1 is `host port count`"),
        ("0 a 1\n0 b 1", "line 2: line 1 has the id 0 already"),
        ("1 a 1\n2 b 1", "line 2: the id is 2, but the ids must run from 0 to 1"),
        ("a 1 2\na 2 2", "line 2: line 1 has a server at a:2 already"),
        ("a 65535 2", "line 1: 2 ports from 65535 run past 65535"),
        ("a 1 60000\nb 1 60000", "line 2: a job may have at most"),
        ("# nothing\n", "it lists no servers"),
    ] {
        let error = listed(text, None);
        assert!(error.starts_with(start), "{text:?} gave {error}");
    }
}

#[test]
fn the_servers_setting_must_agree_with_the_file() {
    assert_eq!(listed(BY_GROUP, Some(2)), "it lists 4 servers, but servers=2");
    assert!(listed(BY_MACHINE, Some(3)).starts_with("its 2 machines cannot share servers=3"));
}

#[test]
fn a_file_that_cannot_be_read_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let error = read(&folder.path().join("servers.txt"), None).unwrap_err().to_string();
    assert!(error.contains("servers.txt: cannot read it: No such file"), "{error}");
}
