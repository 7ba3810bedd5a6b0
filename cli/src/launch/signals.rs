//! Catching the signals that are meant for the job.

use std::sync::mpsc::Sender;
use std::{fs, io, thread};

use rustix::process::Signal;
use signal_hook::iterator::{Handle, Signals};

use super::watch::Event;

const CAUGHT: [Signal; 7] = [
    Signal::HUP,
    Signal::INT,
    Signal::QUIT,
    Signal::TERM,
    Signal::TSTP,
    Signal::USR1,
    Signal::USR2,
];

/// Dropping it ends the forwarding.
pub(super) struct Forwarding(Handle);

/// Reports each signal as an [`Event::Signal`]. One that we were started to ignore, as by `nohup`,
/// stays ignored, for the job too.
pub(super) fn forward(report: Sender<Event>) -> io::Result<Forwarding> {
    let ignored = ignored().unwrap_or(0);
    let numbers = CAUGHT.map(Signal::as_raw).into_iter();
    let mut signals = Signals::new(numbers.filter(|number| ignored & (1 << (number - 1)) == 0))?;
    let forwarding = Forwarding(signals.handle());
    thread::Builder::new().spawn(move || {
        let mut signals = signals.forever().filter_map(Signal::from_named_raw);
        signals.try_for_each(|signal| report.send(Event::Signal(signal)))
    })?;
    Ok(forwarding)
}

/// A bit for each signal, with signal 1 lowest.
fn ignored() -> Option<u128> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"))?;
    u128::from_str_radix(mask.trim(), 16).ok()
}

impl Drop for Forwarding {
    fn drop(&mut self) {
        self.0.close();
    }
}
