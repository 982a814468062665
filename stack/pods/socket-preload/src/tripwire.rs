//! Tells, with no system call, that the kernel has carried nothing on a stream's connection.
//!
//! A stream must notice a peer that was killed, a descriptor that was closed behind libc's back,
//! and bytes that either end wrote that way. Each of these makes one of the two sockets readable,
//! before the call that caused it returns. Both are in the connection's tap, the taps are in one
//! epoll instance, and a poll of that by Linux's AIO completes into a ring that this process has
//! mapped.
//!
//! An AIO context makes its process take some 30 ms longer to exit. So there is none until that
//! much has been spent on asking the kernel instead.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::ptr::null_mut;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicPtr, AtomicU32};

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use crate::hidden::Hidden;
use crate::{borrow, real};

const CHECKS_BEFORE: u32 = 16_384;
const RING_MAGIC: u32 = 0xA10A_10A1;
const IOCB_CMD_POLL: u16 = 5;
const BUCKETS: usize = 4096;

/// The start of `struct aio_ring`.
#[repr(C)]
struct Ring {
    _id: u32,
    size: u32,
    head: AtomicU32,
    tail: AtomicU32,
    magic: u32,
}

/// Null while there is none, or none that is armed.
static RING: AtomicPtr<Ring> = AtomicPtr::new(null_mut());
/// Whoever holds it may take completions. Its number is also in `TAPS_FD`.
static TAPS: Mutex<Option<Hidden>> = Mutex::new(None);
static TAPS_FD: AtomicI32 = AtomicI32::new(-1);
/// Changes with the process, as a context does not survive `fork`.
static GENERATION: AtomicU32 = AtomicU32::new(1);
static CHECKS: AtomicU32 = AtomicU32::new(0);
/// How often the streams with each remainder of their id have been named, and all of them.
static TRIPS: [AtomicU32; BUCKETS] = [const { AtomicU32::new(0) }; _];
static TRIPS_OF_ALL: AtomicU32 = AtomicU32::new(0);

pub fn forget() {
    RING.store(null_mut(), Release);
    GENERATION.fetch_add(1, Relaxed);
    CHECKS.store(0, Relaxed);
}

#[inline]
fn ring() -> Option<&'static Ring> {
    // SAFETY: a context is never destroyed, so its ring stays mapped.
    unsafe { RING.load(Acquire).as_ref() }
}

impl Ring {
    #[inline]
    fn is_tripped(&self) -> bool {
        self.head.load(Acquire) != self.tail.load(Acquire)
    }

    fn arm(&self, taps: &Hidden) -> bool {
        // SAFETY: all zeroes is a request. The kernel copies it, and keeps only its address.
        unsafe {
            let mut request: libc::iocb = std::mem::zeroed();
            (request.aio_lio_opcode, request.aio_buf) = (IOCB_CMD_POLL, libc::POLLIN as u64);
            request.aio_fildes = taps.as_raw_fd() as u32;
            let list = [&raw mut request];
            let arguments = [std::ptr::from_ref(self) as _, 1, list.as_ptr() as _, 0, 0, 0];
            real::syscall(libc::SYS_io_submit, arguments) == 1
        }
    }

    /// It stays tripped until the streams have been named, so no other thread slips through.
    fn reset(&self, taps: &Hidden) {
        let mut events = [MaybeUninit::uninit(); 64];
        match epoll::wait(taps, &mut events, Some(&Timespec::default())) {
            Ok((heard @ [_, ..], _)) => {
                heard.iter().for_each(|it| _ = TRIPS[it.data.u64() as usize].fetch_add(1, Release));
            }
            // What was there has been read or closed since, so it could have been any.
            _ => _ = TRIPS_OF_ALL.fetch_add(1, Release),
        }
        if self.arm(taps) {
            self.head.store((self.head.load(Relaxed) + 1) % self.size, Release);
        } else {
            RING.store(null_mut(), Release);
        }
    }
}

fn install() -> Option<()> {
    let mut held = TAPS.try_lock().ok()?;
    let taps = held.insert(Hidden::new(epoll::create(CreateFlags::CLOEXEC).ok()?).ok()?);
    let mut context: *mut Ring = null_mut();
    // SAFETY: the call writes the address of the new context's ring.
    let ring = unsafe {
        real::syscall(libc::SYS_io_setup, [2, (&raw mut context) as _, 0, 0, 0, 0]);
        context.as_ref()?
    };
    TAPS_FD.store(taps.as_raw_fd(), Relaxed);
    (ring.magic == RING_MAGIC && ring.arm(taps)).then(|| RING.store(context, Release))
}

/// One stream's place on the wire.
pub struct Watch {
    bucket: usize,
    /// In which its tap was added, or 0.
    generation: AtomicU32,
    /// The trips that there had been before it was last examined.
    seen: AtomicU32,
}

impl Watch {
    pub fn new(id: u32) -> Self {
        Self { bucket: id as usize % BUCKETS, generation: 0.into(), seen: 0.into() }
    }

    #[inline]
    fn is_added(&self) -> bool {
        self.generation.load(Acquire) == GENERATION.load(Relaxed)
    }

    #[inline]
    fn trips(&self) -> u32 {
        TRIPS[self.bucket].load(Acquire).wrapping_add(TRIPS_OF_ALL.load(Acquire))
    }

    /// Whether nothing has happened since the last [`around`](Self::around).
    #[inline]
    pub fn is_quiet(&self) -> bool {
        ring().is_some_and(|ring| !ring.is_tripped())
            && self.is_added()
            && self.trips() == self.seen.load(Acquire)
    }

    /// Has `examine` ask the kernel, and if that finds the socket, watches for what comes later.
    pub fn around(&self, tap: BorrowedFd, examine: impl FnOnce() -> bool) -> bool {
        let Some(ring) = ring() else {
            if CHECKS.load(Relaxed) <= CHECKS_BEFORE
                && CHECKS.fetch_add(1, Relaxed) == CHECKS_BEFORE
            {
                install();
            }
            return examine();
        };
        if let Ok(Some(taps)) = TAPS.try_lock().as_deref()
            && ring.is_tripped()
        {
            ring.reset(taps);
        }
        let (taps, data) = (borrow(TAPS_FD.load(Relaxed)), EventData::new_u64(self.bucket as u64));
        let is_added =
            self.is_added() || epoll::add(taps, tap, data, EventFlags::IN | EventFlags::ET).is_ok();
        let (trips, is_found) = (self.trips(), examine());
        if is_found && is_added {
            self.seen.store(trips, Release);
            self.generation.store(GENERATION.load(Relaxed), Release);
        }
        is_found
    }

    /// Other processes have the tap too, so closing it would not do this.
    pub fn end(&self, tap: impl AsFd) {
        if self.generation.swap(0, Relaxed) == GENERATION.load(Relaxed) {
            let _ = epoll::delete(borrow(TAPS_FD.load(Relaxed)), tap);
        }
    }
}
