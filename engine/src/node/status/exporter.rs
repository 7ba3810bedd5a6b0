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

/// One more client disconnects the oldest, so slow ones cannot keep a scraper away.
const MOST_CLIENTS: usize = 16;
const LONGEST_REQUEST: u64 = 16 << 10;
const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(20);
/// How long the lanes and the coordinator have to answer.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);

/// Dropping it closes the listener, and every connection.
pub(in crate::node) struct Exporter {
    listener: Arc<TcpListener>,
    closing: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Exporter {
    pub fn start(listener: TcpListener, source: StatusSource) -> Result<Exporter> {
        let address = listener.local_addr().map_err(|error| Error::io("serve metrics", error))?;
        tracing::info!("metrics are at http://{address}/metrics");
        let listener = Arc::new(listener);
        let closing = Arc::new(AtomicBool::new(false));
        let thread = spawn("metrics", {
            let listener = listener.clone();
            let closing = closing.clone();
            move || accept(&listener, &closing, &source)
        })?;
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

fn accept(listener: &TcpListener, closing: &AtomicBool, source: &StatusSource) {
    let mut clients = VecDeque::<Weak<TcpStream>>::new();
    let disconnect = |client: Weak<TcpStream>| {
        if let Some(socket) = client.upgrade() {
            socket.shutdown(Shutdown::Both).ok();
        }
    };
    while !closing.load(Relaxed) {
        let Ok((socket, _)) = listener.accept() else {
            std::thread::sleep(PAUSE_AFTER_ERROR);
            continue;
        };
        clients.retain(|client| client.strong_count() > 0);
        while clients.len() >= MOST_CLIENTS
            && let Some(oldest) = clients.pop_front()
        {
            disconnect(oldest);
        }
        let socket = Arc::new(socket);
        let source = source.clone();
        clients.push_back(Arc::downgrade(&socket));
        spawn("scrape", move || respond(&socket, &source)).ok();
    }
    for client in clients {
        disconnect(client);
    }
}

fn respond(mut socket: &TcpStream, source: &StatusSource) -> io::Result<()> {
    socket.set_read_timeout(Some(CLIENT_TIMEOUT))?;
    socket.set_write_timeout(Some(CLIENT_TIMEOUT))?;
    let mut lines = BufReader::new(socket.take(LONGEST_REQUEST)).split(b'\n');
    let mut next = || lines.next().unwrap_or(Err(io::ErrorKind::UnexpectedEof.into()));
    let request = next()?;
    // Closing with headers unread would reset the connection, and lose the answer.
    while !next()?.trim_ascii().is_empty() {}
    let words: Vec<_> = request.split(|byte| b" ?".contains(byte)).take(2).collect();
    let (status, body) = match words[..] {
        [b"GET", b"/metrics"] => {
            let job = source.snapshot(ANSWER_TIMEOUT).ok().map(|snapshot| snapshot.report);
            ("200 OK", metrics::encode(job.as_ref(), &source.samples(ANSWER_TIMEOUT)))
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
