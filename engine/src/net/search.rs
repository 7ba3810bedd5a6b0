//! Finding the coordinator, which may not have started yet: processes start in any order.

use std::net::SocketAddr;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use super::control_connection::ControlConnection;
use super::{address_exchange, socket};
use crate::config::{Access, Config, Invitation, Posting, Root};
use crate::error::{Error, ErrorKind, Result, bail};
use crate::os::timeouts::WaitTimer;

/// How long one of a host's addresses has to answer before the next is called as well.
const HEAD_START: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// Calls `root` until a job answers, for up to `start_timeout`.
pub(crate) fn find(root: &Root, config: &Config) -> Result<ControlConnection> {
    let timer = config.timeouts.begin();
    let began = Instant::now();
    let mut search = Search { root, config, timer, began, failure: absent("no answer yet") };
    loop {
        search.failure = match (search.attempt()?, root) {
            (Ok(connection), _) => return Ok(connection),
            // It is the job that we look for, and it has refused us.
            (Err(failure), _) if failure.kind() == ErrorKind::Config => return Err(failure),
            (Err(failure), Root::Invitation(_)) => {
                bail!(Closed, "the job has ended: nothing answers at {root} ({failure})")
            }
            // An old invitation can lead anywhere, but an address that the user gave should not.
            (Err(failure), Root::Address(_)) if failure.kind() != ErrorKind::Closed => {
                return Err(failure);
            }
            (Err(failure), _) => failure,
        };
        search.pause()?;
    }
}

/// Whether the job of a posting answers at any of its addresses, if only to refuse us.
pub(super) fn answers(Posting { invitation, token }: Posting, config: &Config) -> bool {
    let config =
        token.map_or(config.clone(), |token| config.clone().with_access(Access::Token(token)));
    let answer = call_any(&invitation.addresses, Some(invitation.job), &config, || Ok(()));
    answer.is_ok_and(|connection| {
        connection.err().is_none_or(|error| error.kind() == ErrorKind::Config)
    })
}

struct Search<'a> {
    root: &'a Root,
    config: &'a Config,
    timer: WaitTimer<'a>,
    began: Instant,
    /// Why the last attempt came to nothing.
    failure: Error,
}

impl Search<'_> {
    /// The outer error ends the search, and the inner one only this attempt.
    fn attempt(&mut self) -> Result<Result<ControlConnection>> {
        let (addresses, job, token) = match self.root {
            // Where hosts are made for a job, their names may appear late.
            Root::Address(address) => match socket::resolve(&address.host, address.port) {
                Ok(addresses) => (addresses, None, None),
                Err(error) => return Ok(Err(absent(error))),
            },
            Root::AddressExchange(exchange) => match address_exchange::read(exchange)? {
                Some(Posting { invitation, token }) => {
                    (invitation.addresses, Some(invitation.job), token)
                }
                None => return Ok(Err(absent("no address is posted"))),
            },
            Root::Invitation(Invitation { job, addresses }) => {
                (addresses.clone(), Some(*job), None)
            }
        };
        call_any(&addresses, job, &self.config.clone().with_posted(token), || self.check())
    }

    /// The longer the wait, the rarer the calls: thousands of processes may be making them.
    fn pause(&mut self) -> Result<()> {
        let until = Instant::now() + (self.began.elapsed() / 10).min(LONGEST_PAUSE);
        loop {
            std::thread::sleep(self.timer.until_next_check());
            self.check()?;
            if Instant::now() >= until {
                return Ok(());
            }
        }
    }

    fn check(&mut self) -> Result<()> {
        let Search { root, failure, config: Config { start_timeout, .. }, .. } = self;
        let context =
            format!("no job answers at {root} ({failure}): it has not started, or it has ended");
        let hint = if let Root::Address(address) = root { address.hint() } else { "" };
        if self.began.elapsed() >= *start_timeout {
            bail!(
                Timeout,
                "{context}: gave up after {start_timeout:?} (the start_timeout setting){hint}"
            );
        }
        if self.timer.check().map_err(|error| error.within(&context))? {
            tracing::warn!("still waiting: {context}{hint}");
        }
        Ok(())
    }
}

/// Calls the addresses of one host side by side, since some may be dead ends, and takes the first
/// that answers. The outer error is one of `check`, which is called while none has.
fn call_any(
    addresses: &[SocketAddr],
    job: Option<u64>,
    config: &Config,
    mut check: impl FnMut() -> Result<()>,
) -> Result<Result<ControlConnection>> {
    let (report, reports) = mpsc::channel();
    let mut uncalled = addresses.iter();
    let mut calling = 0;
    let mut last_call = Instant::now();
    let mut failure = absent("it has no address");
    loop {
        if (calling == 0 || last_call.elapsed() >= HEAD_START)
            && let Some(&address) = uncalled.next()
        {
            let (report, config) = (report.clone(), config.clone());
            crate::os::spawn("call", move || {
                report.send(ControlConnection::call(address, job, &config)).ok()
            })?;
            calling += 1;
            last_call = Instant::now();
        }
        if calling == 0 {
            return Ok(Err(failure));
        }
        match reports.recv_timeout(HEAD_START / 5) {
            Ok(Ok(connection)) => return Ok(Ok(connection)),
            Ok(Err(error)) => {
                calling -= 1;
                // Keep the most telling error: the job's refusal, then another program's answer,
                // then none.
                if failure.kind() == ErrorKind::Closed || error.kind() == ErrorKind::Config {
                    failure = error;
                }
            }
            Err(_) => check()?,
        }
    }
}

fn absent(why: impl ToString) -> Error {
    Error::new(ErrorKind::Closed, why.to_string())
}
