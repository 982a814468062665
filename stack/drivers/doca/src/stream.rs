//! A byte stream with flow control, made of Comch's messages.
//!
//! Comch hands over every message as it arrives, and all the clients of a server share its queues.
//! Without a window, a function that floods would fill the engine's memory, and one that stops
//! reading would take up the send queue that the others need.
//!
//! A message is one byte, the number of the peer's messages that have been read since the last
//! such count, and then bytes of the stream.

use std::collections::VecDeque;

/// The size of the longest message.
pub const MESSAGE: usize = 1024;
/// The most messages that can be on their way in one direction.
pub const DEPTH: usize = 32;
/// Leaves room for the cookie and for bare counts, of which two cover a whole window.
const WINDOW: usize = DEPTH - 4;
/// Whole descriptors.
const LOAD: usize = MESSAGE - 16;

/// The peer has broken the rules of the stream.
#[derive(Debug, PartialEq, Eq)]
pub struct Violation;

#[derive(Default)]
pub struct Stream {
    output: VecDeque<u8>,
    input: VecDeque<u8>,
    /// For each message in `input`, how many of its bytes are left.
    unread: VecDeque<usize>,
    /// Messages with a load that we have sent and the peer has not counted.
    uncounted: usize,
    /// Those that we have read and not yet counted to the peer.
    owed: usize,
}

impl Stream {
    pub fn write(&mut self, bytes: &[u8]) {
        self.output.extend(bytes);
    }

    /// How many bytes have been written and not sent.
    pub fn backlog(&self) -> usize {
        self.output.len()
    }

    /// How many bytes can be read.
    pub fn available(&self) -> usize {
        self.input.len()
    }

    pub fn read<const N: usize>(&mut self) -> Option<[u8; N]> {
        if self.input.len() < N {
            return None;
        }
        let mut bytes = [0; N];
        bytes.iter_mut().zip(self.input.drain(..N)).for_each(|(to, byte)| *to = byte);
        let mut taken = N;
        while let Some(left) = self.unread.pop_front_if(|left| *left <= taken) {
            taken -= left;
            self.owed += 1;
        }
        self.unread.front_mut().into_iter().for_each(|left| *left -= taken);
        Some(bytes)
    }

    fn next_load(&self) -> usize {
        if self.uncounted < WINDOW { self.output.len().min(LOAD) } else { 0 }
    }

    /// Whether a message should go now.
    pub fn is_due(&self) -> bool {
        self.next_load() > 0 || self.owed >= WINDOW / 2
    }

    /// Offers `send` each message that is due, until it declines one by returning false.
    pub fn drain(&mut self, mut send: impl FnMut(&[u8]) -> bool) {
        while self.is_due() {
            let (mut message, load) = ([0; MESSAGE], self.next_load());
            message[0] = self.owed as u8;
            message[1..=load].iter_mut().zip(&self.output).for_each(|(to, byte)| *to = *byte);
            if !send(&message[..=load]) {
                return;
            }
            self.output.drain(..load);
            self.uncounted += usize::from(load > 0);
            self.owed = 0;
        }
    }

    /// Takes a message from the peer.
    pub fn deliver(&mut self, message: &[u8]) -> Result<(), Violation> {
        let (count, load) = message.split_first().ok_or(Violation)?;
        self.uncounted = self.uncounted.checked_sub(usize::from(*count)).ok_or(Violation)?;
        if load.is_empty() {
            return if *count > 0 { Ok(()) } else { Err(Violation) };
        }
        if load.len() > LOAD || self.unread.len() + self.owed >= WINDOW {
            return Err(Violation);
        }
        self.input.extend(load);
        self.unread.push_back(load.len());
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// One end, with the messages that it has sent and the other has yet to get.
    #[derive(Default)]
    struct Side {
        stream: Stream,
        sent: VecDeque<Vec<u8>>,
        written: u128,
        read: u128,
    }

    impl Side {
        fn write(&mut self, records: usize) {
            for _ in 0..records {
                self.stream.write(&self.written.to_le_bytes());
                self.written += 1;
            }
        }

        fn send(&mut self, mut room: usize) {
            self.stream.drain(|message| {
                let fits = room > 0;
                room = room.saturating_sub(1);
                self.sent.extend(fits.then(|| message.to_vec()));
                fits
            });
            assert!(self.sent.len() < DEPTH, "no room would be left for the cookie");
        }

        fn hear(&mut self, other: &mut Self, messages: usize) {
            for message in other.sent.drain(..messages.min(other.sent.len())) {
                assert_eq!(self.stream.deliver(&message), Ok(()));
            }
        }

        fn read(&mut self, records: usize) {
            for record in std::iter::from_fn(|| self.stream.read()).take(records) {
                assert_eq!(u128::from_le_bytes(record), self.read);
                self.read += 1;
            }
        }
    }

    proptest! {
        #[test]
        fn everything_arrives_in_order_whatever_the_schedule(
            steps in prop::collection::vec((any::<bool>(), 0..5, 0..200usize), 0..400),
        ) {
            let [mut left, mut right] = [Side::default(), Side::default()];
            for (is_left, action, count) in steps {
                let (us, them) =
                    if is_left { (&mut left, &mut right) } else { (&mut right, &mut left) };
                match action {
                    0 => us.write(count * 4),
                    1 => (0..count % 40).for_each(|_| { us.write(1); us.send(1) }),
                    2 => us.send(count % 8),
                    3 => us.hear(them, count % 40),
                    _ => us.read(count * 4),
                }
            }
            let turn = |us: &mut Side, them: &mut Side| {
                us.hear(them, usize::MAX);
                us.read(usize::MAX);
                us.send(usize::MAX);
                !us.sent.is_empty()
            };
            while turn(&mut left, &mut right) | turn(&mut right, &mut left) {}
            prop_assert_eq!((left.read, right.read), (right.written, left.written));
        }
    }

    #[test]
    fn a_peer_that_does_not_read_is_sent_one_window() {
        let mut side = Side::default();
        for _ in 0..1000 {
            side.write(1);
            side.send(usize::MAX);
        }
        assert_eq!(side.sent.len(), WINDOW);
        assert_eq!(side.stream.backlog(), (1000 - WINDOW) * 16);
    }

    #[test]
    fn floods_and_false_counts_are_violations() {
        let mut stream = Stream::default();
        (0..WINDOW).for_each(|_| stream.deliver(&[0; 17]).unwrap());
        assert_eq!(stream.deliver(&[0; 17]), Err(Violation));
        for message in [&[][..], &[0], &[1], &[0; LOAD + 2]] {
            assert_eq!(Stream::default().deliver(message), Err(Violation), "{}", message.len());
        }
    }
}
