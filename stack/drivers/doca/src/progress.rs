//! DOCA's progress engine, which runs the callbacks of the contexts that are connected to it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::rc::Rc;
use std::thread;
use std::time::{Duration, Instant};

use crate::call::Owned;
use crate::sys::{self, doca_pe};

/// The most steps in one poll, so that a flood cannot hold up the caller's other work.
const BATCH: usize = 256;
const NAP: Duration = Duration::from_micros(100);

/// Clones share one engine. Watch it for input; it has some after `arm` once there is work.
#[derive(Clone)]
pub struct Progress {
    engine: Rc<Owned<doca_pe>>,
    handle: RawFd,
}

impl Progress {
    pub fn new() -> io::Result<Self> {
        crate::load()?;
        // SAFETY: each call gets the engine that the first one made.
        unsafe {
            let engine = Owned::new(get!(doca_pe_create())?, sys::doca_pe_destroy);
            // Our loops poll whether or not they were woken. In this mode that reaches every
            // context, and arming clears the last notification.
            call!(doca_pe_set_event_mode(engine.raw(), sys::DOCA_PE_EVENT_MODE_PROGRESS_ALL))?;
            let handle = get!(doca_pe_get_notification_handle(engine.raw()))?;
            Ok(Self { engine: Rc::new(engine), handle })
        }
    }

    pub(crate) fn raw(&self) -> *mut doca_pe {
        self.engine.raw()
    }

    /// Runs the callbacks that are due. Returns whether there were any.
    pub fn poll(&self) -> bool {
        // SAFETY: the engine is live, and no callback of this crate polls or drops a context.
        (0..BATCH).take_while(|_| unsafe { sys::doca_pe_progress(self.raw()) } != 0).count() > 0
    }

    /// Prepares to sleep. Returns false if there is work to do first.
    pub fn arm(&self) -> bool {
        // SAFETY: the engine is live.
        let armed = unsafe { call!(doca_pe_request_notification(self.raw())) }.is_ok();
        // What completed before the request may never be announced.
        armed && !self.poll()
    }

    /// Blocks until `is_done`, and returns false if that takes too long. Not for the data path.
    pub(crate) fn poll_until(
        &self,
        time_limit: Duration,
        mut is_done: impl FnMut() -> bool,
    ) -> bool {
        let give_up = Instant::now() + time_limit;
        while !is_done() {
            if Instant::now() > give_up {
                return false;
            }
            if !self.poll() {
                thread::sleep(NAP);
            }
        }
        true
    }
}

impl AsFd for Progress {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the engine keeps its descriptor open until it is destroyed.
        unsafe { BorrowedFd::borrow_raw(self.handle) }
    }
}
