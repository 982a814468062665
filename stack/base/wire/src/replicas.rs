//! Which of a function's instances on a node gets the next call.

use crate::Liveness;

/// By their places in the caller's table.
#[derive(Clone, Debug, Default)]
pub struct Replicas {
    places: Vec<usize>,
    turn: usize,
}

impl Replicas {
    pub fn places(&self) -> &[usize] {
        &self.places
    }

    pub fn set(&mut self, place: usize, is_given_calls: bool) {
        self.places.retain(|other| *other != place);
        self.places.extend(is_given_calls.then_some(place));
    }

    /// The one that owes the fewest answers, unless it is silent, and equals take turns. But those
    /// that have named a batch are filled first, in order, so that few of a crowd need waking.
    #[inline]
    pub fn choose<'a>(&mut self, now: u64, of: impl Fn(usize) -> &'a Liveness) -> Option<usize> {
        if self.places.len() <= 1 {
            return self.places.first().copied();
        }
        if let Some(place) = self.places.iter().find(|place| of(**place).takes_more(now)) {
            return Some(*place);
        }
        self.turn = self.turn.wrapping_add(1);
        let (early, late) = self.places.split_at(self.turn % self.places.len());
        late.iter().chain(early).copied().min_by_key(|place| of(*place).rank())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spread(batch: u32, times: &[u64]) -> Vec<usize> {
        let (mut replicas, mut all) = (Replicas::default(), [Liveness::default(); 3]);
        for (place, it) in all.iter_mut().enumerate() {
            (it.is_serving, it.batch) = (true, batch);
            replicas.set(place, true);
        }
        let call = |now: &u64| {
            let place = replicas.choose(*now, |place| &all[place]).unwrap();
            all[place].called(*now);
            place
        };
        times.iter().map(call).collect()
    }

    #[test]
    fn equals_take_turns() {
        assert_eq!(spread(0, &[0; 6]), [1, 2, 0, 1, 2, 0]);
    }

    #[test]
    fn quick_instances_are_filled_in_order_unless_one_stalls() {
        assert_eq!(spread(3, &[0; 5]), [0, 0, 0, 1, 1]);
        assert_eq!(spread(3, &[0, 1_000_000, 1_000_001]), [0, 1, 1]);
    }
}
