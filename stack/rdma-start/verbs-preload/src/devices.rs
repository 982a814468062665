//! Spares `ibv_get_device_list` its search for providers.
//!
//! libibverbs first offers its devices to the providers that are loaded already. Only if one is
//! left over does it read its settings and load every provider that they name, in internal
//! functions. So loading the right ones beforehand skips all that, and loading the wrong ones
//! changes nothing.

use std::ffi::{CStr, CString, c_char, c_void};
use std::os::unix::ffi::OsStrExt;

use offpath_verbs_cache::{Host, digest};

use crate::{call, real, session};

/// With any of these, libibverbs looks elsewhere than the cache knows of.
const OVERRIDES: [&str; 3] = ["RDMAV_DRIVERS", "IBV_DRIVERS", "SYSFS_PATH"];

/// `struct ibv_device`, and the first field of the `struct verbs_device` that holds it.
#[repr(C)]
pub struct Device {
    _kind: [usize; 3],
    name: [c_char; 64],
    _paths: [c_char; 64 + 256 + 256],
    /// Points into the provider. It is private, so it is only ever given to `dladdr`.
    operations: *const c_void,
}

fn is_overridden() -> bool {
    OVERRIDES.iter().any(|name| std::env::var_os(name).is_some())
}

pub fn load_providers() {
    session::if_open(|session| session.review(Host::now(session.library())));
    if is_overridden() {
        return;
    }
    for provider in session::with(|session| session.providers()).unwrap_or_default() {
        let path = CString::new(provider.as_os_str().as_bytes()).unwrap_or_default();
        // SAFETY: the path is a C string, and libibverbs would load this provider in the same way.
        if unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW) }.is_null() {
            session::abandon();
            return;
        }
        call::with(|call| call.record.cached.push(provider.display().to_string()));
    }
}

/// Learns the providers of a list, and returns a digest of its names.
///
/// # Safety
/// `list` is from `ibv_get_device_list`, and has not been freed.
pub unsafe fn examine(list: *const *const Device) -> u64 {
    // SAFETY: the list ends in a null pointer.
    let devices: Vec<_> = (0..).map_while(|at| unsafe { (*list.add(at)).as_ref() }).collect();
    let settings = call::with(|call| std::mem::take(&mut call.settings)).unwrap_or_default();
    if !settings.is_empty() && !is_overridden() {
        let loaded: Vec<_> = devices.iter().filter_map(|it| real::file_of(it.operations)).collect();
        session::if_open(|session| session.learn_providers(&loaded, &settings));
    }
    // SAFETY: a device's name is a C string.
    let names = devices.iter().map(|it| unsafe { CStr::from_ptr(it.name.as_ptr()) });
    digest(&names.map(CStr::to_bytes_with_nul).collect::<Vec<_>>().concat())
}
