//! The completion queue, and the channel that wakes a sleeper for it.

use std::ffi::{CStr, c_void};
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::null_mut;
use std::sync::Arc;
use std::{fmt, io};

use crate::Device;
use crate::library::{Owned, done, library};
use crate::sys::{self, CompChannel, Wc};

const BATCH: usize = 32;

/// Why a request failed. Its queue pair is then in the error state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Failure(u32);

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let describe = library().map_err(|_| fmt::Error)?.ibv_wc_status_str;
        // SAFETY: it returns a static C string for any number.
        unsafe { CStr::from_ptr(describe(self.0)) }.to_string_lossy().fmt(f)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Completion {
    pub id: u64,
    pub queue_pair: u32,
    pub outcome: Result<(), Failure>,
    /// This and `immediate` mean something only for a receive that succeeded.
    pub len: u32,
    pub immediate: u32,
}

pub struct CompletionQueue {
    pub(crate) queue: Owned<c_void>,
    channel: Owned<CompChannel>,
    pub(crate) device: Arc<Device>,
}

impl CompletionQueue {
    /// More than `capacity` completions that have not been polled are fatal.
    pub fn new(device: &Arc<Device>, capacity: u32) -> io::Result<Arc<Self>> {
        let (library, context) = (device.library, device.context.raw);
        // SAFETY: the order of the fields drops the queue, then the channel, then the device.
        let (queue, channel) = unsafe {
            let raw = (library.ibv_create_comp_channel)(context);
            let channel = Owned::new("make a channel", raw, library.ibv_destroy_comp_channel)?;
            let raw = match &device.shared_queues {
                Some(shared) => shared.create_queue(context, capacity, raw),
                None => (library.ibv_create_cq)(context, capacity as i32, null_mut(), raw, 0),
            };
            (Owned::new("make a completion queue", raw, library.ibv_destroy_cq)?, channel)
        };
        let queue = Self { queue, channel, device: device.clone() };
        rustix::io::ioctl_fionbio(&queue, true)?;
        Ok(Arc::new(queue))
    }

    /// Appends completions until the queue is empty.
    #[inline]
    pub fn poll(&self, out: &mut Vec<Completion>) -> io::Result<()> {
        let poll = self.device.operations().poll_cq.expect("every provider can poll");
        let mut batch = [std::mem::MaybeUninit::<Wc>::zeroed(); BATCH];
        loop {
            // SAFETY: the queue is alive, and the array has room for `BATCH` completions.
            let count = unsafe { poll(self.queue.raw, BATCH as i32, batch.as_mut_ptr().cast()) };
            done("poll the completion queue", count.min(0))?;
            out.extend(batch[..count as usize].iter().map(|entry| {
                // SAFETY: any bytes are a valid `Wc`, and these were zeroed.
                let Wc { wr_id, status, byte_len, imm_data, qp_num, .. } =
                    unsafe { entry.assume_init() };
                Completion {
                    id: wr_id,
                    queue_pair: qp_num,
                    outcome: if status == sys::IBV_WC_SUCCESS {
                        Ok(())
                    } else {
                        Err(Failure(status))
                    },
                    len: byte_len,
                    immediate: u32::from_be(imm_data),
                }
            }));
            if (count as usize) < BATCH {
                return Ok(());
            }
        }
    }

    /// Makes [`as_fd`](AsFd::as_fd) readable at the next completion, once. Poll again before
    /// sleeping: those that are already queued wake nobody.
    pub fn arm(&self) -> io::Result<()> {
        let arm = self.device.operations().req_notify_cq.expect("every provider can notify");
        // SAFETY: the queue is alive.
        done("arm the completion queue", unsafe { arm(self.queue.raw, 0) })
    }

    /// Takes one wake-up off the descriptor, if there is one.
    pub fn acknowledge(&self) {
        let (library, mut queue, mut context) = (self.device.library, null_mut(), null_mut());
        // SAFETY: the channel is alive, and serves no queue but ours.
        unsafe {
            if (library.ibv_get_cq_event)(self.channel.raw, &mut queue, &mut context) == 0 {
                (library.ibv_ack_cq_events)(queue, 1);
            }
        }
    }
}

impl AsFd for CompletionQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the channel is.
        unsafe { BorrowedFd::borrow_raw((*self.channel.raw).fd) }
    }
}
