//! INIT's queue pairs and the store, which `offpath.function` reaches through ctypes.
//!
//! A function that can fail returns NULL, or else why it did, until this thread's next call.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, IntoRawFd};
use std::ptr::null;
use std::time::Duration;

use offpath_qp_pool::{Lease, Pool, Region, Store, User, Work, store_key};

type Why = *const c_char;

/// Keeps `text` until this thread lends another.
fn lend(text: String) -> Why {
    thread_local!(static LENT: RefCell<CString> = RefCell::default());
    LENT.with_borrow_mut(|lent| {
        *lent = CString::new(text).unwrap_or_default();
        lent.as_ptr()
    })
}

#[repr(C)]
pub struct CPair {
    id: usize,
    number: u32,
    peer: *const c_char,
    /// What the peer offers. It has no length if it is not a store.
    remote: Region,
}

#[repr(C)]
pub struct CDone {
    /// 0 if nothing has ended.
    id: u64,
    length: u32,
    failure: Why,
}

fn deliver<T>(result: io::Result<T>, to: &mut MaybeUninit<T>) -> Why {
    result.map(|it| to.write(it)).map_or_else(|error| lend(error.to_string()), |_| null())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn offpath_rdma_open(
    settings: *const c_char,
    forks: bool,
    pool: &mut MaybeUninit<Box<Pool>>,
) -> Why {
    // SAFETY: the caller passes a terminated string.
    let settings = serde_json::from_slice(unsafe { CStr::from_ptr(settings) }.to_bytes());
    let user = if forks { User::Children } else { User::Init };
    deliver(settings.map_err(Into::into).and_then(|it| Pool::open(it, user)).map(Box::new), pool)
}

#[unsafe(no_mangle)]
pub extern "C" fn offpath_rdma_fd(pool: &Pool) -> c_int {
    pool.as_fd().as_raw_fd()
}

#[unsafe(no_mangle)]
pub extern "C" fn offpath_rdma_acknowledge(pool: &Pool) {
    pool.acknowledge();
}

#[unsafe(no_mangle)]
pub extern "C" fn offpath_rdma_take(
    pool: &Pool,
    waiting: usize,
    lease: &mut MaybeUninit<Option<Box<Lease>>>,
) -> Why {
    deliver(pool.take(waiting).map(|it| it.map(Box::new)), lease)
}

#[unsafe(no_mangle)]
pub extern "C" fn offpath_rdma_shortage(pool: &Pool) -> Why {
    lend(pool.shortage())
}

#[unsafe(no_mangle)]
pub extern "C" fn offpath_rdma_assign(lease: &Lease, process: u32) {
    lease.assign(process);
}

#[unsafe(no_mangle)]
pub extern "C" fn offpath_rdma_release(_lease: Box<Lease>) {}

#[unsafe(no_mangle)]
pub extern "C" fn offpath_rdma_is_relayed(lease: &Lease) -> bool {
    lease.is_relayed()
}

/// Lends the descriptor of the region's memory.
#[unsafe(no_mangle)]
pub extern "C" fn offpath_rdma_region(lease: &Lease, region: &mut MaybeUninit<Region>) -> c_int {
    let (found, memory) = lease.region();
    region.write(found);
    memory.as_raw_fd()
}

/// Gives the descriptor away.
#[unsafe(no_mangle)]
pub extern "C" fn offpath_rdma_register(
    lease: &Lease,
    length: usize,
    region: &mut MaybeUninit<Region>,
    memory: &mut MaybeUninit<c_int>,
) -> Why {
    let made = lease.register(length).map(|(made, fd)| {
        region.write(made);
        fd.into_raw_fd()
    });
    deliver(made, memory)
}

/// Returns whether there is one at `index`.
#[unsafe(no_mangle)]
pub extern "C" fn offpath_rdma_pair(
    lease: &Lease,
    index: usize,
    pair: &mut MaybeUninit<CPair>,
) -> bool {
    let Some(found) = lease.pair(index) else { return false };
    let (address, length, rkey) =
        found.welcome.map_or((0, 0, 0), |it| (it.address, it.length as usize, it.key));
    let remote = Region { address, length, lkey: 0, rkey };
    pair.write(CPair {
        id: found.id,
        number: found.number,
        peer: lend(found.peer.to_string()),
        remote,
    });
    true
}

#[unsafe(no_mangle)]
pub extern "C" fn offpath_rdma_post(lease: &Lease, index: usize, work: &Work) -> Why {
    lease.post(index, *work).map_or_else(|error| lend(error.to_string()), |()| null())
}

#[unsafe(no_mangle)]
pub extern "C" fn offpath_rdma_wait(
    lease: &Lease,
    index: usize,
    timeout_us: u64,
    done: &mut MaybeUninit<CDone>,
) -> Why {
    let found = lease.wait(index, Duration::from_micros(timeout_us)).map(|found| {
        match found.map(|it| (it.id, it.outcome)).unwrap_or((0, Ok(0))) {
            (id, Ok(length)) => CDone { id, length, failure: null() },
            (id, Err(failure)) => CDone { id, length: 0, failure: lend(failure) },
        }
    });
    deliver(found, done)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn offpath_store_open(
    device: *const c_char,
    port: u16,
    length: usize,
    store: &mut MaybeUninit<Box<Store>>,
) -> Why {
    // SAFETY: the caller passes NULL or a terminated string.
    let device = (!device.is_null()).then(|| unsafe { CStr::from_ptr(device) }.to_string_lossy());
    let opened = store_key().and_then(|key| Store::open(device.as_deref(), port, length, key));
    deliver(opened.map(Box::new), store)
}

#[unsafe(no_mangle)]
pub extern "C" fn offpath_store_address(store: &Store) -> *const c_char {
    lend(store.address().to_string())
}

#[unsafe(no_mangle)]
pub extern "C" fn offpath_store_memory(store: &Store) -> c_int {
    store.memory().as_raw_fd()
}

#[unsafe(no_mangle)]
pub extern "C" fn offpath_store_close(_store: Box<Store>) {}
