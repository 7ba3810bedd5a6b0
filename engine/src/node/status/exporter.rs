//! Just enough HTTP to answer Prometheus.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use super::inquiry::StatusSource;
use super::metrics;
use crate::error::{Error, Result};
use crate::os::spawn;

/// One more client puts out the oldest, so slow ones cannot keep a scraper away.
const MOST_CLIENTS: usize = 16;
const LONGEST_REQUEST: u64 = 16 << 10;
const CLIENT_SILENCE: Duration = Duration::from_secs(10);
/// How long the lanes and the coordinator have to answer.
const PATIENCE: Duration = Duration::from_secs(2);

/// Dropping it closes the listener, and every connection.
pub(crate) struct Exporter {
    listener: Arc<TcpListener>,
    closing: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Exporter {
    pub fn start(listener: TcpListener, window: StatusSource) -> Result<Exporter> {
        let address = listener.local_addr().map_err(|error| Error::io("serve metrics", error))?;
        tracing::info!("metrics are at http://{address}/metrics");
        let (listener, closing) = (Arc::new(listener), Arc::<AtomicBool>::default());
        let shared = (listener.clone(), closing.clone());
        let thread = spawn("metrics", move || accept(&shared.0, &shared.1, &window))?;
        Ok(Exporter { listener, closing, thread: Some(thread) })
    }
}

impl Drop for Exporter {
    fn drop(&mut self) {
        self.closing.store(true, Relaxed);
        // This ends the `accept`, and frees the port even if a forked child has the listener too.
        rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both).ok();
        self.thread.take().map(JoinHandle::join);
    }
}

fn accept(listener: &TcpListener, closing: &AtomicBool, window: &StatusSource) {
    let mut clients = VecDeque::<Weak<TcpStream>>::new();
    let put_out = |client: Weak<TcpStream>| {
        client.upgrade().inspect(|socket| _ = socket.shutdown(Shutdown::Both));
    };
    while !closing.load(Relaxed) {
        let Ok((socket, _)) = listener.accept() else {
            std::thread::sleep(Duration::from_millis(20));
            continue;
        };
        clients.retain(|client| client.strong_count() > 0);
        clients.drain(..clients.len().saturating_sub(MOST_CLIENTS - 1)).for_each(put_out);
        let (socket, window) = (Arc::new(socket), window.clone());
        clients.push_back(Arc::downgrade(&socket));
        spawn("scrape", move || respond(&socket, &window)).ok();
    }
    clients.into_iter().for_each(put_out);
}

fn respond(mut socket: &TcpStream, window: &StatusSource) -> io::Result<()> {
    socket.set_read_timeout(Some(CLIENT_SILENCE))?;
    socket.set_write_timeout(Some(CLIENT_SILENCE))?;
    let mut lines = BufReader::new(socket.take(LONGEST_REQUEST)).split(b'\n');
    let mut next = || lines.next().unwrap_or(Err(io::ErrorKind::UnexpectedEof.into()));
    let request = next()?;
    // Closing with headers unread would reset the connection, and lose the answer.
    while !next()?.trim_ascii().is_empty() {}
    let words: Vec<_> = request.split(|byte| b" ?".contains(byte)).take(2).collect();
    let (status, body) = match words[..] {
        [b"GET", b"/metrics"] => {
            let job = window.roll(PATIENCE).ok().map(|roll| roll.report);
            ("200 OK", metrics::encode(job.as_ref(), &window.samples(PATIENCE)))
        }
        _ => ("404 Not Found", "GET /metrics is all that there is\n".to_owned()),
    };
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {}\r\nConnection: close\r\n\r\n",
        body.len()
    );
    socket.write_all((head + &body).as_bytes())
}
