//! Answers `GET /metrics`.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

const TIME_LIMIT: Duration = Duration::from_secs(2);
const MAX_HEAD: u64 = 8 << 10;
/// Scrapers at once. More are turned away.
const MAX_CLIENTS: usize = 16;

fn answer(
    mut client: &TcpStream,
    admits: impl Fn(&TcpStream) -> bool,
    page: impl Fn() -> Result<String, String>,
) -> io::Result<()> {
    client.set_read_timeout(Some(TIME_LIMIT))?;
    client.set_write_timeout(Some(TIME_LIMIT))?;
    let lines = BufReader::new(client.take(MAX_HEAD)).lines();
    let head = lines.take_while(|line| !line.as_ref().is_ok_and(String::is_empty));
    let head = head.collect::<io::Result<Vec<_>>>()?;
    let mut words = head.first().map_or("", String::as_str).split([' ', '?']);
    let (method, path) = (words.next(), words.next());
    let (status, body) = match (method, path) {
        _ if !admits(client) => ("403 Forbidden", "this client may not read the metrics\n".into()),
        (Some("GET" | "HEAD"), Some("/metrics")) => match page() {
            Ok(page) => ("200 OK", page),
            Err(reason) => ("503 Service Unavailable", reason + "\n"),
        },
        _ => ("404 Not Found", "there is only GET /metrics\n".into()),
    };
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {}\r\nConnection: close\r\n\r\n",
        body.len()
    );
    client.write_all((head + if method == Some("HEAD") { "" } else { &body }).as_bytes())
}

/// Never returns. Each scraper gets a thread, which calls `page` for the text or for why there is
/// none.
pub fn serve(
    listener: &TcpListener,
    page: impl Fn() -> Result<String, String> + Send + Sync + 'static,
) {
    serve_those(listener, |_| true, page);
}

/// The same, for the clients that `admits` picks.
pub fn serve_those(
    listener: &TcpListener,
    admits: impl Fn(&TcpStream) -> bool + Copy + Send + 'static,
    page: impl Fn() -> Result<String, String> + Send + Sync + 'static,
) {
    let page = Arc::new(page);
    for client in listener.incoming() {
        match client {
            // Each thread holds one reference.
            Ok(_) if Arc::strong_count(&page) > MAX_CLIENTS => {}
            Ok(client) => {
                let page = page.clone();
                let _ = thread::Builder::new().spawn(move || answer(&client, admits, &*page));
            }
            Err(_) => thread::sleep(TIME_LIMIT / 20),
        }
    }
}
