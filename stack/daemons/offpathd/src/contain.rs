//! `offpathd contain`: the containers of cold and warm starts, for any program.

use std::ffi::OsString;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use offpath_container::{View, needs};

#[derive(Args)]
pub struct Options {
    /// An unpacked image to be the root, in place of this machine's system
    #[arg(long, value_name = "DIR", value_parser = directory)]
    root: Option<PathBuf>,
    /// A directory that stays writable
    #[arg(long, value_name = "DIR", value_parser = directory)]
    volume: Vec<PathBuf>,
    /// A character device that the container may open
    #[arg(long, value_name = "FILE", value_parser = device)]
    device: Vec<PathBuf>,
    /// Run nothing, but keep a container until SIGINT or SIGTERM, with its state in this new folder
    #[arg(long, value_name = "DIR", conflicts_with = "words")]
    hold: Option<PathBuf>,
    /// Run the program in the container that is held there
    #[arg(long, value_name = "DIR", conflicts_with_all = ["root", "volume", "device", "hold"])]
    enter: Option<PathBuf>,
    /// The program and its arguments
    #[arg(last = true, required_unless_present = "hold")]
    words: Vec<OsString>,
}

fn directory(text: &str) -> Result<PathBuf, String> {
    let path = std::fs::canonicalize(text).map_err(|error| error.to_string())?;
    if path.is_dir() { Ok(path) } else { Err("not a directory".into()) }
}

fn device(text: &str) -> Result<PathBuf, String> {
    let path = std::fs::canonicalize(text).map_err(|error| error.to_string())?;
    let is_device = path.metadata().is_ok_and(|it| it.file_type().is_char_device());
    if is_device { Ok(path) } else { Err("not a character device".into()) }
}

impl Options {
    /// Returns the exit code, as a shell would give it.
    pub fn run(self) -> Result<i32> {
        let Self { root: image, volume: volumes, device: devices, hold, enter, words } = self;
        let mut view = View { image, volumes, devices, ..View::default() };
        if view.image.is_none() {
            view.needed =
                needs::of(&words, &std::env::current_dir()?, |name| std::env::var_os(name));
        }
        let status = match (hold, enter) {
            (Some(folder), _) => {
                let announce = || println!("offpath: holding a container");
                return offpath_container::hold(&folder, &view, announce).map(|()| 0);
            }
            (_, Some(folder)) => offpath_container::enter(&folder, &words)?,
            _ => offpath_container::run(&words, &view)?,
        };
        Ok(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)))
    }
}
