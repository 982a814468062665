//! Cuts moves into copies that a DMA engine can take, and counts them finished in order.

use std::collections::VecDeque;

use crate::Span;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Way {
    FromHost,
    ToHost,
}

pub(super) struct Moves {
    longest: u32,
    /// What is left to start of each move, with the move's number.
    waiting: VecDeque<(u64, Way, Span)>,
    /// How many copies each move still needs, from the move numbered `first`.
    unfinished: VecDeque<u32>,
    first: u64,
}

impl Moves {
    /// No copy will have more than `longest` bytes.
    pub fn new(longest: usize) -> Self {
        let longest = u32::try_from(longest).unwrap_or(u32::MAX);
        Self { longest, waiting: VecDeque::new(), unfinished: VecDeque::new(), first: 0 }
    }

    pub fn push(&mut self, way: Way, span: Span) {
        if span.len > 0 {
            self.waiting.push_back((self.first + self.unfinished.len() as u64, way, span));
        }
        self.unfinished.push_back(span.len.div_ceil(self.longest));
    }

    /// Offers `start` each waiting copy, with its move's number, until it declines one.
    pub fn start(&mut self, mut start: impl FnMut(u64, Way, Span) -> bool) {
        while let Some((number, way, rest)) = self.waiting.front_mut() {
            let len = rest.len.min(self.longest);
            if !start(*number, *way, Span { len, ..*rest }) {
                return;
            }
            *rest = Span { offset: rest.offset + u64::from(len), len: rest.len - len, ..*rest };
            self.waiting.pop_front_if(|(.., rest)| rest.len == 0);
        }
    }

    pub fn on_copied(&mut self, number: u64) {
        self.unfinished[(number - self.first) as usize] -= 1;
    }

    /// Whether `take_finished` would find any.
    pub fn has_finished(&self) -> bool {
        self.unfinished.front() == Some(&0)
    }

    /// How many more moves have finished, counting from the oldest.
    pub fn take_finished(&mut self) -> usize {
        let count = std::iter::from_fn(|| self.unfinished.pop_front_if(|left| *left == 0)).count();
        self.first += count as u64;
        count
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn span(offset: u64, len: u32) -> Span {
        Span { offset, len, ..Span::default() }
    }

    fn start(moves: &mut Moves, room: usize) -> Vec<(u64, Way, u64, u32)> {
        let mut started = Vec::new();
        moves.start(|number, way, Span { offset, len, .. }| {
            let fits = started.len() < room;
            started.extend(fits.then_some((number, way, offset, len)));
            fits
        });
        started
    }

    #[test]
    fn a_long_move_resumes_where_the_engine_was_full() {
        let mut moves = Moves::new(100);
        moves.push(Way::ToHost, span(1000, 201));
        moves.push(Way::FromHost, span(0, 100));
        assert_eq!(
            start(&mut moves, 2),
            [(0, Way::ToHost, 1000, 100), (0, Way::ToHost, 1100, 100)]
        );
        assert_eq!(start(&mut moves, 9), [(0, Way::ToHost, 1200, 1), (1, Way::FromHost, 0, 100)]);
        assert_eq!(start(&mut moves, 9), []);
    }

    #[test]
    fn moves_finish_in_order_and_an_empty_one_needs_no_copy() {
        let mut moves = Moves::new(100);
        [0, 150, 0, 1].into_iter().for_each(|len| moves.push(Way::FromHost, span(0, len)));
        assert!(moves.has_finished());
        assert_eq!(moves.take_finished(), 1);
        let numbers: Vec<_> = start(&mut moves, 9).iter().map(|copy| copy.0).collect();
        assert_eq!(numbers, [1, 1, 3]);
        moves.on_copied(3);
        moves.on_copied(1);
        assert!(!moves.has_finished());
        assert_eq!(moves.take_finished(), 0);
        moves.on_copied(1);
        assert_eq!(moves.take_finished(), 3);
    }
}
