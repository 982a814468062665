//! The verb that a thread is in.

use std::cell::RefCell;
use std::io::Cursor;
use std::mem::ManuallyDrop;
use std::path::PathBuf;

use offpath_verbs_cache::trace::Record;

#[derive(Default)]
pub struct Call {
    pub record: Record,
    /// The provider settings that libibverbs has read.
    pub settings: Vec<PathBuf>,
    /// What is left to read of the one file that has a stand-in descriptor.
    pub open: Option<Cursor<Vec<u8>>>,
}

thread_local! {
    // With no destructor, it is still there for the verbs that other destructors call.
    static CURRENT: ManuallyDrop<RefCell<Option<Call>>> =
        const { ManuallyDrop::new(RefCell::new(None)) };
}

/// `None` outside a verb, and for what `action` itself asks of libc.
#[inline]
pub fn with<T>(action: impl FnOnce(&mut Call) -> T) -> Option<T> {
    CURRENT.with(|current| current.try_borrow_mut().ok()?.as_mut().map(action))
}

/// Says whether this is the outermost verb, which must [`end`] the call.
pub fn begin() -> bool {
    CURRENT.with(|current| match current.try_borrow_mut() {
        Ok(mut current) if current.is_none() => current.replace(Call::default()).is_none(),
        _ => false,
    })
}

pub fn end() -> Call {
    CURRENT.with(|current| current.take()).unwrap_or_default()
}
