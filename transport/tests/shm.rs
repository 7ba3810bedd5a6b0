//! Setting up a shared-memory link. What it does afterwards is in `conformance.rs`.

use std::io::ErrorKind;
use std::os::unix::net::UnixStream;

use rowire_transport::shm::{self, ShmLink};

#[test]
fn a_name_is_reachable_for_as_long_as_its_listener_lives() {
    let name = format!("rowire-test-{:x}", fastrand::u64(..));
    let listener = shm::listen(&name).unwrap();
    let _ours = shm::connect(&name).unwrap();
    shm::check_user(&listener.accept().unwrap().0).unwrap();
    drop(listener);
    assert!(shm::connect(&name).is_err());
}

#[test]
fn a_capacity_that_the_rings_cannot_have_is_refused() {
    for capacity in [0, 64, 100_000, 1 << 20, 1 << 63] {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let _offered = ShmLink::offer(theirs, 64 << 10).unwrap();
        assert!(ShmLink::accept(ours, capacity).is_err(), "{capacity}");
    }
    let (ours, _theirs) = UnixStream::pair().unwrap();
    assert!(ShmLink::offer(ours, 1 << 63).is_err());
}

#[test]
fn a_peer_that_leaves_before_its_offer_is_a_closed_connection() {
    let (ours, _) = UnixStream::pair().unwrap();
    assert_eq!(ShmLink::accept(ours, 64 << 10).unwrap_err().kind(), ErrorKind::UnexpectedEof);
}
