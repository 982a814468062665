//! Calls to lambdas over UDP, after λ-NIC (Choi and others, 2019, §4.2.1): the sender retries, and
//! the receiver puts packets back in order.
//!
//! [`Sender`] and [`Receiver`] do no IO and read no clock. [`Client`] is a sender on a socket.
//!
//! ```
//! use offpath_lambda_rpc::{Header, Received, Receiver, Sender, CallRules};
//!
//! let (mut sender, mut receiver) = (Sender::new(), Receiver::default());
//! let call = sender.call(7, b"ping", false, u64::MAX)?;
//! let mut packet = Vec::new();
//! sender.transmit(0, |header, body| packet = [header, body].concat());
//!
//! let (header, body) = Header::decode(&packet)?;
//! let call_rules = CallRules { is_idempotent: true, max_request: 1024, account: 0 };
//! let Received::Request(ticket, _) = receiver.receive(&header, body, Some(call_rules), 0, |_, _| ())
//! else {
//!     panic!("one packet is the whole request")
//! };
//! receiver.answer(ticket, Ok(b"pong"), |header, body| packet = [header, body].concat());
//!
//! assert_eq!(sender.receive(&packet, 0), Some((call, Ok(&b"pong"[..]))));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![forbid(unsafe_code)]

mod assembly;
mod cable;
mod client;
mod failure;
mod faults;
pub mod frame;
mod header;
mod proxy;
mod receiver;
mod relay;
mod reply_cache;
mod sender;
pub mod socket;

pub use cable::Cable;
pub use client::Client;
pub use failure::{Failure, Malformed};
pub use faults::{Faults, Rates};
pub use frame::Station;
pub use header::{FRAGMENT, Header, Kind, MAX_MESSAGE, VERSION};
pub use offpath_os::ethernet::{BURST, Port};
pub use proxy::Proxy;
pub use receiver::{CallRules, Limits, Received, Receiver, Ticket};
pub use relay::Relay;
pub use sender::Sender;
