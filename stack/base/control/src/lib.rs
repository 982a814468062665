//! The control plane: credentials, attach messages and the daemons' tie to their supervisor.
//!
//! ```text
//! function ── token ──▶ agent     gets its pool, a ticket, and channels to its siblings
//! function ── ticket ─▶ engine    gets its channel to the engine
//! engine ──── proof ──▶ agent     gets the pools' handles and a channel for buffer traffic
//! ```
#![forbid(unsafe_code)]

mod acceptor;
pub mod admin;
pub mod assignment;
pub mod attach;
pub mod blob;
pub mod control_socket;
pub mod elastic;
mod hello;
mod key;
pub mod peer;
pub mod trace;

pub use acceptor::Acceptor;
pub use key::{ClusterKey, Proof, STORE_KEY_VARIABLE, Ticket, Token};
