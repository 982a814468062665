//! Which of a consumer's channels are worth polling.
//!
//! One that has lain idle is parked: it is left armed, and looked at again only once it is used or
//! its doorbell rings. So a pass costs what the busy channels do, however many there are.

use offpath_os::clock::{MILLISECOND, Nanos};

/// Polling this many costs less than heeding doorbells does.
const FEW: usize = 16;
/// A channel is parked after a whole period without use.
const PERIOD: Nanos = 2 * MILLISECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Absent,
    Parked,
    Idle,
    Used,
}

/// Channels go by their places in the consumer's table.
#[derive(Debug, Default)]
pub struct ReadySet {
    awake: Vec<usize>,
    states: Vec<State>,
    parked: usize,
    review_at: Nanos,
}

impl ReadySet {
    #[inline]
    pub fn awake(&self) -> &[usize] {
        &self.awake
    }

    #[inline]
    pub fn has_parked(&self) -> bool {
        self.parked > 0
    }

    pub fn insert(&mut self, place: usize) {
        self.states.resize(self.states.len().max(place + 1), State::Absent);
        self.remove(place);
        self.states[place] = State::Used;
        self.awake.push(place);
    }

    pub fn remove(&mut self, place: usize) {
        let state = std::mem::replace(&mut self.states[place], State::Absent);
        self.parked -= usize::from(state == State::Parked);
        self.awake.retain(|other| *other != place);
    }

    /// For each send, receive and event. The channel must be in the set.
    #[inline]
    pub fn touch(&mut self, place: usize) {
        if std::mem::replace(&mut self.states[place], State::Used) == State::Parked {
            self.parked -= 1;
            self.awake.push(place);
        }
    }

    /// Offers each idle channel to `park`, which arms it or refuses.
    #[inline]
    pub fn review(&mut self, now: Nanos, mut park: impl FnMut(usize) -> bool) {
        if now < self.review_at || self.awake.len() + self.parked <= FEW {
            return;
        }
        self.review_at = now + PERIOD;
        self.awake.retain(|place| {
            let is_parked = self.states[*place] == State::Idle && park(*place);
            self.states[*place] = if is_parked { State::Parked } else { State::Idle };
            self.parked += usize::from(is_parked);
            !is_parked
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after_idling(count: usize) -> ReadySet {
        let mut set = ReadySet::default();
        (0..count).for_each(|place| set.insert(place));
        for period in 0..2 {
            set.touch(3);
            set.review(period * PERIOD, |place| place != 5);
        }
        set
    }

    #[test]
    fn only_channels_in_use_stay_awake_and_a_touch_wakes_one() {
        let mut set = after_idling(100);
        assert_eq!(set.awake(), [3, 5]);
        [70, 70].into_iter().for_each(|place| set.touch(place));
        set.remove(3);
        assert_eq!(set.awake(), [5, 70]);
        (0..100).for_each(|place| set.remove(place));
        assert!(!set.has_parked());
    }

    #[test]
    fn a_few_channels_are_never_parked() {
        assert_eq!(after_idling(FEW).awake().len(), FEW);
    }
}
