//! Runs programs in OCI containers that end with whoever started them.
//!
//! ```text
//! caller ── runc ── entrypoint ── program
//!    └──── task socket ────┘
//! ```
//!
//! The runtime always starts the entrypoint, which is the caller's own executable calling [`keep`].
//! The program, its environment and its standard streams follow on the task socket, a socket, so
//! that no secret is written into a bundle. When the task socket closes the entrypoint ends the
//! program and exits, and the runtime removes the container. That holds even if the caller is
//! killed.
#![forbid(unsafe_code)]

mod bundle;
mod entrypoint;
mod foreground;
mod namespace;
pub mod needs;
mod runtime;
mod task_socket;
mod view;

pub use bundle::{Bundle, Container};
pub use entrypoint::keep;
pub use foreground::{enter, hold, run};
pub use runtime::{RUNTIME_VARIABLE, Runtime};
pub use task_socket::{Task, TaskSocket};
pub use view::{Mounts, PRIVATE_FOLDER, View};
