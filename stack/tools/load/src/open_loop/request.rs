//! The request that is sent every time. No option can end its line or change its framing.

use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use super::read_file;

#[derive(clap::Args)]
#[group(id = "request")]
pub struct Options {
    #[arg(long, default_value = "/", value_parser = path)]
    path: String,
    #[arg(long, default_value = "GET", value_parser = method)]
    method: String,
    /// As `Name: value`. It may be given many times.
    #[arg(long = "header", short = 'H', value_name = "HEADER", value_parser = header)]
    headers: Vec<(String, String)>,
    #[arg(long, allow_hyphen_values = true)]
    body: Option<String>,
    /// Sends this file's bytes as the body.
    #[arg(long, conflicts_with = "body")]
    body_file: Option<PathBuf>,
}

pub struct Request {
    pub bytes: Vec<u8>,
    /// Its response has no body, whatever the headers say.
    pub is_head: bool,
    /// It tells the server to close the connection.
    pub closes: bool,
}

fn is_token(text: &str) -> bool {
    let is_allowed = |it: char| it.is_ascii_graphic() && !"\"(),/:;<=>?@[\\]{}".contains(it);
    !text.is_empty() && text.chars().all(is_allowed)
}

fn path(text: &str) -> Result<String, &'static str> {
    let is_path = text.starts_with('/') && text.chars().all(|it| it.is_ascii_graphic());
    is_path.then(|| text.into()).ok_or("a path starts with `/` and is percent-encoded")
}

/// Methods are case-sensitive, but nobody means another by `post` than by `POST`.
fn method(text: &str) -> Result<String, &'static str> {
    match text.to_ascii_uppercase() {
        method if !is_token(&method) => Err("a method is one word, such as POST"),
        method if method == "CONNECT" => Err("CONNECT opens a tunnel, which has no response time"),
        method => Ok(method),
    }
}

fn header(text: &str) -> Result<(String, String), &'static str> {
    let parts = text.split_once(':').filter(|(name, _)| is_token(name));
    let (name, value) = parts.ok_or("a header is `Name: value`, and its name is one word")?;
    if value.contains(|it: char| it.is_ascii_control() && it != '\t') {
        return Err("a header's value cannot have a line break or another control character");
    }
    if ["content-length", "transfer-encoding"].iter().any(|it| name.eq_ignore_ascii_case(it)) {
        return Err("the body's length is sent for you; leave this header out");
    }
    Ok((name.into(), value.trim_ascii().into()))
}

impl Options {
    fn values(&self, name: &str) -> impl Iterator<Item = &str> {
        self.headers.iter().filter(move |it| it.0.eq_ignore_ascii_case(name)).map(|it| &*it.1)
    }

    pub fn encode(&self, address: SocketAddr) -> Result<Request> {
        let body = match &self.body_file {
            Some(file) => read_file(file)
                .with_context(|| format!("cannot use the body {}", file.display()))?,
            None => self.body.clone().unwrap_or_default().into(),
        };
        let hosts = self.values("host").count();
        ensure!(hosts <= 1, "a request has only one Host header");
        let mut head = format!("{} {} HTTP/1.1\r\n", self.method, self.path);
        if hosts == 0 {
            head += &format!("Host: {address}\r\n");
        }
        head.extend(self.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")));
        if !body.is_empty() || ["POST", "PUT", "PATCH"].contains(&&*self.method) {
            head += &format!("Content-Length: {}\r\n", body.len());
        }
        let mut options = self.values("connection").flat_map(|value| value.split(','));
        Ok(Request {
            bytes: [head.as_bytes(), b"\r\n", &body].concat(),
            is_head: self.method == "HEAD",
            closes: options.any(|option| option.trim().eq_ignore_ascii_case("close")),
        })
    }
}
