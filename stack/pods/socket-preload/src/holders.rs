//! Whether other processes have a socket or an epoll instance too, since a `fork`.
//!
//! They would not know of a change that this one makes to it. A process that is killed stays
//! counted, which errs on the safe side.

use std::ptr::null_mut;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32};
use std::sync::{Arc, OnceLock};

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

/// Counters in memory that children share.
struct Counters(&'static [AtomicI32]);

impl Counters {
    fn new(count: usize) -> Option<Self> {
        let (len, access) = (count * size_of::<AtomicI32>(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the mapping is new, zeroed and aligned, and lasts as long as `Self`.
        unsafe {
            let first = mmap_anonymous(null_mut(), len, access, MapFlags::SHARED).ok()?;
            Some(Self(std::slice::from_raw_parts(first.cast(), count)))
        }
    }
}

impl Drop for Counters {
    fn drop(&mut self) {
        // SAFETY: every reference into it was borrowed from `self`.
        let _ = unsafe { munmap(self.0.as_ptr().cast_mut().cast(), size_of_val(self.0)) };
    }
}

#[derive(Default)]
pub struct Holders {
    /// One less than their number. `None` if there was no memory for it.
    others: OnceLock<Option<(Arc<Counters>, usize)>>,
    /// This process has left the count, or is to stay in it for good.
    is_final: AtomicBool,
}

impl Holders {
    /// Counts the child that is about to be forked, in each of these once.
    pub fn count_child(mut all: Vec<&Self>) {
        all.sort_unstable_by_key(|it| std::ptr::from_ref(*it));
        all.dedup_by_key(|it| std::ptr::from_ref(*it));
        let (count, mut fresh) = (all.len(), None);
        for (index, it) in all.into_iter().enumerate() {
            let mut counters =
                || fresh.get_or_insert_with(|| Counters::new(count).map(Arc::new)).clone();
            it.others.get_or_init(|| Some((counters()?, index)));
            it.add(1);
        }
    }

    fn add(&self, change: i32) {
        if let Some(Some((counters, index))) = self.others.get() {
            counters.0[*index].fetch_add(change, SeqCst);
        }
    }

    #[inline]
    pub fn is_shared(&self) -> bool {
        let has_others =
            |(counters, index): &(Arc<Counters>, usize)| counters.0[*index].load(SeqCst) > 0;
        self.others.get().is_some_and(|counter| counter.as_ref().is_none_or(has_others))
    }

    pub fn leave(&self) {
        if !self.is_final.swap(true, Relaxed) {
            self.add(-1);
        }
    }

    /// For when this process passes it on to somebody who will not be counted.
    pub fn stay(&self) {
        self.is_final.store(true, Relaxed);
    }
}

impl Drop for Holders {
    fn drop(&mut self) {
        self.leave();
    }
}
