//! What hetero-socket's broker and preload library share.
//!
//! A pod has one [`Region`]. Each connection has a slot there, with a private record for each
//! direction, and borrows blocks from the pod's arena while its reader is behind.
//!
//! ```
//! use std::{mem::MaybeUninit, sync::Arc};
//! use offpath_socket_memory::{BLOCK, Endpoint, Layout, Region, Role};
//!
//! let layout = Layout { slots: 1, record: 2, arena: 8, quota: 4, sides: 1, is_mirrored: false };
//! let memory = offpath_os::shm::create("example", layout.size())?;
//! let region = Arc::new(Region::map(&memory, layout)?);
//! let lease = region.open(0);
//! let [client, server] = Role::BOTH.map(|role| Endpoint::new(region.clone(), lease, role, 0).unwrap());
//!
//! // A record of two blocks, and four more from the arena.
//! assert_eq!(client.write([&[7; 10 * BLOCK][..]], || ()), 6 * BLOCK);
//! assert_eq!(server.peek(0, &mut [MaybeUninit::uninit(); 100]), 100);
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! A direction's bytes are those that the kernel holds, and then those in shared memory. A
//! connection returns to the kernel by moving bytes from the front of the second to the back of the
//! first, so its stream is whole at every step.
//!
//! The two ends may be on different kernels and architectures. So no word is changed by both at
//! once, and neither end's memory safety rests on what the other has written. Where they
//! have no memory in common, each side has a copy of the region, and [`Snapshot`]s pass between.

pub mod bell;
mod endpoint;
mod handback;
mod header;
pub mod lock;
mod mirror;
mod preview;
pub mod protocol;
mod region;

pub use endpoint::Endpoint;
pub use header::{End, Role, Signs};
pub use mirror::Snapshot;
pub use region::{BLOCK, Layout, Lease, Region};
