//! The driver by itself, with a coordinator that never answers.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::Driver;
use crate::ErrorKind;
use crate::node::catalog::Catalog;
use crate::os::timeouts::Patience;
use crate::protocol::control::Control;
use crate::protocol::control::{Notice, Purpose, Request};
use crate::worker::scheduler::Mail;

struct Deaf;

impl Control for Deaf {
    fn send(&mut self, _: Request) {}
    fn hang_up(&mut self) {}
}

/// The news comes from the interrupt hook, which the waiting thread itself calls.
#[test]
fn the_timeout_runs_from_the_last_progress() {
    let (timeout, began) = (Duration::from_secs(2), Instant::now());
    let slot = Arc::new(OnceLock::<Arc<Driver>>::new());
    let driver = slot.clone();
    let hook = move || {
        let moving = driver.get().filter(|_| began.elapsed() < timeout * 3 / 2);
        moving.inspect(|it| Catalog::default().deliver(Notice::Progress(Default::default()), it));
        false
    };
    let patience = Patience { timeout, interrupt: Some(Arc::new(hook)) };
    let driver = slot.get_or_init(|| Driver::new(patience, |_| Ok(Box::new(Deaf))).unwrap());
    let error = driver.meet(Some(Purpose::CatchUp)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Timeout);
    assert!(began.elapsed() > timeout * 3 / 2, "it gave up while there was progress");
    driver.post(Mail::Fail(error));
    driver.stop();
}
