//! What a daemon's successor must know of a half, in a file each. A change to the namespace is
//! recorded before it is made, so that it can be undone whenever the daemon dies.

use std::collections::BTreeMap;
use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::admin_socket::Join;
use crate::values::Pair;
use crate::wiring::{Proposal, Wiring};

const EXTENSION: &str = "half";

#[derive(PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    Apart,
    /// Some of a wiring's device, routes and rules may be there.
    Changing,
    Bonded(Box<Wiring>),
}

#[derive(Serialize, Deserialize)]
pub struct Record {
    pub join: Join,
    /// The namespace's, since its path may come to mean another.
    pub cookie: u64,
    pub proposal: Proposal,
    /// Of a pod's DPU half: the node's addresses, which alone may reach the half's own.
    pub probers: Option<Vec<IpAddr>>,
    pub stage: Stage,
    /// The sysctls that have been changed, as they were.
    pub originals: BTreeMap<String, String>,
}

pub fn file(folder: &Path, pair: &Pair) -> PathBuf {
    folder.join(format!("{pair}.{EXTENSION}"))
}

pub fn files(folder: &Path) -> Result<Vec<PathBuf>> {
    let paths = fs::read_dir(folder)?.filter_map(|entry| Some(entry.ok()?.path()));
    Ok(paths.filter(|it| it.extension().is_some_and(|it| it == EXTENSION)).collect())
}

impl Record {
    pub fn load(file: &Path) -> Result<Self> {
        Ok(serde_json::from_slice(&fs::read(file)?)?)
    }

    pub fn save(&self, file: &Path) -> Result<()> {
        let partial = file.with_extension("partial");
        fs::write(&partial, serde_json::to_vec(self)?)
            .and_then(|()| fs::rename(&partial, file))
            .with_context(|| format!("cannot write {}", file.display()))
    }
}
