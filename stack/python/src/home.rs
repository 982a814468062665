//! The function library is not safe from any thread but the one that attached, whereas Python may
//! use or collect an object on any.

use std::any::Any;
use std::cell::{RefCell, RefMut};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;

/// A forked child keeps it. Another thread gets the same only once this one has ended.
fn this_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|it| std::ptr::from_ref(it).addr())
}

pub struct Home {
    thread: usize,
    /// What other threads have let go of.
    leavings: Mutex<Vec<Box<dyn Any>>>,
    has_leavings: AtomicBool,
}

// SAFETY: other threads only move leavings in. They are dropped on this one, or never.
unsafe impl Send for Home {}
// SAFETY: likewise.
unsafe impl Sync for Home {}

impl Home {
    pub fn here() -> Arc<Self> {
        let (leavings, has_leavings) = Default::default();
        Arc::new(Self { thread: this_thread(), leavings, has_leavings })
    }

    fn take_leavings(&self) -> Vec<Box<dyn Any>> {
        self.has_leavings.store(false, Relaxed);
        std::mem::take(&mut self.leavings.lock().expect("nothing panics with it"))
    }

    #[inline]
    fn enter(&self) -> PyResult<()> {
        if self.thread != this_thread() {
            let cause = "this belongs to another thread; make a Function in each thread";
            return Err(PyRuntimeError::new_err(cause));
        }
        if self.has_leavings.load(Relaxed) {
            self.take_leavings();
        }
        Ok(())
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        if self.thread != this_thread() {
            std::mem::forget(self.take_leavings());
        }
    }
}

/// A value that only its home thread can reach, and that is used up once.
pub struct Local<T: 'static> {
    pub home: Arc<Home>,
    value: RefCell<Option<T>>,
    /// What it means that it is used up.
    gone: &'static str,
}

// SAFETY: only the home thread uses or drops the value, and the cell is under Python's lock.
unsafe impl<T> Send for Local<T> {}
// SAFETY: likewise.
unsafe impl<T> Sync for Local<T> {}

impl<T> Local<T> {
    /// Call it on the home thread.
    #[inline]
    pub fn new(home: &Arc<Home>, value: T, gone: &'static str) -> Self {
        Self { home: home.clone(), value: RefCell::new(Some(value)), gone }
    }

    /// Let no Python code run while the result lives.
    #[inline]
    pub fn get(&self) -> PyResult<RefMut<'_, T>> {
        self.home.enter()?;
        let value = RefMut::filter_map(self.value.borrow_mut(), Option::as_mut);
        value.map_err(|_| PyValueError::new_err(self.gone))
    }

    #[inline]
    pub fn take(&self) -> PyResult<T> {
        self.home.enter()?;
        self.value.take().ok_or_else(|| PyValueError::new_err(self.gone))
    }

    pub fn is_there(&self) -> PyResult<bool> {
        self.home.enter().map(|()| self.value.borrow().is_some())
    }

    /// From any thread. The home thread must not be using it, which Python's lock sees to.
    #[inline]
    pub fn close(&self, _: Python) {
        self.let_go();
    }

    #[inline]
    fn let_go(&self) {
        if let Some(value) = self.value.take()
            && self.home.thread != this_thread()
        {
            self.home.leavings.lock().expect("nothing panics with it").push(Box::new(value));
            self.home.has_leavings.store(true, Relaxed);
        }
    }
}

impl<T> Drop for Local<T> {
    #[inline]
    fn drop(&mut self) {
        self.let_go();
    }
}
