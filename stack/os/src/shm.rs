//! Anonymous shared memory whose size nobody can change.
#![allow(unsafe_code)]

use std::io;
use std::ops::Deref;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::AtomicU64;

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, MapFlags, ProtFlags};

const HUGE_PAGE: usize = 2 << 20;

/// Makes `len` zeroed bytes, which live until the last descriptor and mapping are gone.
pub fn create(name: &str, len: usize) -> io::Result<OwnedFd> {
    create_with(name, len, MemfdFlags::empty())
}

/// Like [`create`], on 2 MiB pages. Mapping it fails unless enough of them are free.
pub fn create_huge(name: &str, len: usize) -> io::Result<OwnedFd> {
    create_with(name, len.next_multiple_of(HUGE_PAGE), MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB)
}

fn create_with(name: &str, len: usize, flags: MemfdFlags) -> io::Result<OwnedFd> {
    let fd = fs::memfd_create(name, flags | MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    fs::ftruncate(&fd, len as u64)?;
    fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(fd)
}

/// A whole shared-memory file, mapped. It dereferences to atomic words, the one view that is sound
/// whatever the other processes do.
#[derive(Debug)]
pub struct Mapping {
    base: NonNull<u8>,
    len: usize,
}

// SAFETY: the mapping belongs to no thread, and safe code reaches it only through atomics.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Refuses a file shorter than `needed`, or one that a peer could shrink to crash us.
    pub fn new(fd: impl AsFd, needed: usize) -> io::Result<Self> {
        if !fs::fcntl_get_seals(&fd)?.contains(SealFlags::SHRINK) {
            return Err(io::Error::other("shared memory is not sealed against shrinking"));
        }
        let len = fs::fstat(&fd)?.st_size as usize;
        if len < needed {
            return Err(io::Error::other(format!("shared memory has {len} of {needed} bytes")));
        }
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so no existing memory is replaced.
        let base = unsafe { mm::mmap(null_mut(), len, protection, MapFlags::SHARED, &fd, 0)? };
        Ok(Self { base: NonNull::new(base.cast()).expect("mmap never picks address zero"), len })
    }

    /// A pointer that is valid for `len` bytes while `self` lives.
    ///
    /// # Panics
    /// If the range is not inside the mapping.
    #[inline]
    pub fn pointer(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.len && len <= self.len - offset, "range outside shared memory");
        self.base.as_ptr().wrapping_add(offset)
    }
}

impl Deref for Mapping {
    type Target = [AtomicU64];

    #[inline]
    fn deref(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is page-aligned, lives as long as `self` and cannot shrink, and any
        // bits are a valid atomic.
        unsafe { std::slice::from_raw_parts(self.base.as_ptr().cast(), self.len / 8) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that `new` mapped, and no borrow of it outlives `self`.
        let _ = unsafe { mm::munmap(self.base.as_ptr().cast(), self.len) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_cannot_resize_it() {
        let fd = create("test", 4096).unwrap();
        assert!(fs::ftruncate(&fd, 0).is_err());
        assert!(fs::ftruncate(&fd, 8192).is_err());
    }

    #[test]
    fn short_and_unsealed_files_are_refused() {
        assert!(Mapping::new(create("test", 4096).unwrap(), 4097).is_err());
        let unsealed = fs::memfd_create("test", MemfdFlags::CLOEXEC).unwrap();
        fs::ftruncate(&unsealed, 4096).unwrap();
        assert!(Mapping::new(unsealed, 4096).is_err());
    }
}
