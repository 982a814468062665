//! Asks in advance for all that a run will touch.
//!
//! Among a thousand lambdas, each finds its pages out of the TLB and its lines out of the cache. A
//! run would come upon those misses one after another; hints overlap them with the runs before it.

use std::ops::Range;

const CACHE_LINE: usize = 64;
/// Further lines would only wait for the earlier ones.
const MOST_BYTES: usize = 3 << 10;

/// Ranges of addresses. They are only ever hints, so a stale or wrong one does no harm.
#[derive(Default)]
pub(crate) struct Footprint([Range<usize>; 4]);

impl Footprint {
    pub fn new(ranges: [Range<usize>; 4]) -> Self {
        Self(ranges.map(|it| it.start..it.end.min(it.start + MOST_BYTES)))
    }

    #[inline]
    pub fn fetch(&self) {
        // Page walks take longest, so they all start first.
        self.0.iter().for_each(|it| hint(it.start));
        self.0.iter().cloned().for_each(fetch);
    }
}

#[inline]
pub(crate) fn fetch(addresses: Range<usize>) {
    (addresses.start & !(CACHE_LINE - 1)..addresses.end).step_by(CACHE_LINE).for_each(hint);
}

#[inline]
#[allow(unsafe_code)]
fn hint(address: usize) {
    // SAFETY: a prefetch never faults, and changes nothing that a program can see.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetcht0 [{}]", in(reg) address, options(nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, preserves_flags));
    }
}
