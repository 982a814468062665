//! Shared memory whose size nobody can change: a sealed memfd, or a devdax device.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Deref;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::AtomicU64;

use rustix::fs::{self, FileType, MemfdFlags, SealFlags};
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

/// Opens a devdax device, through which a host and its DPU can see the same memory.
pub fn open_window(path: &Path) -> io::Result<OwnedFd> {
    let open = || {
        let fd = OwnedFd::from(File::options().read(true).write(true).open(path)?);
        fixed_size(&fd).map(|_| fd)
    };
    open().map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", path.display())))
}

fn fixed_size(fd: impl AsFd) -> io::Result<usize> {
    let stat = fs::fstat(&fd)?;
    let size = if FileType::from_raw_mode(stat.st_mode) == FileType::CharacterDevice {
        let (major, minor) = (fs::major(stat.st_rdev), fs::minor(stat.st_rdev));
        let text = std::fs::read_to_string(format!("/sys/dev/char/{major}:{minor}/size"));
        text.ok().and_then(|text| text.trim().parse().ok())
    } else {
        let is_sealed = fs::fcntl_get_seals(&fd).is_ok_and(|it| it.contains(SealFlags::SHRINK));
        is_sealed.then_some(stat.st_size as usize)
    };
    size.ok_or_else(|| io::Error::other("neither a devdax device nor sealed against shrinking"))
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
        let len = fixed_size(&fd)?;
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
