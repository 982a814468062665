//! Buffers as owned values: dropping one frees it, and handing it over consumes it.
#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::ops::{Deref, DerefMut};
use std::rc::Rc;
use std::{fmt, io, slice};

use offpath_os::clock::{self, Nanos};
use offpath_os::fork::Origin;
use offpath_wire::{BufferRef, Error, InstanceId};

use crate::state::Word;
use crate::{ENGINE, Pool, State};

/// How many just-freed buffers to try first, while they are still in this core's cache.
const WARM: usize = 256;
/// For this long after a search has found nothing, each looks at only the next few buffers.
const STILL_EMPTY: Nanos = 50_000;
const GLANCE: u32 = 64;

#[derive(Debug)]
struct Holdings {
    pool: Pool,
    id: InstanceId,
    origin: Origin,
    warm: RefCell<Vec<u16>>,
    cursor: Cell<u32>,
    /// When a search last found nothing, unless one has found something since.
    found_empty: Cell<Option<Nanos>>,
}

/// One instance's access to a pool.
#[derive(Clone, Debug)]
pub struct Holder(Rc<Holdings>);

impl Holder {
    pub fn new(pool: Pool, id: InstanceId) -> Self {
        // Instances start far apart, so that they do not fight over the same ownership words.
        let cursor = Cell::new(id.wrapping_mul(0x9e37_79b9) % pool.layout().buffers);
        let warm = RefCell::new(Vec::with_capacity(WARM));
        Self(Rc::new(Holdings {
            pool,
            id,
            origin: Origin::here(),
            warm,
            cursor,
            found_empty: Cell::new(None),
        }))
    }

    pub fn pool(&self) -> &Pool {
        &self.0.pool
    }

    pub fn id(&self) -> InstanceId {
        self.0.id
    }

    /// Whether this is a forked child's copy, which must not act in its parent's name.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.0.origin.is_inherited()
    }

    /// Takes a free buffer, of length zero.
    #[inline]
    pub fn alloc(&self) -> Result<Buffer, Error> {
        if self.is_inherited() {
            return Err(Error::Detached);
        }
        while let Some(index) = self.0.warm.borrow_mut().pop() {
            if let Some(buffer) = self.take_if_free(index) {
                return Ok(buffer);
            }
        }
        let (start, count) = (self.0.cursor.get(), self.pool().layout().buffers);
        let is_empty = self.0.found_empty.get().is_some_and(|at| clock::now() < at + STILL_EMPTY);
        let span = if is_empty { count.min(GLANCE) } else { count };
        for index in (start..count).chain(0..start).take(span as usize) {
            if let Some(buffer) = self.take_if_free(index as u16) {
                self.0.cursor.set(index);
                self.0.found_empty.set(None);
                return Ok(buffer);
            }
        }
        self.0.cursor.set((start + span) % count);
        if !is_empty {
            self.0.found_empty.set(Some(clock::now()));
        }
        Err(Error::Exhausted)
    }

    #[inline]
    fn take_if_free(&self, index: u16) -> Option<Buffer> {
        let word = self.pool().load(index);
        if word.state() == State::Free { self.take(index, word, 0) } else { None }
    }

    /// Takes a buffer that `sender`, an instance or [`ENGINE`], says it has handed over. Returns
    /// `None` if the pool disagrees: the descriptor is stale or false.
    #[inline]
    pub fn claim(&self, sender: InstanceId, buffer: BufferRef, len: u32) -> Option<Buffer> {
        let layout = self.pool().layout();
        if !layout.holds(buffer.index, len) {
            return None;
        }
        prefetch(self.pool().0.mapping.pointer(layout.offset(buffer.index) as usize, 0));
        let state = match sender {
            ENGINE => match self.pool().load(buffer.index).state() {
                state @ State::Handed { to: ENGINE, .. } => state,
                _ => return None,
            },
            from => State::Handed { from, to: self.id() },
        };
        self.take(buffer.index, Word::new(state, buffer.generation), len)
    }

    #[inline]
    fn take(&self, index: u16, word: Word, len: u32) -> Option<Buffer> {
        let (pool, generation) = (self.pool(), word.generation());
        let (offset, capacity) = (pool.layout().offset(index), pool.layout().buffer_size);
        pool.replace(index, word, Word::new(State::Held(self.id()), generation)).then(|| Buffer {
            holder: Some(self.clone()),
            data: pool.0.mapping.pointer(offset as usize, capacity as usize),
            len,
            capacity,
            name: BufferRef { index, generation },
        })
    }
}

