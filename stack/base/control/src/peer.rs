//! How two daemons that share the cluster key reach and trust each other.

use std::collections::HashSet;
use std::io;
use std::ops::ControlFlow;
use std::thread;
use std::time::Duration;

use offpath_os::socket::Connection;
use serde::{Deserialize, Serialize};

use crate::ClusterKey;

const FIRST_RETRY: Duration = Duration::from_millis(10);
const LAST_RETRY: Duration = Duration::from_millis(500);

#[derive(Serialize, Deserialize)]
struct Hello {
    version: u32,
    nonce: [u8; 16],
}

/// Each proves the key to the other, and what follows is encrypted. `names` are ours and theirs,
/// and must differ, so that neither can hand a proof back. `timeout` stays on the connection.
pub fn authenticate(
    connection: &Connection,
    key: &ClusterKey,
    version: u32,
    names: [&str; 2],
    timeout: Duration,
) -> io::Result<()> {
    connection.set_timeout(timeout)?;
    let ours = Hello { version, nonce: offpath_os::random() };
    connection.send(&ours, &[])?;
    let theirs: Hello = connection.recv()?.0;
    if theirs.version != version {
        return Err(io::Error::other("it is of another version; run the same on both sides"));
    }
    connection.send(&key.prove(names[0], &[ours.nonce, theirs.nonce].concat()), &[])?;
    if !key.verify(names[1], &[theirs.nonce, ours.nonce].concat(), &connection.recv()?.0) {
        return Err(io::Error::other("it has another cluster key; give every node the same one"));
    }
    if connection.is_remote() {
        let from = |name, nonces: [[u8; 16]; 2]| {
            key.prove(&format!("messages of {name}"), nonces.as_flattened()).0
        };
        connection.encrypt(
            from(names[0], [ours.nonce, theirs.nonce]),
            from(names[1], [theirs.nonce, ours.nonce]),
        );
    }
    Ok(())
}

/// Repeats `attempt` until it breaks, with a pause that grows while it fails.
pub fn redial(peer: &str, mut attempt: impl FnMut() -> io::Result<ControlFlow<()>>) {
    let (mut pause, mut reported) = (FIRST_RETRY, HashSet::new());
    loop {
        match attempt() {
            Ok(ControlFlow::Break(())) => return,
            Ok(ControlFlow::Continue(())) => (pause, reported) = (FIRST_RETRY, HashSet::new()),
            Err(error) => {
                let cause = match error.kind() {
                    io::ErrorKind::WouldBlock => "it does not answer; it may be starting".into(),
                    _ => error.to_string(),
                };
                // A peer that is restarting is no news, so speak only once it has taken a while.
                if pause == LAST_RETRY && reported.insert(cause.clone()) {
                    tracing::warn!("still trying to reach {peer}: {cause}");
                }
            }
        }
        thread::sleep(pause);
        pause = LAST_RETRY.min(pause * 2);
    }
}
