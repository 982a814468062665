//! How a daemon on a host and its like on the DPU come to trust each other.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::time::Duration;

use offpath_os::socket::Connection;
use serde::{Deserialize, Serialize};

use crate::ClusterKey;

const MAX_KEY_FILE: u64 = 4096;

#[derive(Serialize, Deserialize)]
struct Hello {
    version: u32,
    nonce: [u8; 16],
}

/// The error names the file, and what is wrong with it.
pub fn read_key(file: &Path) -> Result<ClusterKey, String> {
    let fault = |what| format!("the cluster key in {} {what}", file.display());
    let mut text = String::new();
    let read = File::open(file).and_then(|it| it.take(MAX_KEY_FILE).read_to_string(&mut text));
    read.map_err(|error| fault(format!("cannot be read: {error}")))?;
    text.trim_start_matches('\u{feff}').parse().map_err(|why: &str| fault(why.into()))
}

/// Each proves the key to the other, and what follows is encrypted. `names` are ours and theirs, and must differ, so that neither
/// can hand a proof back. `patience` stays on the connection as its timeout.
pub fn authenticate(
    connection: &Connection,
    key: &ClusterKey,
    version: u32,
    names: [&str; 2],
    patience: Duration,
) -> io::Result<()> {
    connection.set_timeout(patience)?;
    let ours = Hello { version, nonce: offpath_os::random() };
    connection.send(&ours, &[])?;
    let theirs: Hello = connection.recv()?.0;
    if theirs.version != version {
        return Err(io::Error::other("it is of another version; run the same on both sides"));
    }
    connection.send(&key.prove(names[0], &[ours.nonce, theirs.nonce].concat()), &[])?;
    if !key.verify(names[1], &[theirs.nonce, ours.nonce].concat(), &connection.recv()?.0) {
        return Err(io::Error::other("it has another cluster key; give both the same one"));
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
