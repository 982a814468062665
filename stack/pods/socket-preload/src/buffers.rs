//! A position in the buffers of one call.

use std::mem::MaybeUninit;

use libc::iovec;
use rustix::io::Errno;

use crate::Result;

/// The most that Linux moves in one call.
const LONGEST: usize = 0x7fff_f000;

#[derive(Clone)]
pub struct Buffers<'a> {
    parts: &'a [iovec],
    /// Into the first part, which has bytes left if any has.
    offset: usize,
    left: usize,
}

impl<'a> Buffers<'a> {
    /// # Safety
    /// Each part is null or valid for its length: for writes, if `front` is to be called.
    #[inline]
    pub unsafe fn new(parts: &'a [iovec]) -> Result<Self> {
        let mut left = 0;
        for part in parts {
            if isize::try_from(part.iov_len).is_err() {
                return Err(Errno::INVAL);
            }
            left = LONGEST.min(left + part.iov_len);
        }
        let mut buffers = Self { parts, offset: 0, left };
        buffers.advance(0);
        Ok(buffers)
    }

    /// Reading and writing fail with `EFAULT` then. Discarding input needs no buffer.
    #[inline]
    pub fn has_null(&self) -> bool {
        self.parts.iter().any(|part| part.iov_base.is_null() && part.iov_len > 0)
    }

    #[inline]
    pub fn left(&self) -> usize {
        self.left
    }

    #[inline]
    pub fn advance(&mut self, count: usize) {
        self.left -= count;
        self.offset += count;
        while let Some((first, rest)) = self.parts.split_first()
            && self.offset >= first.iov_len
        {
            (self.parts, self.offset) = (rest, self.offset - first.iov_len);
        }
    }

    /// The next `most` bytes or fewer, in parts that are not empty.
    #[inline]
    pub fn vectors(&self, most: usize) -> impl Iterator<Item = iovec> {
        let (mut skip, mut left) = (self.offset, most.min(self.left));
        self.parts.iter().filter_map(move |part| {
            let skip = std::mem::take(&mut skip);
            let iov_len = left.min(part.iov_len - skip);
            left -= iov_len;
            (iov_len > 0).then(|| iovec { iov_base: part.iov_base.wrapping_add(skip), iov_len })
        })
    }

    #[inline]
    pub fn slices(&self) -> impl Iterator<Item = &[u8]> {
        let parts = self.vectors(self.left).take_while(|part| !part.iov_base.is_null());
        // SAFETY: `new` was promised that they can be read.
        parts.map(|part| unsafe { std::slice::from_raw_parts(part.iov_base.cast(), part.iov_len) })
    }

    /// What is left of the first part.
    #[inline]
    pub fn front(&mut self) -> &mut [MaybeUninit<u8>] {
        match self.vectors(self.left).next().filter(|part| !part.iov_base.is_null()) {
            // SAFETY: `new` was promised that it can be written.
            Some(it) => unsafe { std::slice::from_raw_parts_mut(it.iov_base.cast(), it.iov_len) },
            None => &mut [],
        }
    }
}
