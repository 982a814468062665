//! Channels over DOCA Comch, between the functions on a host and the engine on its BlueField.
//!
//! A function shows its ticket over TCP, as it would for the `tcp` channel. The engine answers with
//! an [`Invitation`], whose cookie tells it which Comch client is that function. The connection
//! then stays silent, and its end is the channel's.

#[cfg(not(feature = "doca"))]
mod absent;
#[cfg(feature = "doca")]
mod present;

use std::io;

#[cfg(not(feature = "doca"))]
use absent as backend;
pub use backend::Server;
pub(crate) use backend::connect;
use offpath_doca::Pci;
use offpath_doca::choice::Job;
use offpath_wire::ComchInvitation as Invitation;
#[cfg(feature = "doca")]
use present as backend;

use crate::ChannelKind;

const WHAT: &str = "a Comch channel";

/// Fails, with cause and cure, if the DPU's or the host's `device` could not carry such channels.
pub fn check(kind: ChannelKind, device: Option<Pci>, is_dpu: bool) -> io::Result<()> {
    let mut jobs = vec![if is_dpu { Job::ComchServer } else { Job::ComchClient }];
    jobs.extend((kind == ChannelKind::ComchPoll).then_some(Job::ComchPolled));
    offpath_doca::check(WHAT, device.into(), &jobs)
}
