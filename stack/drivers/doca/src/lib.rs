//! Safe wrappers for NVIDIA's DOCA SDK, which drives a BlueField.
//!
//! They compile against the SDK's headers and have never run; docs/doca.md says what was checked.
//!
//! DOCA's objects are not thread-safe, so no type that holds one is `Send`. Each keeps alive what
//! it was made from, which gives the order of destruction that DOCA demands. Callbacks record what
//! happened, and the owner acts on it after the poll that ran them.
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
mod export;
#[cfg(feature = "sdk")]
mod memory;
#[cfg(feature = "sdk")]
mod progress;
#[cfg(feature = "sdk")]
pub mod rdma;
pub mod stream;

use std::io;

pub use export::Exporter;
pub use offpath_wire::Pci;
#[cfg(feature = "sdk")]
pub use {
    device::Device,
    memory::{Memory, Range},
    progress::Progress,
};

/// The error for `what` in a build without the SDK.
pub fn not_built(what: &str) -> io::Error {
    let cure = "install the DOCA SDK and build with `cargo build --release --features doca`";
    io::Error::new(
        io::ErrorKind::Unsupported,
        format!("{what} needs DOCA, which this program was built without; {cure} (docs/doca.md)"),
    )
}

/// Fails, with cause and cure, unless this build and a wanted device can do `jobs` for `what`.
#[cfg_attr(not(feature = "sdk"), expect(unused_variables))]
pub fn check(what: &str, wanted: choice::Wanted, jobs: &[choice::Job]) -> io::Result<()> {
    #[cfg(feature = "sdk")]
    return Device::open(wanted, jobs)
        .map(drop)
        .map_err(|error| io::Error::other(format!("{what} cannot run here: {error}")));
    #[cfg(not(feature = "sdk"))]
    Err(not_built(what))
}
