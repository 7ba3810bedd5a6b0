//! Sleeping, and being woken.

use std::time::Duration;

use rowire_transport::{Doorbell, sleep};

/// Which of `bells` end a sleep.
fn ringing(bells: &[Doorbell], timeout: Duration) -> Vec<usize> {
    let mut woken = Vec::new();
    sleep(bells.iter().map(Doorbell::sleep).enumerate(), Some(timeout), |bell| woken.push(bell))
        .unwrap();
    woken
}

#[test]
fn a_doorbell_rings_until_it_is_silenced() {
    let bells = [(); 3].map(|()| Doorbell::new().unwrap());
    assert!(ringing(&bells, Duration::from_millis(1)).is_empty());
    [1, 2, 2].into_iter().for_each(|bell| bells[bell].ring());
    assert_eq!(ringing(&bells, Duration::ZERO), [1, 2]);
    [0, 2].into_iter().for_each(|bell| bells[bell].silence());
    assert_eq!(ringing(&bells, Duration::ZERO), [1]);
}

#[test]
fn a_doorbell_wakes_another_thread() {
    let bells = [Doorbell::new().unwrap()];
    std::thread::scope(|scope| {
        scope.spawn(|| bells[0].ring());
        assert_eq!(ringing(&bells, Duration::from_secs(60)), [0]);
    });
}
