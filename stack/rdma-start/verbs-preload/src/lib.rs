//! The preload library that caches and traces rdma-core's control plane. `docs/verbs-cache.md`
//! describes it for users.
//!
//! `verbs` stands in for the control-plane verbs, and marks the thread as being in a `call`. Only
//! then do the stand-ins for libc in `files` and `commands` do more than pass their arguments on,
//! so a program's own reads are never cached. The data plane is inline in rdma-core's headers, and
//! never comes here.
#![allow(unsafe_code)]

mod call;
mod commands;
mod devices;
mod files;
mod real;
mod session;
mod trace;
mod verbs;

#[used]
#[unsafe(link_section = ".init_array")]
static START: extern "C" fn() = start;

/// `dlsym` is not safe in a signal handler or after `vfork`, and libc's functions are.
extern "C" fn start() {
    files::resolve();
    commands::resolve();
}
