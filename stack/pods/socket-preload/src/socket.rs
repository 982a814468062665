//! A TCP socket that this process has made or accepted, and its way into shared memory.
//!
//! While it is on the kernel its calls are only counted, so a short connection costs no system
//! call.

mod promotion;
mod registrations;

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use offpath_socket_memory::Role;

pub use self::promotion::{judge, weight};
use self::registrations::Record;
use crate::broker::{Pending, Slot};
use crate::holders::Holders;
use crate::stream::Stream;

#[derive(Clone, Copy)]
pub enum Direction {
    Input,
    Output,
}

enum Phase {
    /// With the stream that it last was, on which other threads may still be waiting.
    Plain(Weak<Stream>),
    Applied(Pending),
    /// Until the peer has been granted the slot too.
    Offered(Slot),
    Attached(Weak<Stream>),
}

struct State {
    phase: Phase,
    /// Where it is registered with epoll.
    records: Vec<Record>,
    /// How many calls to let pass before the next look at the phase.
    pause: u64,
    /// How often it has been turned away, or come back from shared memory too soon.
    setbacks: u32,
}

pub struct Socket {
    role: Role,
    /// It stays with the kernel for good.
    is_barred: AtomicBool,
    /// Its descriptors have a stream in the table.
    is_attached: AtomicBool,
    /// The program has waited for it through libc, and so presumably always does.
    pub is_awaited: AtomicBool,
    /// By direction, the calls that the kernel is serving, which would not see shared memory.
    in_kernel: [AtomicU32; 2],
    /// By [`weight`], and at what count the phase is next looked at.
    calls: AtomicU64,
    due: AtomicU64,
    /// How many this process has.
    pub descriptors: AtomicU32,
    pub holders: Holders,
    state: Mutex<State>,
}

/// A call that the kernel is serving.
pub struct InKernel(Arc<Socket>, Direction);

impl InKernel {
    #[inline]
    pub fn socket(&self) -> &Arc<Socket> {
        &self.0
    }
}

impl Drop for InKernel {
    #[inline]
    fn drop(&mut self) {
        self.0.in_kernel[self.1 as usize].fetch_sub(1, SeqCst);
    }
}

impl Socket {
    pub fn new(role: Role) -> Arc<Self> {
        let state =
            State { phase: Phase::Plain(Weak::new()), records: Vec::new(), pause: 1, setbacks: 0 };
        Arc::new(Self {
            role,
            is_barred: false.into(),
            is_attached: false.into(),
            is_awaited: false.into(),
            in_kernel: Default::default(),
            calls: 0.into(),
            due: promotion::threshold().into(),
            descriptors: 1.into(),
            holders: Holders::default(),
            state: Mutex::new(state),
        })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    pub fn is_barred(&self) -> bool {
        self.is_barred.load(SeqCst)
    }

    /// Keeps it on the kernel, also in the processes that it has been forked to or from.
    pub fn bar(&self) {
        self.is_barred.store(true, SeqCst);
        self.holders.stay();
    }

    /// For a caller that has found it in the table, where another thread is just replacing it.
    pub fn stream(&self) -> Option<Arc<Stream>> {
        if !self.is_attached.load(SeqCst) {
            return None;
        }
        if let Phase::Attached(stream) = &self.state().phase { stream.upgrade() } else { None }
    }

    /// Begins a call on the kernel, unless it has just become a stream.
    #[inline]
    pub fn enter(self: Arc<Self>, direction: Direction) -> Result<InKernel, Arc<Stream>> {
        self.in_kernel[direction as usize].fetch_add(1, SeqCst);
        let call = InKernel(self, direction);
        call.0.stream().map_or(Ok(call), Err)
    }

    /// Whether every call in this direction, now and from now on, looks at shared memory.
    pub fn is_clear(&self, direction: Direction) -> bool {
        self.is_attached.load(SeqCst) && self.in_kernel[direction as usize].load(SeqCst) == 0
    }

    /// Whether closing one descriptor closes the connection.
    #[inline]
    pub fn has_one_descriptor(&self) -> bool {
        self.descriptors.load(Relaxed) == 1 && !self.holders.is_shared()
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if let Ok(State { phase: Phase::Applied(_) | Phase::Offered(_), .. }) = self.state.get_mut()
        {
            judge(0);
        }
    }
}
