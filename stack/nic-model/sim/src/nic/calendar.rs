use std::collections::{BTreeMap, VecDeque};

use crate::Cycle;

const NEAR: Cycle = u64::BITS as Cycle;

/// What is to happen, in order of time. Nearly all is a few cycles away, and costs no search.
pub struct Calendar<T> {
    now: Cycle,
    /// By cycle, modulo `NEAR`, with a bit in `filled` for each that holds something.
    near: [VecDeque<T>; NEAR as usize],
    filled: u64,
    far: BTreeMap<(Cycle, u64), T>,
    next_far: Cycle,
    serial: u64,
}

impl<T> Calendar<T> {
    pub fn new() -> Self {
        let near = std::array::from_fn(|_| VecDeque::new());
        Self { now: 0, near, filled: 0, far: BTreeMap::new(), next_far: Cycle::MAX, serial: 0 }
    }

    #[inline]
    pub fn push(&mut self, at: Cycle, item: T) {
        debug_assert!(at >= self.now);
        if at - self.now < NEAR {
            self.near[(at % NEAR) as usize].push_back(item);
            self.filled |= 1 << (at % NEAR);
        } else {
            self.serial += 1;
            self.far.insert((at, self.serial), item);
            self.next_far = self.next_far.min(at);
        }
    }

    #[inline]
    pub fn pop(&mut self) -> Option<(Cycle, T)> {
        let ahead = self.filled.rotate_right((self.now % NEAR) as u32).trailing_zeros();
        let next_near = self.now + Cycle::from(ahead);
        // Of two in one cycle, a far one was pushed first.
        if self.filled == 0 || self.next_far <= next_near {
            let ((at, _), item) = self.far.pop_first()?;
            self.next_far = self.far.first_key_value().map_or(Cycle::MAX, |((at, _), _)| *at);
            self.now = at;
            return Some((at, item));
        }
        self.now = next_near;
        let slot = &mut self.near[(next_near % NEAR) as usize];
        let item = slot.pop_front()?;
        if slot.is_empty() {
            self.filled &= !(1 << (next_near % NEAR));
        }
        Some((next_near, item))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn items_come_by_time_and_then_in_the_order_pushed() {
        let (mut calendar, mut random) = (Calendar::new(), fastrand::Rng::with_seed(1));
        let (mut expected, mut now) = (std::collections::BTreeSet::new(), 0);
        for item in 0..20_000 {
            let at = now + random.u64(..3 * NEAR);
            calendar.push(at, item);
            expected.insert((at, item));
            for _ in 0..random.u8(..3) {
                let popped = calendar.pop();
                assert_eq!(popped, expected.pop_first());
                now = popped.map_or(now, |(at, _)| at);
            }
        }
    }
}
