//! Gives rdma-core the keys to memory that DOCA has imported from the host.

use std::io;
use std::sync::Arc;

use offpath_verbs::{Foreign, Port};

use crate::choice::{Job, Wanted};
use crate::{Device, Memory};

/// It alone holds these objects, and does nothing but drop them.
struct Held {
    _memories: Vec<Memory>,
    _device: Device,
}

// SAFETY: DOCA's objects may change threads, and no clone of these is left behind.
unsafe impl Send for Held {}
// SAFETY: a reference to it gives access to nothing.
unsafe impl Sync for Held {}

/// Imports each export, which must have that many bytes. The keys are for the device returned.
pub fn import(
    port: &Port,
    exports: &[(&[u8], usize)],
) -> io::Result<(Arc<offpath_verbs::Device>, Vec<Foreign>)> {
    let device = Device::open(Wanted::Named(&port.device), &[Job::Import])?;
    // SAFETY: the device is open.
    let domain = unsafe { get!(doca_rdma_bridge_get_dev_pd(device.raw()))? };
    let (mut memories, mut keys) = (Vec::new(), Vec::new());
    for (export, needed) in exports {
        let memory = Memory::import(&device, export, *needed)?;
        // SAFETY: the map is live, and on the device that has this protection domain.
        let key = unsafe { get!(doca_rdma_bridge_get_mmap_mkey_from_pd(memory.raw(), domain))? };
        keys.push(Foreign::new(memory.address(), key, ()));
        memories.push(memory);
    }
    let held = Held { _memories: memories, _device: device };
    // SAFETY: the protection domain lives until DOCA's device is closed.
    Ok((unsafe { offpath_verbs::Device::on_domain(port.clone(), domain.cast(), held)? }, keys))
}
