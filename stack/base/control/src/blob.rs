//! JSON that may be too long for a control message, and travels as an attached file instead.

use std::fs::File;
use std::io::{self, BufReader, Seek};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::attach::only_fd;

pub fn pack(value: &impl Serialize) -> io::Result<OwnedFd> {
    let text = serde_json::to_vec(value)?;
    let file = File::from(offpath_os::shm::create("offpath-blob", text.len())?);
    file.write_all_at(&text, 0)?;
    Ok(file.into())
}

pub fn open<T: DeserializeOwned>(fds: Vec<OwnedFd>) -> io::Result<T> {
    let mut file = File::from(only_fd(fds)?);
    // A kept blob shares its position with whoever read it last.
    file.rewind()?;
    Ok(serde_json::from_reader(BufReader::new(file))?)
}