/// Lets the payload's first line travel between cores while the ownership word does.
#[inline]
fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 has SSE.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
    let _ = address;
}

/// A buffer that this process owns. It dereferences to the bytes in use.
pub struct Buffer {
    holder: Option<Holder>,
    data: *mut u8,
    len: u32,
    capacity: u32,
    name: BufferRef,
}

impl Buffer {
    /// A payload of no bytes that takes nothing from a pool and cannot grow.
    pub const fn empty() -> Self {
        let name = BufferRef { index: 0, generation: 0 };
        Self { holder: None, data: std::ptr::dangling_mut(), len: 0, capacity: 0, name }
    }

    /// A copy in private memory, with the same capacity. Its buffer is free for others.
    #[cold]
    pub fn spill(self) -> Self {
        if self.holder.is_none() {
            return self;
        }
        let mut bytes = vec![0; self.capacity()].into_boxed_slice();
        bytes[..self.len()].copy_from_slice(&self);
        let (data, Self { len, capacity, name, .. }) = (Box::into_raw(bytes).cast(), &self);
        Self { holder: None, data, len: *len, capacity: *capacity, name: *name }
    }

    #[inline]
    pub fn capacity(&self) -> usize {
        self.capacity as usize
    }

    /// Whether it lies in `holder`'s pool and is that instance's to send.
    #[inline]
    pub fn belongs_to(&self, holder: &Holder) -> bool {
        self.holder.as_ref().is_some_and(|ours| Rc::ptr_eq(&ours.0, &holder.0))
    }

    #[inline]
    pub fn clear(&mut self) {
        self.len = 0;
    }

    /// Sets the length without touching any byte. Growing shows what the tenant last left there.
    #[inline]
    pub fn set_len(&mut self, len: usize) -> Result<(), Error> {
        if len > self.capacity() {
            return Err(Error::TooLarge);
        }
        self.len = len as u32;
        Ok(())
    }

    /// Adds all of `bytes` or none.
    #[inline]
    pub fn append(&mut self, bytes: &[u8]) -> Result<(), Error> {
        let start = self.len as usize;
        self.set_len(start + bytes.len())?;
        self[start..].copy_from_slice(bytes);
        Ok(())
    }

    /// Marks the buffer for `next`, and returns the name to put in the descriptor.
    ///
    /// # Panics
    /// Unless it lies in a pool.
    #[inline]
    pub fn hand_to(mut self, next: InstanceId) -> BufferRef {
        let holder = self.holder.take().expect("an empty payload has no buffer to hand over");
        // The engine remembers the last generation that it saw of each buffer. Counting only its
        // turns keeps that memory from going stale enough to match again.
        let generation = self.name.generation.wrapping_add((next == ENGINE).into());
        let handed = State::Handed { from: holder.id(), to: next };
        self.leave(&holder, Word::new(handed, generation));
        self.capacity = 0;
        BufferRef { index: self.name.index, generation }
    }

    #[inline]
    fn leave(&self, holder: &Holder, word: Word) {
        if !holder.is_inherited() {
            let held = Word::new(State::Held(holder.id()), self.name.generation);
            holder.pool().replace(self.name.index, held, word);
        }
    }
}

impl Drop for Buffer {
    #[inline]
    fn drop(&mut self) {
        if let Some(holder) = self.holder.take() {
            self.leave(&holder, Word::new(State::Free, self.name.generation));
            let mut warm = holder.0.warm.borrow_mut();
            if warm.len() < WARM {
                warm.push(self.name.index);
            }
        } else if self.capacity > 0 {
            let bytes = std::ptr::slice_from_raw_parts_mut(self.data, self.capacity());
            // SAFETY: only `spill` leaves a capacity without a holder, and it made this box.
            drop(unsafe { Box::from_raw(bytes) });
        }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: `len` is within the range that `take` checked, `holder` keeps it mapped, and the
        // ownership word tells every other process to leave it alone.
        unsafe { slice::from_raw_parts(self.data, self.len as usize) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and the compare-and-swap in `take` admits one `Buffer` at a time.
        unsafe { slice::from_raw_parts_mut(self.data, self.len as usize) }
    }
}

impl io::Write for Buffer {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.append(bytes).map(|()| bytes.len()).map_err(io::Error::other)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl fmt::Write for Buffer {
    #[inline]
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.append(text.as_bytes()).map_err(|_| fmt::Error)
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Buffer({} of {} bytes)", self.len, self.capacity)
    }
}
