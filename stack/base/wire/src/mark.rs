//! What a traced call carries. One that is not traced carries nothing, and has no field for it.

use crate::{Address, BufferRef, CallId, Descriptor, Kind, Ttl};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mark {
    /// The same in all the calls that one request leads to.
    pub trace: std::num::NonZeroU32,
    pub call: u32,
}

impl Mark {
    /// From any two numbers.
    pub fn new(trace: u32, call: u32) -> Self {
        Self { trace: trace.max(Address::PINNED + 1).try_into().expect("it is above zero"), call }
    }

    /// What goes before the request `id` on a channel.
    pub fn announce(self, id: CallId) -> Descriptor {
        let buffer = BufferRef { index: self.call as u16, generation: (self.call >> 16) as u16 };
        let (peer, ttl) = (self.trace.get() as u16, Ttl((self.trace.get() >> 16) as u16));
        Descriptor { id, buffer, peer, ttl, ..Descriptor::new(Kind::Trace) }
    }

    pub fn announced_by(Descriptor { buffer, peer, ttl, .. }: Descriptor) -> Self {
        let join = |low: u16, high: u16| u32::from(low) | u32::from(high) << 16;
        Self::new(join(peer, ttl.0), join(buffer.index, buffer.generation))
    }

    /// A request's destination that carries it over the fabric.
    pub fn put_in(self, destination: Address) -> Address {
        Address { epoch: self.trace.get(), instance: self.call, ..destination }
    }

    #[inline]
    pub fn found_in(destination: Address) -> Option<Self> {
        let is_marked = destination.epoch > Address::PINNED;
        is_marked.then(|| Self::new(destination.epoch, destination.instance))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_survives_a_channel_and_a_fabric_and_is_never_taken_for_a_pin() {
        for mark in [Mark::new(0, 0), Mark::new(1, 7), Mark::new(0xdead_beef, u32::MAX)] {
            let sent = Descriptor::decode(mark.announce(5).encode()).unwrap();
            assert_eq!((Mark::announced_by(sent), sent.id), (mark, 5));
            let address = mark.put_in(Address::default());
            assert_eq!((Mark::found_in(address), address.pin()), (Some(mark), None));
        }
        let pinned = Address::default().pinned(9);
        assert_eq!((Mark::found_in(pinned), pinned.pin()), (None, Some(9)));
    }
}
