//! Keeps an instance's lease up to date, by which its agent tells a slow handler from a hung one.

use std::rc::Rc;

use offpath_control::elastic::ReplicaId;
use offpath_os::clock::{self, Nanos};
use offpath_pool::Holder;
use offpath_wire::MAX_TTL;

pub(crate) struct Handling {
    holder: Holder,
    /// Has a clone for each request or message that is being handled.
    open: Rc<()>,
    /// The latest deadline since there was last none.
    until: Option<Nanos>,
}

/// For work that nobody waits for: a message's handler, and all before the first request.
pub(crate) fn without_deadline(now: Nanos) -> Nanos {
    now + clock::nanos(MAX_TTL)
}

impl Handling {
    pub fn new(holder: Holder, replica: ReplicaId) -> Self {
        let lease = holder.pool().lease(holder.id());
        lease.set_replica(replica);
        lease.set_end(Some(without_deadline(clock::now())));
        Self { holder, open: Rc::default(), until: None }
    }

    pub fn count(&self) -> u32 {
        Rc::strong_count(&self.open) as u32 - 1
    }

    /// The handler runs for as long as the result lives.
    #[inline]
    pub fn begin(&mut self, deadline: Nanos) -> Rc<()> {
        self.publish(self.until.max(Some(deadline)));
        self.open.clone()
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        Rc::strong_count(&self.open) == 1
    }

    /// For when the program has come back to the library.
    #[inline]
    pub fn review(&mut self) {
        if self.until.is_some() && self.is_idle() {
            self.publish(None);
        }
    }

    #[inline]
    fn publish(&mut self, until: Option<Nanos>) {
        self.until = until;
        self.holder.pool().lease(self.holder.id()).set_end(until);
    }
}
