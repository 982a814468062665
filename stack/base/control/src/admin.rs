//! The protocol of a daemon's admin socket: one request and one answer on a new connection.
//!
//! A status can be longer than a message, so an answer's value travels as a [`blob`].

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::time::Duration;

use offpath_os::socket::Connection;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::blob;

#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
pub enum Failure {
    /// The request was wrong, and nothing has changed.
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    Failed(String),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

/// The client's side. `daemon` names it in an error.
pub fn ask<T: DeserializeOwned>(
    daemon: &str,
    connection: &Connection,
    request: &impl Serialize,
    timeout: Duration,
) -> Result<T, Failure> {
    connection.set_timeout(timeout)?;
    // If we are refused unheard, the connection is reset ahead of the answer.
    let _ = connection.send(request, &[]);
    let answer = match connection.recv::<Result<(), Failure>>() {
        Err(error) if error.kind() == ErrorKind::ConnectionReset => connection.recv(),
        answer => answer,
    };
    let silent = |error| Failure::Failed(format!("{daemon} does not answer: {error}"));
    let (outcome, fds) = answer.map_err(silent)?;
    outcome.and_then(|()| Ok(blob::open(fds)?))
}

/// The daemon's side. It hears only its own user and root, and of those whom `admit` lets in.
pub fn answer<R: DeserializeOwned, T: Serialize>(
    client: &Connection,
    timeout: Duration,
    admit: impl FnOnce() -> Result<(), Failure>,
    handle: impl FnOnce(R) -> Result<T, Failure>,
) {
    let outcome = (|| {
        if ![0, rustix::process::geteuid().as_raw()].contains(&client.peer_user()?) {
            return Err(Failure::Refused("it belongs to another user".into()));
        }
        admit()?;
        client.set_timeout(timeout)?;
        Ok(blob::pack(&handle(client.recv()?.0)?)?)
    })();
    let _ = match outcome {
        Ok(blob) => client.try_send(&Ok::<_, Failure>(()), &[blob.as_fd()]),
        Err(failure) => client.try_send(&Err::<(), _>(failure), &[]),
    };
}
