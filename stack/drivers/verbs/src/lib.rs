//! Safe types over rdma-core: reliable connections, shared receive queues and RDMA CM.
//!
//! ```no_run
//! use offpath_verbs::{CompletionQueue, Device, Port, QueuePair, ReceiveQueue, cm};
//!
//! let device = Device::open(Port::find(None, None)?)?;
//! let completions = CompletionQueue::new(&device, 256)?;
//! let receives = ReceiveQueue::new(&device, 128)?;
//! let mut pair = QueuePair::new(&completions, &receives, 128)?;
//! cm::Dialler::new(&device, "10.0.0.2:7471".parse()?)?.connect(&mut pair, b"hello", 1024)?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Each object keeps alive what it was made from, so they can be dropped in any order. The
//! libraries are loaded on first use: building needs no headers, and a machine without RDMA needs
//! no rdma-core.
#![allow(unsafe_code)]

pub mod alias;
pub mod cm;
mod completion;
mod device;
mod fork;
mod library;
mod memory;
mod mlx5;
mod port;
mod queue;
mod shared_queues;
mod sys;

pub use completion::{Completion, CompletionQueue, Failure};
pub use device::{Alert, Device, Limits};
pub use library::check_installed;
pub use memory::{Access, Foreign, Registered, Remote, check_exported, check_lockable};
pub use port::{ADDRESS_VARIABLE, NoPort, Port};
pub use queue::{Operation, QueuePair, Receive, ReceiveQueue, Send};
pub use sys::Sge;
