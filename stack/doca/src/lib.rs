//! Safe wrappers for NVIDIA's DOCA SDK, which drives a BlueField.
//!
//! They compile against the SDK's headers and have never run; docs/doca.md says what was checked.
//!
//! DOCA's objects are not thread-safe, so no type that holds one is `Send`. Each keeps alive what it was made
//! from, which gives the order of destruction that DOCA demands. Callbacks only record what
//! happened; the owner acts on it after [`Progress::poll`].
#![cfg_attr(feature = "sdk", allow(unsafe_code))]

#[cfg(feature = "sdk")]
#[macro_use]
mod sys;

pub mod choice;
#[cfg(feature = "sdk")]
pub mod comch;
#[cfg(feature = "sdk")]
mod context;
#[cfg(feature = "sdk")]
mod device;
#[cfg(feature = "sdk")]
pub mod dma;
#[cfg(feature = "sdk")]
mod memory;
#[cfg(feature = "sdk")]
mod progress;
#[cfg(feature = "sdk")]
pub mod rdma;
pub mod stream;

use std::io;

#[cfg(feature = "sdk")]
pub use {
    device::Device,
    memory::{Memory, Range},
    progress::Progress,
};

/// The error for `what` in a build without the SDK.
pub fn not_built(what: &str) -> io::Error {
    let cure = "install the DOCA SDK and run `cargo build --release --features offpathd/doca`";
    io::Error::new(
        io::ErrorKind::Unsupported,
        format!("{what} needs DOCA, which this program was built without; {cure} (docs/doca.md)"),
    )
}

/// Whether this build and this machine can use DOCA at all.
pub fn probe() -> io::Result<()> {
    #[cfg(feature = "sdk")]
    return Device::open(choice::Wanted::Any, &[]).map(drop);
    #[cfg(not(feature = "sdk"))]
    Err(not_built("a BlueField"))
}
