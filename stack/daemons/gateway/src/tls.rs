//! TLS as a filter between a socket and its session. Like HTTP, it does no IO of its own.

use std::io::{self, BufRead, Read, Write};
use std::sync::Arc;

use rustls::{ServerConfig, ServerConnection};

/// The most that one record holds.
const RECORD: usize = 16 << 10;

/// How a client's stream stands after some of its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stream {
    Open,
    /// The client will send no more.
    Ended,
    /// It began with what looks like an HTTP request.
    Plain,
    Failed,
}

pub(crate) struct Tls {
    connection: ServerConnection,
    has_begun: bool,
}

/// A source that has nothing yet.
struct Pending;

impl Read for Pending {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(io::ErrorKind::WouldBlock.into())
    }
}

impl Tls {
    pub fn new(config: &Arc<ServerConfig>) -> Box<Self> {
        let mut connection =
            ServerConnection::new(config.clone()).expect("the fragment size is the default");
        // Each record is taken out as soon as it is made.
        connection.set_buffer_limit(None);
        Box::new(Self { connection, has_begun: false })
    }

    /// Appends what `bytes` decrypt to to `plain`, and what they call for in reply to `sealed`.
    pub fn open(&mut self, mut bytes: &[u8], plain: &mut Vec<u8>, sealed: &mut Vec<u8>) -> Stream {
        let is_first = !std::mem::replace(&mut self.has_begun, true);
        if is_first && bytes.first().is_some_and(u8::is_ascii_uppercase) {
            return Stream::Plain;
        }
        let mut stream = Stream::Open;
        while stream == Stream::Open && !bytes.is_empty() {
            let read = self.connection.read_tls(&mut bytes);
            stream = match self.connection.process_new_packets() {
                Ok(state) if state.peer_has_closed() => Stream::Ended,
                Ok(_) if read.is_ok() => Stream::Open,
                _ => Stream::Failed,
            };
            let mut reader = self.connection.reader();
            while let Ok(chunk @ [_, ..]) = reader.fill_buf() {
                let len = chunk.len();
                plain.extend(chunk);
                reader.consume(len);
            }
        }
        // rustls shrinks its buffer only when it next reads. An idle client that had once sent a
        // full record would keep room for one.
        let _ = self.connection.read_tls(&mut Pending);
        self.take_records(sealed);
        stream
    }

    /// Appends the records of `head` and then `body` to `sealed`. Small ones share a record.
    pub fn seal(&mut self, head: &mut Vec<u8>, body: &[u8], sealed: &mut Vec<u8>) {
        let (first, rest) = body.split_at(body.len().min(RECORD.saturating_sub(head.len())));
        head.extend(first);
        for part in [&head[..]].into_iter().chain(rest.chunks(RECORD)) {
            // It fails only after the connection has, which the next read will report.
            let _ = self.connection.writer().write_all(part);
            self.take_records(sealed);
        }
    }

    /// Appends the alert that tells the client that nothing has been cut off.
    pub fn finish(&mut self, sealed: &mut Vec<u8>) {
        if self.has_begun {
            self.connection.send_close_notify();
            self.take_records(sealed);
        }
    }

    fn take_records(&mut self, sealed: &mut Vec<u8>) {
        while self.connection.write_tls(sealed).is_ok_and(|count| count > 0) {}
    }
}
