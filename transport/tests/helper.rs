//! Sharing work with a helper thread.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use rowire_transport::Helper;

fn await_flag(flag: &AtomicBool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !flag.load(SeqCst) {
        assert!(Instant::now() < deadline, "the other thread never came");
        thread::yield_now();
    }
}

/// With one core, a helper starts no thread.
fn has_two_cores() -> bool {
    thread::available_parallelism().is_ok_and(|cores| cores.get() > 1)
}

/// Shares two items, so that the helper is in `theirs` when the owner is in `ours`.
fn with_both(ours: impl Fn() + Sync, theirs: impl Fn() + Sync) -> thread::Result<()> {
    let (owner, arrived) = (thread::current().id(), [(); 2].map(|()| AtomicBool::new(false)));
    let work = |_| {
        let side = usize::from(thread::current().id() != owner);
        arrived[side].store(true, SeqCst);
        await_flag(&arrived[1 - side]);
        if side == 0 { ours() } else { theirs() }
    };
    catch_unwind(AssertUnwindSafe(|| Helper::default().share(0..2, work)))
}

#[test]
fn every_item_is_done_once_whether_the_helper_is_awake_or_asleep() {
    let (mut helper, mut counts) = (Helper::default(), vec![0; 1000]);
    for round in 1..=2000 {
        helper.share(counts.iter_mut(), |count| *count += 1);
        assert!(counts.iter().all(|&count| count == round));
        if round % 100 == 0 {
            thread::sleep(Duration::from_millis(2));
        }
    }
}

#[test]
fn the_owner_waits_for_the_helpers_item_even_when_it_panics() {
    if !has_two_cores() {
        return;
    }
    for panics in [false, true] {
        let done = AtomicBool::new(false);
        let slowly = || {
            thread::sleep(Duration::from_millis(50));
            done.store(true, SeqCst);
        };
        assert_eq!(with_both(|| assert!(!panics), slowly).is_err(), panics);
        assert!(done.load(SeqCst));
    }
}

#[test]
fn a_panic_of_the_helper_reaches_the_owner() {
    if !has_two_cores() {
        return;
    }
    let panic = with_both(|| (), || panic!("on purpose")).unwrap_err();
    assert_eq!(panic.downcast_ref(), Some(&"the helper thread panicked"));
}
