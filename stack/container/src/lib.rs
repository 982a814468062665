//! Runs programs in OCI containers that end with whoever started them.
//!
//! ```text
//! caller ── runc ── keeper ── program
//!    └──── tether ────┘
//! ```
//!
//! The runtime always starts the keeper, which is the caller's own executable calling [`keep`]. The
//! program, its environment and its standard streams follow on the tether, a socket, so that no
//! secret is written into a bundle. When the tether closes the keeper ends the program and exits,
//! and the runtime removes the container. That holds even if the caller is killed.
#![forbid(unsafe_code)]

mod bundle;
mod foreground;
mod keeper;
mod namespace;
pub mod needs;
mod runtime;
mod tether;
mod view;

pub use bundle::{Bundle, Container};
pub use foreground::{enter, hold, run};
pub use keeper::keep;
pub use runtime::{RUNTIME_VARIABLE, Runtime};
pub use tether::{Task, Tether};
pub use view::{Mounts, PRIVATE_FOLDER, View};
