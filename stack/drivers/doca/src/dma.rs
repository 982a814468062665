//! Copies by the DPU's DMA engine, between its own memory and the host's.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;

use slab::Slab;

use crate::call::{Failure, Owned};
use crate::context::{self, Context, NO_DATA};
use crate::memory::{Buffer, Inventory};
use crate::sys::{self, doca_data, doca_dma, doca_dma_task_memcpy};
use crate::{Device, Progress, Range};

const DEPTH: u32 = 1024;

struct State {
    running: RefCell<Slab<(u64, [Buffer; 2])>>,
    finished: RefCell<VecDeque<(u64, Result<(), Failure>)>>,
    inventory: Inventory,
}

pub struct Dma {
    context: Context<doca_dma, State>,
    longest: usize,
}

unsafe extern "C" fn on_copied(task: *mut doca_dma_task_memcpy, _: doca_data, data: doca_data) {
    // SAFETY: DOCA calls this once for each task of a `Dma`.
    let (state, (key, outcome)) = unsafe {
        (context::state::<State>(data), context::finish(sys::doca_dma_task_memcpy_as_task(task)))
    };
    let (tag, _buffers) = state.running.borrow_mut().remove(key);
    state.finished.borrow_mut().push_back((tag, outcome));
}

impl Dma {
    pub fn start(device: &Device, progress: &Progress) -> io::Result<Self> {
        // SAFETY: the object is configured while idle, and its inventory keeps the device open.
        unsafe {
            let object = Owned::new(get!(doca_dma_create(device.raw()))?, sys::doca_dma_destroy);
            let depth = DEPTH.min(get!(doca_dma_cap_get_max_num_tasks(object.raw()))?);
            let longest = get!(doca_dma_cap_task_memcpy_get_max_buf_size(device.info()))? as usize;
            let state = State {
                running: RefCell::new(Slab::with_capacity(depth as usize)),
                finished: RefCell::default(),
                inventory: Inventory::new(device, 2 * depth as usize)?,
            };
            let context = Context::new(object, sys::doca_dma_as_ctx, progress, state)?;
            let done = Some(on_copied as _);
            call!(doca_dma_task_memcpy_set_conf(context.raw(), done, done, depth))?;
            context.start()?;
            Ok(Self { context, longest })
        }
    }

    /// The most bytes in one copy.
    pub fn longest(&self) -> usize {
        self.longest
    }

    /// Starts a copy of at least one byte, which may wait for `flush`. Returns false if too many
    /// are running.
    pub fn copy(&self, from: Range, to: Range, tag: u64) -> io::Result<bool> {
        if !self.context.is_running() {
            return Err(io::Error::other("the DMA engine has stopped after an error"));
        }
        crate::call::started(self.submit(from, to, tag))
    }

    fn submit(&self, from: Range, to: Range, tag: u64) -> Result<(), Failure> {
        let (from, to) = (self.context.inventory.full(from)?, self.context.inventory.empty(to)?);
        let (dma, mut running) = (self.context.raw(), self.context.running.borrow_mut());
        // SAFETY: the context is running, and `running` keeps both buffers until the callback.
        unsafe {
            let task = get!(doca_dma_task_memcpy_alloc_init(dma, from.raw(), to.raw(), NO_DATA))?;
            context::submit(sys::doca_dma_task_memcpy_as_task(task), running.vacant_key(), false)?;
        }
        running.insert((tag, [from, to]));
        Ok(())
    }

    pub fn flush(&self) {
        self.context.flush();
    }

    /// The tag of a copy that a poll has found finished, and how it ended.
    pub fn next(&self) -> Option<(u64, io::Result<()>)> {
        let (tag, outcome) = self.context.finished.borrow_mut().pop_front()?;
        Some((tag, outcome.map_err(Into::into)))
    }
}
