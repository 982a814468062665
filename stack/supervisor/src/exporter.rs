//! Serves `/metrics`. It has threads of its own, and asks the desk like any other client, so that
//! no scraper can hold up a restart.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, thread};

use anyhow::Result;

use crate::{desk, roster};

const PATIENCE: Duration = Duration::from_secs(2);
const MAX_HEAD: u64 = 8 << 10;
/// Scrapers at once. More are turned away.
const MAX_CLIENTS: usize = 16;

pub struct Options {
    pub listen: String,
    /// A file for Prometheus's file-based discovery, and the `app` label in it.
    pub announce: Option<(PathBuf, String)>,
}

/// Withdraws its announcement when it is dropped.
pub(crate) struct Exporter {
    pub url: String,
    announcement: Option<PathBuf>,
}

fn answer(mut client: &TcpStream, state_directory: &Path) -> io::Result<()> {
    client.set_read_timeout(Some(PATIENCE))?;
    client.set_write_timeout(Some(PATIENCE))?;
    let lines = BufReader::new(client.take(MAX_HEAD)).lines();
    let head = lines.take_while(|line| !line.as_ref().is_ok_and(String::is_empty));
    let head = head.collect::<io::Result<Vec<_>>>()?;
    let mut words = head.first().map_or("", String::as_str).split([' ', '?']);
    let (method, path) = (words.next(), words.next());
    let (status, body) = match (method, path) {
        (Some("GET" | "HEAD"), Some("/metrics")) => match desk::metrics(state_directory) {
            Ok(page) => ("200 OK", page),
            Err(error) => ("503 Service Unavailable", format!("{error:#}\n")),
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

fn serve(listener: &TcpListener, state_directory: Arc<Path>) {
    for client in listener.incoming() {
        match client {
            // Each thread holds one reference.
            Ok(_) if Arc::strong_count(&state_directory) > MAX_CLIENTS => {}
            Ok(client) => {
                let folder = state_directory.clone();
                let _ = thread::Builder::new().spawn(move || answer(&client, &folder));
            }
            Err(_) => thread::sleep(PATIENCE / 20),
        }
    }
}

impl Exporter {
    pub fn start(options: &Options, state_directory: &Path) -> Result<Self> {
        let (address, listener) =
            roster::listen_on_tcp(&options.listen, "choose another with OFFPATH_METRICS")?;
        let (listener, state_directory) = (listener.into(), state_directory.into());
        thread::spawn(move || serve(&listener, state_directory));
        // An app is worth more than its place on a dashboard.
        let announcement = options.announce.as_ref().and_then(|(file, app)| {
            let group = serde_json::json!([{ "targets": [address], "labels": { "app": app } }]);
            let partial = file.with_extension("partial");
            fs::write(&partial, group.to_string())
                .and_then(|()| fs::rename(&partial, file))
                .ok()?;
            Some(file.clone())
        });
        Ok(Self { url: format!("http://{address}/metrics"), announcement })
    }
}

impl Drop for Exporter {
    fn drop(&mut self) {
        self.announcement.iter().for_each(|file| drop(fs::remove_file(file)));
    }
}
