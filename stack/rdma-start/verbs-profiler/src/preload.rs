//! Starts programs under the preload library.

use std::env;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::BadInput;

const LIBRARY: &str = "liboffpath_verbs_preload.so";

/// Other preloaded libraries stay.
pub fn command(command: &[OsString]) -> Result<Command> {
    let program = env::current_exe()?;
    let folder = program.parent().context("this program is in no folder")?;
    let places = [folder.join(LIBRARY), folder.with_file_name("lib").join(LIBRARY)];
    let found = places.into_iter().find(|path| path.is_file());
    let path = found.with_context(|| format!("{LIBRARY} is not beside {}", program.display()))?;
    let is_separator = |byte: &u8| b": ".contains(byte);
    ensure!(
        !path.as_os_str().as_bytes().iter().any(is_separator),
        "LD_PRELOAD cannot name {}; move it to a path with no space or colon",
        path.display()
    );
    let earlier = env::var_os("LD_PRELOAD").unwrap_or_default();
    let mut preloads = path.into_os_string();
    for other in earlier.as_bytes().split(is_separator) {
        if !other.is_empty() && !other.ends_with(LIBRARY.as_bytes()) {
            preloads.extend([":".as_ref(), std::ffi::OsStr::from_bytes(other)]);
        }
    }
    let mut program = Command::new(&command[0]);
    program.args(&command[1..]).env("LD_PRELOAD", preloads);
    Ok(program)
}

pub fn cannot_run(command: &[OsString], error: std::io::Error) -> anyhow::Error {
    BadInput(format!("cannot run {}: {error}", command[0].display())).into()
}
