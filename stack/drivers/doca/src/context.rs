//! The life cycle that DMA and Comch objects share.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::rc::Rc;
use std::time::Duration;

use crate::Progress;
use crate::call::{Failure, Owned};
use crate::sys::{self, doca_ctx, doca_data, doca_task};

/// How long a drop waits for unfinished tasks to be flushed.
const TIME_LIMIT: Duration = Duration::from_secs(1);

/// A DOCA object `T`, with the state `S` that its callbacks share with its owner.
///
/// `S` also holds whatever the object uses, and is leaked if the object cannot be destroyed. A
/// poll, `start` and `stop` run callbacks, so no cell in `S` may be borrowed across them.
pub(crate) struct Context<T, S> {
    object: Owned<T>,
    base: *mut doca_ctx,
    state: ManuallyDrop<Rc<S>>,
    progress: Progress,
}

impl<T, S> Context<T, S> {
    /// Connects an idle object to `progress`. Configure it next, then start it.
    ///
    /// # Safety
    /// `as_context` is the SDK's conversion for `T`.
    pub unsafe fn new(
        object: Owned<T>,
        as_context: unsafe extern "C" fn(*mut T) -> *mut doca_ctx,
        progress: &Progress,
        state: S,
    ) -> Result<Self, Failure> {
        let state = ManuallyDrop::new(Rc::new(state));
        let data = doca_data { ptr: Rc::as_ptr(&state).cast_mut().cast() };
        // SAFETY: the object is live, and `drop` keeps `state` for as long as it is.
        unsafe {
            let base = as_context(object.raw());
            let context = Self { object, base, state, progress: progress.clone() };
            call!(doca_pe_connect_ctx(progress.raw(), base))?;
            call!(doca_ctx_set_user_data(base, data))?;
            Ok(context)
        }
    }

    pub fn raw(&self) -> *mut T {
        self.object.raw()
    }

    pub fn progress(&self) -> &Progress {
        &self.progress
    }

    pub fn is_inherited(&self) -> bool {
        self.object.is_inherited()
    }

    /// Some kinds of context are running only after further polls.
    pub fn start(&self) -> Result<(), Failure> {
        // SAFETY: the context is live and connected.
        match unsafe { call!(doca_ctx_start(self.base)) } {
            Err(failure) if failure.code == sys::DOCA_ERROR_IN_PROGRESS => Ok(()),
            outcome => outcome,
        }
    }

    fn phase(&self) -> u32 {
        // SAFETY: the context is live.
        unsafe { get!(doca_ctx_get_state(self.base)) }.unwrap_or(sys::DOCA_CTX_STATE_STOPPING)
    }

    pub fn is_running(&self) -> bool {
        self.phase() == sys::DOCA_CTX_STATE_RUNNING
    }

    pub fn is_idle(&self) -> bool {
        self.phase() == sys::DOCA_CTX_STATE_IDLE
    }

    /// For a context that was started: whether `stop` or a fatal error has come since.
    pub fn has_ended(&self) -> bool {
        [sys::DOCA_CTX_STATE_STOPPING, sys::DOCA_CTX_STATE_IDLE].contains(&self.phase())
    }

    /// Begins to stop, unless it has. Returns whether it is idle, and so can be dropped at once.
    /// Until then, polls fail its tasks one by one.
    pub fn stop(&self) -> bool {
        if !self.has_ended() {
            // SAFETY: the context is live and connected.
            let _ = unsafe { call!(doca_ctx_stop(self.base)) };
        }
        self.is_idle()
    }

    /// Hands the device the tasks that were submitted without `DOCA_TASK_SUBMIT_FLAG_FLUSH`.
    pub fn flush(&self) {
        if !self.is_idle() {
            // SAFETY: the context is live and not idle.
            unsafe { sys::doca_ctx_flush_tasks(self.base) };
        }
    }
}

impl<T, S> Deref for Context<T, S> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.state
    }
}

impl<T, S> Drop for Context<T, S> {
    fn drop(&mut self) {
        if !self.is_inherited() {
            self.progress.poll_until(TIME_LIMIT, || self.stop());
        }
        // SAFETY: once the object is gone no callback can reach the state, and nor can we.
        unsafe {
            if self.object.destroy() {
                ManuallyDrop::drop(&mut self.state);
            }
        }
    }
}

/// The state of the context that a callback was called for.
///
/// # Safety
/// `data` is the user data of a `Context<_, S>`, and the result is used only in the callback.
pub(crate) unsafe fn state<'a, S>(data: doca_data) -> &'a S {
    // SAFETY: `Context::new` stored this pointer, and it is good while there can be callbacks.
    unsafe { &*data.ptr.cast() }
}

/// Submits a task whose callback will get `key`, or frees it. Unless `is_urgent`, the device may
/// not hear of it until [`Context::flush`].
///
/// # Safety
/// The task is new, and what it names stays as it is until its callback.
pub(crate) unsafe fn submit(
    task: *mut doca_task,
    key: usize,
    is_urgent: bool,
) -> Result<(), Failure> {
    // SAFETY: the task is ours until a submission succeeds.
    unsafe {
        sys::doca_task_set_user_data(task, doca_data { u64_: key as u64 });
        let outcome = match is_urgent {
            true => call!(doca_task_submit(task)),
            false => call!(doca_task_submit_ex(task, sys::DOCA_TASK_SUBMIT_FLAG_NONE)),
        };
        outcome.inspect_err(|_| sys::doca_task_free(task))
    }
}

/// Frees a finished task, and returns its key and how it ended. A context cannot stop before all
/// its tasks are freed.
///
/// # Safety
/// Called once, in the callback of a task from [`submit`].
pub(crate) unsafe fn finish(task: *mut doca_task) -> (usize, Result<(), Failure>) {
    // SAFETY: the callback owns the task.
    unsafe {
        let key = sys::doca_task_get_user_data(task).u64_ as usize;
        let outcome = crate::call::check("a DOCA task", sys::doca_task_get_status(task));
        sys::doca_task_free(task);
        (key, outcome)
    }
}

/// For parameters that [`submit`] overwrites.
pub(crate) const NO_DATA: doca_data = doca_data { u64_: 0 };
