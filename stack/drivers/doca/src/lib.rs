//! Safe wrappers for NVIDIA's DOCA, which is loaded at run time: Comch, DMA, and a host's memory.
//!
//! DOCA's objects are not thread-safe, so no type that holds one is `Send`. Each keeps alive what
//! it was made from, which gives the order of destruction that DOCA demands. Callbacks record what
//! happened, and the owner acts on it after the poll that ran them.
#![allow(unsafe_code)]

#[macro_use]
mod call;
#[macro_use]
mod library;

pub mod bridge;
pub mod choice;
pub mod comch;
mod context;
mod device;
pub mod dma;
mod memory;
mod progress;
pub mod stream;
mod sys;

pub use device::Device;
pub use library::load;
pub use memory::{Memory, Range};
pub use offpath_wire::Pci;
pub use progress::Progress;
