//! What the callbacks know of one connection.

use std::cell::{Cell, RefCell};
use std::io;

use crate::call::Failure;
use crate::memory::Slots;
use crate::stream::{DEPTH, MESSAGE, Stream};
use crate::sys::doca_comch_connection;

pub(super) type Connection = *mut doca_comch_connection;

pub(super) struct Line {
    pub stream: RefCell<Stream>,
    /// Set from the cookie's arrival for as long as DOCA keeps the connection.
    pub attached: Cell<Option<Connection>>,
    /// The other side's consumer.
    pub consumer: Cell<Option<u32>>,
    /// Holds each message until it has been sent.
    pub outbox: Slots<MESSAGE>,
    free_slots: RefCell<Vec<usize>>,
    /// Nothing more is sent. What the peer had sent by then is still taken.
    is_broken: Cell<bool>,
    is_violated: Cell<bool>,
}

impl Line {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            stream: RefCell::default(),
            attached: Cell::new(None),
            consumer: Cell::new(None),
            outbox: Slots::new(DEPTH)?,
            free_slots: RefCell::new((0..DEPTH).collect()),
            is_broken: Cell::new(false),
            is_violated: Cell::new(false),
        })
    }

    /// The connection, if it can be used.
    pub fn connection(&self) -> Option<Connection> {
        self.attached.get().filter(|_| !self.is_broken())
    }

    pub fn is_broken(&self) -> bool {
        self.is_broken.get()
    }

    pub fn close(&self) {
        self.is_broken.set(true);
    }

    pub fn fail(&self, error: &io::Error) {
        if !self.is_broken.replace(true) {
            eprintln!("offpath: closing a Comch channel: {error}");
        }
    }

    pub fn can_send(&self) -> bool {
        self.connection().is_some() && !self.free_slots.borrow().is_empty()
    }

    /// Whether every send has finished.
    pub fn is_quiet(&self) -> bool {
        self.free_slots.borrow().len() == DEPTH
    }

    /// Puts a message in a slot, for `submit` to start a task on. Returns whether that happened.
    pub fn send(&self, message: &[u8], submit: impl FnOnce(usize) -> Result<(), Failure>) -> bool {
        let Some(slot) = self.free_slots.borrow_mut().pop() else { return false };
        self.outbox.write(slot, message);
        let started = crate::call::started(submit(slot)).inspect_err(|error| self.fail(error));
        let started = started.unwrap_or(false);
        if !started {
            self.free_slots.borrow_mut().push(slot);
        }
        started
    }

    pub fn on_sent(&self, slot: usize, outcome: Result<(), Failure>) {
        self.free_slots.borrow_mut().push(slot);
        if outcome.is_err() {
            self.close();
        }
    }

    pub fn on_message(&self, message: &[u8]) {
        if !self.is_violated.get() && self.stream.borrow_mut().deliver(message).is_err() {
            self.is_violated.set(true);
            self.fail(&io::Error::other("the peer ignored flow control"));
        }
    }
}
