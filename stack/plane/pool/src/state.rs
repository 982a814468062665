//! The ownership word: 24 bits of owner, 24 bits of next owner, 16 bits of generation.

use offpath_wire::InstanceId;

const NOBODY: InstanceId = 0;
pub const AGENT: InstanceId = 1;
pub const ENGINE: InstanceId = 2;
const FIRST_INSTANCE: InstanceId = 3;
const ID_MASK: u64 = (1 << 24) - 1;

pub(crate) fn nth_instance(n: u64) -> InstanceId {
    FIRST_INSTANCE + (n % (ID_MASK + 1 - u64::from(FIRST_INSTANCE))) as InstanceId
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Free,
    Held(InstanceId),
    /// Marked for a new owner that has not claimed it. The engine cannot write to a pool, so a
    /// buffer stays marked for it until the function that it delivers to makes the claim.
    Handed {
        from: InstanceId,
        to: InstanceId,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Word(pub u64);

impl Word {
    #[inline]
    pub fn new(state: State, generation: u16) -> Self {
        let (owner, next) = match state {
            State::Free => (NOBODY, NOBODY),
            State::Held(owner) => (owner, NOBODY),
            State::Handed { from, to } => (from, to),
        };
        Self(u64::from(owner) | u64::from(next) << 24 | u64::from(generation) << 48)
    }

    #[inline]
    pub fn state(self) -> State {
        match ((self.0 & ID_MASK) as InstanceId, (self.0 >> 24 & ID_MASK) as InstanceId) {
            (NOBODY, NOBODY) => State::Free,
            (owner, NOBODY) => State::Held(owner),
            (from, to) => State::Handed { from, to },
        }
    }

    #[inline]
    pub fn generation(self) -> u16 {
        (self.0 >> 48) as u16
    }
}
