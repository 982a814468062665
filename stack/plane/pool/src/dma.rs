//! What an RNIC does to a pool, for the fabrics that stand in for one.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::fence;
use std::{ptr, slice};

use offpath_wire::BufferRef;

use crate::{ENGINE, Pool, State};

const LINE: usize = 64;

/// Access by offset to buffers that have been handed to the engine.
///
/// The bytes are only moved, never interpreted, so a tenant that changes them meanwhile spoils
/// nothing but its own message. Every method panics on a range outside the pool.
#[derive(Debug)]
pub struct Dma(Pool);

impl Dma {
    pub fn new(pool: Pool) -> Self {
        Self(pool)
    }

    pub fn pool(&self) -> &Pool {
        &self.0
    }

    #[inline]
    fn pointer(&self, offset: u64, len: usize) -> *mut u8 {
        self.0.0.mapping.pointer(offset as usize, len)
    }

    #[inline]
    pub fn bytes(&self, offset: u64, len: usize) -> &[u8] {
        // SAFETY: `pointer` checks the range, and the buffer's owner has given it up.
        unsafe { slice::from_raw_parts(self.pointer(offset, len), len) }
    }

    #[inline]
    pub fn bytes_mut(&mut self, offset: u64, len: usize) -> &mut [u8] {
        // SAFETY: as in `bytes`; `&mut self` rules out another slice from this fabric.
        unsafe { slice::from_raw_parts_mut(self.pointer(offset, len), len) }
    }

    /// Copies between pools, or within one.
    #[inline]
    pub fn copy_from(&self, offset: u64, source: &Self, source_offset: u64, len: usize) {
        // SAFETY: `pointer` checks both ranges, and `copy` allows them to overlap.
        unsafe { ptr::copy(source.pointer(source_offset, len), self.pointer(offset, len), len) }
    }

    /// Copies a buffer's first `len` bytes, and its owner, from a pool of the same layout.
    #[inline]
    pub fn mirror(&self, source: &Self, index: u16, len: usize) {
        let offset = self.0.layout().offset(index);
        self.copy_from(offset, source, offset, len);
        self.0.words()[usize::from(index)].store(source.0.load(index).0, Relaxed);
    }

    /// Drops a range from every cache, so that the next access goes to main memory.
    pub fn evict(&self, offset: u64, len: usize) {
        let start = self.pointer(offset, len);
        for line in (0..len).step_by(LINE).map(|at| start.wrapping_add(at)) {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: the line is mapped, and flushing it changes no value.
            unsafe {
                std::arch::x86_64::_mm_clflush(line);
            }
            #[cfg(target_arch = "aarch64")]
            // SAFETY: as above. Linux lets user space clean and invalidate the data cache.
            unsafe {
                std::arch::asm!("dc civac, {}", in(reg) line, options(nostack, preserves_flags));
            }
        }
        fence(SeqCst);
    }

    /// Whether `buffer` was the engine's throughout the reads before this call. If its engine dies,
    /// the agent takes a buffer back while a peer may still be copying from it.
    #[inline]
    pub fn is_still_sent(&self, buffer: BufferRef) -> bool {
        fence(Acquire);
        let word = self.0.load(buffer.index);
        word.generation() == buffer.generation
            && matches!(word.state(), State::Handed { to: ENGINE, .. })
    }
}
