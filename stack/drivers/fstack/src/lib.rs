//! Safe wrappers for F-Stack: FreeBSD's TCP in this process, on a port that DPDK polls.
//!
//! ```no_run
//! use offpath_fstack::Stack;
//! use offpath_os::poll::Token;
//!
//! let stack = Stack::start("f-stack.conf".as_ref())?;
//! let mut listener = stack.listen("10.0.0.2:80".parse().unwrap(), Token::new(0, 0))?;
//! let mut events = Vec::new();
//! let error = stack.run(|| {
//!     listener.poll(&mut events);
//!     Ok(())
//! });
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! A process has one stack, which belongs to the thread that started it. Nothing blocks, and
//! packets move only between the passes of [`Stack::run`].

#[cfg_attr(not(feature = "link"), path = "absent.rs")]
mod linked;
#[cfg(feature = "link")]
mod sys;

pub use linked::{Listener, Socket, Stack};

/// Fails if this build cannot use F-Stack.
pub fn check() -> std::io::Result<()> {
    if cfg!(feature = "link") {
        return Ok(());
    }
    Err(std::io::Error::other(
        "this Offpath was built without F-Stack; install F-Stack 1.24 and rebuild with \
         OFFPATH_FEATURES=fstack (docs/ingress.md)",
    ))
}
