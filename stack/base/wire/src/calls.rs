//! Call ids, and the table that hands them out.

/// A slot in the low bits and that slot's use count above, so that a late answer misses.
pub type CallId = u32;

const SLOT_BITS: u32 = 13;
/// The most calls that one process can have open in each direction.
pub const MAX_CALLS: usize = 1 << SLOT_BITS;

#[inline]
pub fn slot_of(id: CallId) -> usize {
    id as usize % MAX_CALLS
}

#[derive(Debug)]
struct Slot<T> {
    id: CallId,
    deadline: u64,
    value: Option<T>,
}

/// Open calls and their deadlines. It allocates only when it reaches a new size.
#[derive(Debug)]
pub struct Calls<T> {
    slots: Vec<Slot<T>>,
    vacant: Vec<u16>,
    /// No later than the earliest deadline. Finished calls leave it too early, which costs one scan
    /// and spares every call a timer of its own.
    next_expiry: u64,
}

impl<T> Default for Calls<T> {
    fn default() -> Self {
        Self { slots: Vec::new(), vacant: Vec::new(), next_expiry: u64::MAX }
    }
}

impl<T> Calls<T> {
    pub fn len(&self) -> usize {
        self.slots.len() - self.vacant.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Opens a call, unless [`MAX_CALLS`] are open.
    #[inline]
    pub fn open(&mut self, value: T, deadline: u64) -> Option<CallId> {
        let index = match self.vacant.pop() {
            Some(index) => usize::from(index),
            None if self.slots.len() == MAX_CALLS => return None,
            None => {
                self.slots.push(Slot { id: self.slots.len() as CallId, deadline, value: None });
                self.slots.len() - 1
            }
        };
        let slot = &mut self.slots[index];
        *slot = Slot { id: slot.id.wrapping_add(1 << SLOT_BITS), deadline, value: Some(value) };
        self.next_expiry = self.next_expiry.min(deadline);
        Some(slot.id)
    }

    #[inline]
    fn slot(&mut self, id: CallId) -> Option<&mut Slot<T>> {
        self.slots.get_mut(slot_of(id)).filter(|slot| slot.id == id)
    }

    #[inline]
    pub fn get(&mut self, id: CallId) -> Option<&mut T> {
        self.slot(id)?.value.as_mut()
    }

    #[inline]
    pub fn set_deadline(&mut self, id: CallId, deadline: u64) -> Option<&mut T> {
        self.next_expiry = self.next_expiry.min(deadline);
        let slot = self.slot(id)?;
        slot.deadline = deadline;
        slot.value.as_mut()
    }

    #[inline]
    pub fn close(&mut self, id: CallId) -> Option<T> {
        let value = self.slot(id)?.value.take()?;
        self.vacant.push(slot_of(id) as u16);
        Some(value)
    }

    /// When [`expired`](Self::expired) should next be asked.
    #[inline]
    pub fn next_expiry(&self) -> u64 {
        if self.is_empty() { u64::MAX } else { self.next_expiry }
    }

    /// The calls whose deadline has passed since the last time. They stay open.
    #[inline]
    pub fn expired(&mut self, now: u64) -> Vec<CallId> {
        let mut expired = Vec::new();
        if now >= self.next_expiry {
            self.next_expiry = u64::MAX;
            for slot in self.slots.iter_mut().filter(|slot| slot.value.is_some()) {
                if slot.deadline <= now {
                    slot.deadline = u64::MAX;
                    expired.push(slot.id);
                }
                self.next_expiry = self.next_expiry.min(slot.deadline);
            }
        }
        expired
    }

    /// The open calls that `matches` picks.
    pub fn select(&self, matches: impl Fn(&T) -> bool) -> Vec<CallId> {
        let picked = self.slots.iter().filter(|slot| slot.value.as_ref().is_some_and(&matches));
        picked.map(|slot| slot.id).collect()
    }
}
