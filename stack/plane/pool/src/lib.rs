//! A tenant's shared buffers on one node, and the record of who owns each.
//!
//! ```
//! use offpath_pool::{Holder, Pool};
//! use offpath_wire::Layout;
//!
//! let pool = Pool::create("shop", Layout { buffers: 8, buffer_size: 4096 }, false)?;
//! let (alice, bob) = (pool.admit(), pool.admit());
//! let sender = Holder::new(pool.clone(), alice);
//! let receiver = Holder::new(pool, bob);
//!
//! let mut buffer = sender.alloc()?;
//! buffer.append(b"hello")?;
//! let handed = buffer.hand_to(bob);
//! assert_eq!(&receiver.claim(alice, handed, 5).unwrap()[..], b"hello");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! There is no free list for a crash to break: a buffer's whole state is one atomic word. A
//! hand-over takes two steps, the sender's mark and the receiver's claim, so at every instant the
//! word names everybody who might know of the buffer.
//!
//! A tenant's functions trust one another. One that ignores the ownership words can change bytes
//! under a sibling's slice, but can never move an access outside the pool.

mod buffer;
mod dma;
mod lease;
mod state;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

pub use buffer::{Buffer, Holder};
pub use dma::Dma;
pub use lease::Lease;
use offpath_os::shm::{self, Mapping};
use offpath_wire::{BufferRef, InstanceId, Layout};
use state::Word;
pub use state::{AGENT, ENGINE, State};

#[derive(Debug)]
struct Shared {
    fd: OwnedFd,
    mapping: Mapping,
    layout: Layout,
}

/// A mapped pool. Clones share the mapping.
#[derive(Clone, Debug)]
pub struct Pool(Arc<Shared>);

impl Pool {
    /// Makes a pool with every buffer free, on huge pages if `try_huge` and there are enough.
    pub fn create(tenant: &str, layout: Layout, try_huge: bool) -> io::Result<Self> {
        let (name, len) = (format!("offpath-pool-{tenant}"), layout.total_bytes() as usize);
        if try_huge
            && let Ok(pool) = shm::create_huge(&name, len).and_then(|fd| Self::open(fd, layout))
        {
            return Ok(pool);
        }
        Self::open(shm::create(&name, len)?, layout)
    }

    /// Makes a pool in memory that outlives its users, and wipes all that the last one left.
    pub fn create_in(window: OwnedFd, layout: Layout) -> io::Result<Self> {
        let pool = Self::open(window, layout)?;
        pool.0.mapping.iter().for_each(|word| word.store(0, Relaxed));
        Ok(pool)
    }

    /// The layout comes from the control plane, because tenants can write anything in the pool.
    pub fn open(fd: OwnedFd, layout: Layout) -> io::Result<Self> {
        let mapping = Mapping::new(&fd, layout.total_bytes() as usize)?;
        Ok(Self(Arc::new(Shared { fd, mapping, layout })))
    }

    #[inline]
    pub fn layout(&self) -> Layout {
        self.0.layout
    }

    /// A new instance id. The counter lives in the pool, so it outlasts an agent.
    pub fn admit(&self) -> InstanceId {
        state::nth_instance(self.0.mapping[0].fetch_add(1, Relaxed))
    }

    #[inline]
    fn words(&self) -> &[AtomicU64] {
        &self.0.mapping[Layout::HEADER_WORDS..][..self.0.layout.buffers as usize]
    }

    #[inline]
    fn load(&self, index: u16) -> Word {
        Word(self.words()[usize::from(index)].load(Acquire))
    }

    #[inline]
    fn replace(&self, index: u16, old: Word, new: Word) -> bool {
        self.words()[usize::from(index)].compare_exchange(old.0, new.0, AcqRel, Relaxed).is_ok()
    }

    /// Every buffer, and its state at the moment of reading.
    pub fn states(&self) -> impl Iterator<Item = (BufferRef, State)> {
        (0..self.0.layout.buffers).map(|index| {
            let word = self.load(index as u16);
            (BufferRef { index: index as u16, generation: word.generation() }, word.state())
        })
    }

    /// How many buffers are not free.
    pub fn taken(&self) -> u32 {
        self.states().filter(|(_, state)| *state != State::Free).count() as u32
    }

    /// By a sample of its buffers, so that it is cheap.
    pub fn is_nearly_full(&self) -> bool {
        const SAMPLE: u32 = 16;
        let sample = (0..SAMPLE).map(|it| self.load((it * self.layout().buffers / SAMPLE) as u16));
        sample.filter(|word| word.state() == State::Free).count() <= SAMPLE as usize / 4
    }

    /// Frees each buffer whose state `is_orphan` picks. The new generation voids any descriptor
    /// that still names it.
    pub fn reclaim(&self, is_orphan: impl Fn(State) -> bool) {
        for (buffer, state) in self.states() {
            if state != State::Free && is_orphan(state) {
                self.free(buffer, state);
            }
        }
    }

    /// Frees a buffer that the engine gives up, unless a function has claimed it meanwhile.
    pub fn release_from_engine(&self, buffer: BufferRef) {
        if self.layout().holds(buffer.index, 0)
            && let state @ State::Handed { to: ENGINE, .. } = self.load(buffer.index).state()
        {
            self.free(buffer, state);
        }
    }

    fn free(&self, BufferRef { index, generation }: BufferRef, state: State) {
        let free = Word::new(State::Free, generation.wrapping_add(1));
        self.replace(index, Word::new(state, generation), free);
    }
}

impl AsFd for Pool {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.fd.as_fd()
    }
}
