//! How a manifest and a control message name a channel.

use serde::{Deserialize, Serialize};

use crate::Pci;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ChannelKind {
    /// Rings in shared memory, with a doorbell.
    #[default]
    Ring,
    /// A Unix socket and no shared memory.
    Socket,
    /// A TCP connection, which can also reach a DPU.
    Tcp,
    /// TCP sockets that an eBPF program joins directly, past the protocol stack.
    SkMsg,
    /// DOCA Comch to a BlueField, with an event for each message.
    ComchEvent,
    /// DOCA Comch to a BlueField, polled.
    ComchPoll,
}

impl ChannelKind {
    pub fn is_comch(self) -> bool {
        matches!(self, Self::ComchEvent | Self::ComchPoll)
    }

    /// Whether a loop must ask the kernel to learn of new descriptors.
    pub fn is_on_sockets(self) -> bool {
        self != Self::Ring && !self.is_comch()
    }
}

/// The part of a channel's end that goes in a control message.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Handle {
    pub kind: ChannelKind,
    pub is_first: bool,
    pub comch: Option<ComchInvitation>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ComchInvitation {
    /// Tells this engine's server from those of other apps on the same BlueField.
    pub server: u32,
    pub cookie: [u8; 16],
    /// The host's device.
    pub device: Option<Pci>,
}
