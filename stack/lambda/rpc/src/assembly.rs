//! Cutting a message into packets, and putting it together from any order of them.

use crate::header::packets;
use crate::{FRAGMENT, Header, Kind};

/// Up to 32 packets of a message: `first + i`, for each bit `i` of `mask`.
///
/// One window of a call is in flight at a time, which is all the flow control there is.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Window {
    first: u16,
    mask: u32,
}

impl Window {
    pub const OPENING: Self = Self { first: 0, mask: u32::MAX };
    pub const FIRST_PACKET: Self = Self { first: 0, mask: 1 };

    /// What an `Ack` or a `Pull` asks for.
    pub fn asked_by(header: &Header) -> Self {
        Self { first: header.index, mask: header.length }
    }

    pub fn ask(self, kind: Kind, header: Header) -> Header {
        Header { kind, index: self.first, length: self.mask, flags: 0, ..header }
    }

    /// Leaves out the packets that a message of `length` does not have.
    fn within(self, length: usize) -> Self {
        let there = packets(length).saturating_sub(self.first.into()).min(32);
        Self { mask: self.mask & ((1u64 << there) - 1) as u32, ..self }
    }

    /// Only the packet that would end the burst.
    pub fn last(self, length: usize) -> Self {
        let mask = self.within(length).mask.checked_ilog2().map_or(0, |bit| 1 << bit);
        Self { mask, ..self }
    }

    /// Sends these packets of `message`.
    #[inline]
    pub fn cut(
        self,
        header: Header,
        message: &[u8],
        mut send: impl FnMut(&[u8; Header::SIZE], &[u8]),
    ) {
        let mut mask = self.within(message.len()).mask;
        while mask != 0 {
            let index = self.first + mask.trailing_zeros() as u16;
            mask &= mask - 1;
            let flags = header.flags & !Header::LAST | if mask == 0 { Header::LAST } else { 0 };
            let header = Header { length: message.len() as u32, index, flags, ..header };
            let rest = &message[usize::from(index) * FRAGMENT..];
            send(&header.encode(), &rest[..rest.len().min(FRAGMENT)]);
        }
    }
}

/// The buffers of long messages that have ended. A new one would cost a fault for each page.
#[derive(Debug, Default)]
pub(crate) struct Spares {
    buffers: Vec<Vec<u8>>,
    capacity: usize,
}

impl Spares {
    const MOST_BYTES: usize = 8 << 20;

    /// An empty one with room for `length`. It has under twice that, so limits on lengths hold.
    pub fn take(&mut self, length: usize) -> Vec<u8> {
        let Some(buffer) = self.buffers.pop() else { return Vec::with_capacity(length) };
        self.capacity -= buffer.capacity();
        let fits = (length..2 * length).contains(&buffer.capacity());
        if fits { buffer } else { Vec::with_capacity(length) }
    }

    pub fn give(&mut self, mut buffer: Vec<u8>) {
        if buffer.capacity() > FRAGMENT && self.capacity + buffer.capacity() <= Self::MOST_BYTES {
            buffer.clear();
            self.capacity += buffer.capacity();
            self.buffers.push(buffer);
        }
    }
}

#[derive(Debug)]
pub(crate) struct Assembly {
    /// Up to the end of the furthest packet, so that those in order are written only once.
    bytes: Vec<u8>,
    length: usize,
    has: Vec<bool>,
    first_missing: usize,
}

impl Assembly {
    pub fn new(length: usize, spares: &mut Spares) -> Self {
        Self {
            bytes: spares.take(length),
            length,
            has: vec![false; packets(length)],
            first_missing: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.length
    }

    /// Ignores a packet that it has, and one of a message of another length.
    pub fn add(&mut self, header: &Header, body: &[u8]) {
        let index = usize::from(header.index);
        if header.length as usize != self.len() || std::mem::replace(&mut self.has[index], true) {
            return;
        }
        let start = index * FRAGMENT;
        if start < self.bytes.len() {
            self.bytes[start..][..body.len()].copy_from_slice(body);
        } else {
            self.bytes.resize(start, 0);
            self.bytes.extend_from_slice(body);
        }
        self.first_missing += self.has[self.first_missing..].iter().take_while(|has| **has).count();
    }

    pub fn is_complete(&self) -> bool {
        self.first_missing == self.has.len()
    }

    pub fn missing(&self) -> Window {
        let next = self.has[self.first_missing..].iter().take(32).enumerate();
        let mask = next.fold(0, |mask, (bit, has)| mask | u32::from(!has) << bit);
        Window { first: self.first_missing as u16, mask }
    }

    pub fn into_bytes(self) -> Vec<u8> {
        self.bytes
    }
}
