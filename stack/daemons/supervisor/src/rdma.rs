//! Direct queue pairs, which bypass the engine's isolation and so are a tenant's opt-in.

use std::env;
use std::ffi::OsString;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use offpath_manifest::{Function, Plan};
use offpath_verbs_cache::{FOLDER_VARIABLE, Folder};
use offpath_wire::TenantId;

use crate::sandbox::deferred;

const START_VARIABLE: &str = "OFFPATH_START";
const SETTINGS_VARIABLE: &str = "OFFPATH_RDMA";
const CACHE_LIBRARY: &str = "liboffpath_verbs_preload.so";

pub(crate) fn devices() -> Vec<PathBuf> {
    let entries = Path::new("/dev/infiniband").read_dir().into_iter().flatten().flatten();
    let devices = entries.filter(|it| it.file_type().is_ok_and(|kind| kind.is_char_device()));
    devices.map(|it| it.path()).collect()
}

/// Whether a tenant's functions get the devices. Comch reaches the engine through them.
pub(crate) fn is_allowed(plan: &Plan, tenant: TenantId) -> bool {
    let may_choose_comch = || plan.network.leaves_channel_open() && offpath_doca::load().is_ok();
    plan.tenant(tenant).direct_rdma || plan.network.channel.is_comch() || may_choose_comch()
}

/// The devices that a tenant's functions may not open, even outside a container. An app in which
/// no tenant opts in leaves them to their permissions.
pub(crate) fn barred(plan: &Plan, tenant: TenantId) -> Vec<PathBuf> {
    let is_ruled = plan.tenants.iter().any(|it| it.direct_rdma);
    if is_ruled && !is_allowed(plan, tenant) { devices() } else { Vec::new() }
}

/// Tells a handler's INIT how to run and what to connect, and gives it the cache if that is built.
pub(crate) fn equip(command: &mut Command, spec: &Function) -> Result<()> {
    command.env_remove(START_VARIABLE).env_remove(SETTINGS_VARIABLE);
    if spec.handler.is_some() {
        command.env(START_VARIABLE, spec.start.to_string());
    }
    let Some(rdma) = &spec.rdma else { return Ok(()) };
    command.env(SETTINGS_VARIABLE, serde_json::to_string(rdma)?);
    let beside = env::current_exe()?.with_file_name("");
    let mut places = ["", "../lib"].into_iter().map(|it| beside.join(it).join(CACHE_LIBRARY));
    if let Some((library, Folder(folder))) =
        places.find(|it| it.is_file()).zip(Folder::from_environment())
    {
        let mut preloads = OsString::from(library);
        if let Some(own) = spec.env.get("LD_PRELOAD") {
            preloads.push(format!(":{own}"));
        }
        // In a container without root the user seems to be root, whose default is another folder.
        command.env(deferred("LD_PRELOAD"), preloads).env(FOLDER_VARIABLE, folder);
    }
    Ok(())
}
