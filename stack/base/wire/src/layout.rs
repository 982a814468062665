//! Where a pool's buffers lie. The engine needs this to address memory that it never maps.

use serde::{Deserialize, Serialize};

pub const MAX_BUFFERS: u32 = 1 << 16;
pub const MAX_BUFFER_SIZE: u32 = 16 << 20;

const LINE: u64 = 64;
const PAGE: u64 = 4096;

/// One buffer of a pool, in one of its lives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BufferRef {
    pub index: u16,
    pub generation: u16,
}

/// A pool is one line of header, a line for each instance's lease, an ownership word for each
/// buffer, then the buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout {
    pub buffers: u32,
    pub buffer_size: u32,
}

impl Layout {
    /// The most processes that can attach to one pool.
    pub const INSTANCES: usize = 128;
    pub const LINE_WORDS: usize = LINE as usize / 8;
    pub const HEADER_WORDS: usize = (1 + Self::INSTANCES) * Self::LINE_WORDS;

    fn first_buffer(self) -> u64 {
        ((Self::HEADER_WORDS as u64 + u64::from(self.buffers)) * 8).next_multiple_of(PAGE)
    }

    /// An odd number of cache lines. With a power of two, the first line of every buffer, which is
    /// all that most messages use, would compete for the same few cache sets.
    fn stride(self) -> u64 {
        (u64::from(self.buffer_size).div_ceil(LINE) | 1) * LINE
    }

    #[inline]
    pub fn offset(self, index: u16) -> u64 {
        self.first_buffer() + u64::from(index) * self.stride()
    }

    /// Whether `len` bytes in buffer `index` are inside the pool.
    #[inline]
    pub fn holds(self, index: u16, len: u32) -> bool {
        u32::from(index) < self.buffers && len <= self.buffer_size
    }

    pub fn total_bytes(self) -> u64 {
        self.first_buffer() + u64::from(self.buffers) * self.stride()
    }
}
