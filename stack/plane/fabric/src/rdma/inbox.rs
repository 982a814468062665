//! Puts a link's messages back in order, since its lanes overtake one another.

use std::collections::VecDeque;
use std::io;

use offpath_wire::{Header, Malformed};

use crate::{SEND_DEPTH, Span};

/// A sender keeps within `SEND_DEPTH` of its oldest unfinished message. The rest is for NICs that
/// acknowledge a message before they report it.
const FURTHEST: usize = 8 * SEND_DEPTH;

/// The header of a message of `len` bytes that was received `into` a buffer, if it tells the truth.
pub(crate) fn check_message(
    header: Result<Header, Malformed>,
    into: Option<Span>,
    len: u32,
) -> io::Result<Header> {
    let header = header.map_err(io::Error::other)?;
    let payload = len.checked_sub(Header::SIZE as u32);
    let is_whole = match into {
        Some(span) => (span.region, payload) == (header.destination.tenant, Some(header.len)),
        None => payload == Some(0),
    };
    is_whole
        .then_some(header)
        .ok_or_else(|| io::Error::other("a message is not what its header says"))
}

pub(crate) struct Inbox<T> {
    next: u32,
    /// From `next` on.
    early: VecDeque<Option<T>>,
}

impl<T> Default for Inbox<T> {
    fn default() -> Self {
        Self { next: 0, early: VecDeque::with_capacity(SEND_DEPTH) }
    }
}

impl<T> Inbox<T> {
    /// Fails if no sound peer could have sent this number.
    pub fn insert(&mut self, number: u32, message: T) -> io::Result<()> {
        let place = number.wrapping_sub(self.next) as usize;
        if place >= FURTHEST || self.early.get(place).is_some_and(Option::is_some) {
            return Err(io::Error::other("the peer's messages are misnumbered"));
        }
        self.early.resize_with(self.early.len().max(place + 1), || None);
        self.early[place] = Some(message);
        Ok(())
    }

    pub fn pop(&mut self) -> Option<T> {
        let message = self.early.pop_front_if(|message| message.is_some())?;
        self.next = self.next.wrapping_add(1);
        message
    }

    /// Those that still wait for an earlier one.
    pub fn drain(&mut self) -> impl Iterator<Item = T> {
        self.early.drain(..).flatten()
    }
}

#[cfg(test)]
mod tests {
    use offpath_wire::{Address, Kind};

    use super::*;

    #[test]
    fn a_header_must_match_the_length_and_the_pool_of_its_message() {
        let to = Address { tenant: 3, ..Address::default() };
        let header = Header { len: 10, ..Header::new(Kind::Done, to, to, 0) };
        let span = |region| Some(Span { region, len: 64, ..Span::default() });
        let is_taken = |into, len| check_message(Ok(header), into, len).is_ok();
        assert!(is_taken(span(3), 58) && is_taken(None, 48));
        for (into, len) in [(span(3), 57), (span(4), 58), (None, 58), (None, 47)] {
            assert!(!is_taken(into, len), "{into:?} {len}");
        }
    }

    #[test]
    fn messages_come_out_in_order_across_the_wrap() {
        let mut inbox = Inbox { next: u32::MAX, ..Inbox::default() };
        inbox.insert(1, 'c').unwrap();
        inbox.insert(0, 'b').unwrap();
        assert_eq!(inbox.pop(), None);
        assert!(inbox.insert(0, 'x').is_err());
        inbox.insert(u32::MAX, 'a').unwrap();
        assert_eq!(String::from_iter(std::iter::from_fn(|| inbox.pop())), "abc");
        assert!(inbox.insert(1, 'x').is_err());
    }
}
