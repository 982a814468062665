//! What the host's cache holds, or why it is not used.

use std::collections::BTreeMap;

use anyhow::Result;
use offpath_verbs_cache::{Folder, Host, Read, SIGHTINGS, Unusable};
use serde::Serialize;

#[derive(Default, Serialize)]
struct Status {
    file: String,
    state: &'static str,
    reason: Option<String>,
    devices: Vec<String>,
    providers: Vec<String>,
    reads: BTreeMap<String, String>,
}

fn describe_read(read: &Read) -> String {
    match (read.trusted(), read) {
        (Some(Some(bytes)), _) => format!("cached, {} bytes", bytes.len()),
        (Some(None), _) => "cached, absent".into(),
        (None, Read::Same { sightings, .. }) => format!("seen by {sightings} of {SIGHTINGS}"),
        (None, Read::Varies) => "varies".into(),
    }
}

fn examine(folder: &Folder) -> Status {
    let file = folder.file().display().to_string();
    match folder.load().and_then(|it| it.check(&Host::now(&it.host.library)).map(|()| it)) {
        Ok(cache) => Status {
            file,
            state: "valid",
            reason: None,
            providers: cache.providers.into_iter().map(|it| it.file).collect(),
            reads: cache.reads.iter().map(|(path, it)| (path.clone(), describe_read(it))).collect(),
            devices: cache.host.devices,
        },
        Err(problem) => {
            let state = match problem {
                Unusable::Missing => "missing",
                Unusable::Unreadable(_) => "unreadable",
                Unusable::Foreign => "foreign",
                Unusable::Corrupt => "corrupt",
                Unusable::Stale(_) => "stale",
            };
            Status { file, state, reason: Some(problem.to_string()), ..Status::default() }
        }
    }
}

pub fn describe(folder: &Folder, as_json: bool) -> Result<String> {
    let status = examine(folder);
    if as_json {
        return Ok(serde_json::to_string_pretty(&status)? + "\n");
    }
    let Status { file, reason, devices, providers, reads, .. } = status;
    if let Some(reason) = reason {
        return Ok(format!(
            "{file} is not used, as {reason}. `offpath verbs profile` builds it.\n"
        ));
    }
    let list = |names: Vec<String>| if names.is_empty() { "none".into() } else { names.join(", ") };
    let (devices, providers) = (list(devices), list(providers));
    let reads: String = reads.iter().map(|(path, state)| format!("{path}: {state}\n")).collect();
    Ok(format!("{file} is valid.\ndevices: {devices}\nproviders: {providers}\n{reads}"))
}
