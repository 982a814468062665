//! Comch's fast path: a producer writes straight into the buffers of the other side's consumer.

use std::cell::RefCell;
use std::io;
use std::ptr::null_mut;
use std::rc::Rc;

use super::line::Line;
use crate::call::{Failure, Owned};
use crate::context::{self, Context};
use crate::memory::{Buffer, Inventory, Slots};
use crate::stream::{DEPTH, MESSAGE};
use crate::sys::{self, doca_comch_consumer, doca_comch_producer, doca_data};
use crate::{Device, Memory, Progress};

/// The tasks of a producer or a consumer, each of which has a slot of `memory`.
struct Tasks {
    /// By slot.
    running: RefCell<[Option<Buffer>; DEPTH]>,
    inventory: Inventory,
    memory: Memory,
    line: Rc<Line>,
}

impl Tasks {
    fn new(device: &Device, slots: &Slots<MESSAGE>, line: &Rc<Line>) -> io::Result<Self> {
        Ok(Self {
            running: RefCell::default(),
            inventory: Inventory::new(device, DEPTH)?,
            memory: slots.register(device, true)?,
            line: line.clone(),
        })
    }
}

struct Inbox {
    tasks: Tasks,
    slots: Slots<MESSAGE>,
    unposted: RefCell<Vec<usize>>,
}

pub(super) struct Polled {
    producer: Context<doca_comch_producer, Tasks>,
    consumer: Context<doca_comch_consumer, Inbox>,
}

unsafe extern "C" fn on_sent(
    task: *mut sys::doca_comch_producer_task_send,
    _: doca_data,
    data: doca_data,
) {
    // SAFETY: DOCA calls this once for each task of a `Polled`'s producer.
    let (tasks, (slot, outcome)) = unsafe {
        let task = sys::doca_comch_producer_task_send_as_task(task);
        (context::state::<Tasks>(data), context::finish(task))
    };
    tasks.running.borrow_mut()[slot] = None;
    tasks.line.on_sent(slot, outcome);
}

unsafe extern "C" fn on_received(
    task: *mut sys::doca_comch_consumer_task_post_recv,
    _: doca_data,
    data: doca_data,
) {
    // SAFETY: DOCA calls this once for each task of a `Polled`'s consumer.
    let (inbox, (slot, outcome)) = unsafe {
        let task = sys::doca_comch_consumer_task_post_recv_as_task(task);
        (context::state::<Inbox>(data), context::finish(task))
    };
    let buffer = inbox.tasks.running.borrow_mut()[slot].take().expect("it was posted");
    inbox.unposted.borrow_mut().push(slot);
    // SAFETY: the buffer is live.
    match outcome.and_then(|()| unsafe { get!(doca_buf_get_data_len(buffer.raw())) }) {
        Ok(len @ ..=MESSAGE) => {
            let message = &mut [0; MESSAGE][..len];
            inbox.slots.read(slot, message);
            inbox.tasks.line.on_message(message);
        }
        _ => inbox.tasks.line.close(),
    }
}

impl Polled {
    /// It can send once both sides have started, which takes some polls and flushes.
    pub fn start(device: &Device, progress: &Progress, line: &Rc<Line>) -> io::Result<Self> {
        let connection = line.connection().ok_or(io::ErrorKind::NotConnected)?;
        let (slots, depth) = (Slots::new(DEPTH)?, DEPTH as u32);
        let sends = Tasks::new(device, &line.outbox, line)?;
        let inbox = Inbox {
            tasks: Tasks::new(device, &slots, line)?,
            slots,
            unposted: RefCell::new((0..DEPTH).collect()),
        };
        // SAFETY: the connection is live, each object is configured while idle, and its state keeps
        // its memory registered. Whoever owns the result drops it before the connection's hub.
        unsafe {
            let raw = get!(doca_comch_producer_create(connection))?;
            let object = Owned::new(raw, sys::doca_comch_producer_destroy);
            let producer = Context::new(object, sys::doca_comch_producer_as_ctx, progress, sends)?;
            let done = Some(on_sent as _);
            call!(doca_comch_producer_task_send_set_conf(raw, done, done, depth))?;
            producer.start()?;

            let raw = get!(doca_comch_consumer_create(connection, inbox.tasks.memory.raw()))?;
            let object = Owned::new(raw, sys::doca_comch_consumer_destroy);
            let consumer = Context::new(object, sys::doca_comch_consumer_as_ctx, progress, inbox)?;
            let done = Some(on_received as _);
            call!(doca_comch_consumer_task_post_recv_set_conf(raw, done, done, depth))?;
            consumer.start()?;
            Ok(Self { producer, consumer })
        }
    }

    /// Posts the vacant receive buffers, and sends what is due.
    pub fn flush(&self) {
        let line = &self.producer.line;
        if self.producer.has_ended() || self.consumer.has_ended() {
            return line.close();
        }
        if self.consumer.is_running() {
            let is_posted =
                |slot| crate::call::started(self.post(slot)).inspect_err(|it| line.fail(it));
            let mut unposted = self.consumer.unposted.borrow_mut();
            while unposted.pop_if(|slot| is_posted(*slot).unwrap_or(false)).is_some() {}
        }
        if let Some(to) = line.consumer.get().filter(|_| self.producer.is_running()) {
            let send = |message: &[u8]| line.send(message, |it| self.send(it, message.len(), to));
            line.stream.borrow_mut().drain(send);
        }
    }

    fn post(&self, slot: usize) -> Result<(), Failure> {
        let (consumer, tasks) = (self.consumer.raw(), &self.consumer.tasks);
        let buffer =
            tasks.inventory.empty(Slots::<MESSAGE>::range(&tasks.memory, slot, MESSAGE))?;
        // SAFETY: the consumer is running, and `running` keeps the buffer until the callback.
        unsafe {
            let task = get!(doca_comch_consumer_task_post_recv_alloc_init(consumer, buffer.raw()))?;
            context::submit(sys::doca_comch_consumer_task_post_recv_as_task(task), slot, true)?;
        }
        tasks.running.borrow_mut()[slot] = Some(buffer);
        Ok(())
    }

    /// Fails as busy while the other side has no buffer posted.
    fn send(&self, slot: usize, len: usize, to: u32) -> Result<(), Failure> {
        let tasks = &self.producer;
        let buffer = tasks.inventory.full(Slots::<MESSAGE>::range(&tasks.memory, slot, len))?;
        // SAFETY: the producer is running, and `running` keeps the buffer until the callback.
        unsafe {
            let (producer, bytes) = (self.producer.raw(), buffer.raw());
            let task =
                get!(doca_comch_producer_task_send_alloc_init(producer, bytes, null_mut(), 0, to))?;
            context::submit(sys::doca_comch_producer_task_send_as_task(task), slot, true)?;
        }
        tasks.running.borrow_mut()[slot] = Some(buffer);
        Ok(())
    }

    /// Begins to stop, and returns whether it can be dropped without waiting.
    pub fn stop(&self) -> bool {
        self.producer.stop() & self.consumer.stop()
    }
}
