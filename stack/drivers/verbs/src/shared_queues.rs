//! Queues in memory that a forked child shares with its parent.
//!
//! A driver's queues are private pages by default, so a child would post to a copy, and poll one,
//! that the NIC never sees. A parent domain lets us give the driver other memory. Soft-RoCE has
//! none, and would refuse a child's doorbell anyway.

use std::ffi::c_void;
use std::ptr::null_mut;

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use crate::library::{Library, Owned};
use crate::sys::{
    self, CompChannel, Context, CqInitAttrEx, Extensions, Opaque, ParentDomainInitAttr,
};

/// Maps a page more, before the queue, which holds the length for `release`.
extern "C" fn allocate(_: Opaque, _: Opaque, size: usize, alignment: usize, _: u64) -> Opaque {
    let page = rustix::param::page_size();
    let Some(length) = size.checked_add(page).filter(|_| alignment <= page) else {
        return null_mut();
    };
    // SAFETY: the kernel picks the address, and the mapping's first page is ours to write.
    unsafe {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        mmap_anonymous(null_mut(), length, access, MapFlags::SHARED).map_or(null_mut(), |start| {
            start.cast::<usize>().write(length);
            start.byte_add(page)
        })
    }
}

/// # Safety
/// `queue` is from `allocate`, and is not used again.
unsafe extern "C" fn release(_: Opaque, _: Opaque, queue: Opaque, _: u64) {
    // SAFETY: by this function's contract.
    unsafe {
        let start = queue.byte_sub(rustix::param::page_size());
        let _ = munmap(start, start.cast::<usize>().read());
    }
}

pub(crate) struct SharedQueues {
    /// It stands for the protection domain, whose keys are good in it.
    pub domain: Owned<c_void>,
    create_queue: unsafe extern "C" fn(*mut Context, *mut CqInitAttrEx) -> Opaque,
}

impl SharedQueues {
    /// `None` if the driver has no parent domains.
    ///
    /// # Safety
    /// `domain` is of `context`, and both outlive the result.
    pub unsafe fn of(library: &Library, context: *mut Context, domain: Opaque) -> Option<Self> {
        let mut wanted = ParentDomainInitAttr {
            pd: domain,
            comp_mask: sys::IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS,
            alloc: Some(allocate),
            free: Some(release),
            ..Default::default()
        };
        // SAFETY: as the header's `verbs_get_ctx_op`. That mark says that extensions lie before the
        // context, and their last word how many there are.
        unsafe {
            ((*context).abi_compat == usize::MAX).then_some(())?;
            let extensions = context.cast::<Extensions>().wrapping_sub(1);
            let size = context.cast::<usize>().sub(1).read();
            (size >= size_of::<Extensions>() + size_of::<Context>()).then_some(())?;
            let create_queue = (*extensions).create_cq_ex?;
            let raw = (*extensions).alloc_parent_domain?(context, &mut wanted);
            let domain = Owned::new("make a parent domain", raw, library.ibv_dealloc_pd).ok()?;
            Some(Self { domain, create_queue })
        }
    }

    /// # Safety
    /// As for `ibv_create_cq`, whose result this can stand for.
    pub unsafe fn create_queue(
        &self,
        context: *mut Context,
        capacity: u32,
        channel: *mut CompChannel,
    ) -> Opaque {
        let mut wanted = CqInitAttrEx {
            cqe: capacity,
            channel,
            wc_flags: sys::IBV_WC_STANDARD_FLAGS.into(),
            comp_mask: sys::IBV_CQ_INIT_ATTR_MASK_PD,
            parent_domain: self.domain.raw,
            ..Default::default()
        };
        // SAFETY: by this function's contract.
        unsafe { (self.create_queue)(context, &mut wanted) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_parent_sees_what_its_child_writes_to_a_queue() {
        let queue = allocate(null_mut(), null_mut(), 8, 64, 0).cast::<u64>();
        assert!(!queue.is_null() && queue.addr().is_multiple_of(64));
        // SAFETY: the queue has room for a word, and the child only writes that and leaves.
        unsafe {
            assert_eq!(*queue, 0);
            match libc::fork() {
                0 => {
                    queue.write_volatile(7);
                    libc::_exit(0)
                }
                child => libc::waitpid(child, null_mut(), 0),
            };
            assert_eq!(queue.read_volatile(), 7);
            release(null_mut(), null_mut(), queue.cast(), 0);
        }
    }
}
