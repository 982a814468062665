//! Shared receive queues and reliable queue pairs. A batch of requests costs one doorbell.

use std::ffi::c_void;
use std::io;
use std::ptr::null_mut;
use std::sync::Arc;

use crate::Registered;
use crate::library::{Owned, done};
use crate::sys::{self, Qp, QpAttr, QpInitAttr, RecvWr, SendWr, Sge, SrqInitAttr};
use crate::{CompletionQueue, Device, Remote};

/// A header and a payload.
const PARTS: usize = 2;
/// The most requests that are chained for one post.
const CHAIN: usize = 32;

/// Only the last part may be empty. To some NICs, a length of zero means 2 GiB.
fn count(parts: &[Sge; PARTS]) -> i32 {
    parts.iter().take_while(|part| part.length > 0).count() as i32
}

#[derive(Clone, Copy, Debug)]
pub struct Receive {
    pub id: u64,
    /// A message fills these in turn.
    pub parts: [Sge; PARTS],
}

fn post_chains(receives: &[Receive], post: impl Fn(*mut RecvWr) -> i32) -> io::Result<()> {
    for batch in receives.chunks(CHAIN) {
        let mut chain = [RecvWr::default(); CHAIN];
        let first = chain.as_mut_ptr();
        for (at, Receive { id, parts }) in batch.iter().enumerate() {
            let next = if at + 1 < batch.len() { first.wrapping_add(at + 1) } else { null_mut() };
            let request =
                RecvWr { wr_id: *id, next, sg_list: parts.as_ptr(), num_sge: count(parts) };
            // SAFETY: `at` is below `CHAIN`.
            unsafe { first.add(at).write(request) };
        }
        done("post a receive", post(first))?;
    }
    Ok(())
}

pub struct ReceiveQueue {
    queue: Owned<c_void>,
    device: Arc<Device>,
}

impl ReceiveQueue {
    pub fn new(device: &Arc<Device>, capacity: u32) -> io::Result<Arc<Self>> {
        let library = device.library;
        let mut wanted =
            SrqInitAttr { max_wr: capacity, max_sge: PARTS as u32, ..Default::default() };
        // SAFETY: the order of the fields drops the queue before the device.
        let queue = unsafe {
            let raw = (library.ibv_create_srq)(device.domain.raw, &mut wanted);
            Owned::new("make a shared receive queue", raw, library.ibv_destroy_srq)?
        };
        Ok(Arc::new(Self { queue, device: device.clone() }))
    }

    pub fn post(&self, receives: &[Receive]) -> io::Result<()> {
        let post = self.device.operations().post_srq_recv.expect("the device made this queue");
        // SAFETY: the queue is alive, and the chain is valid during the call, which copies it.
        post_chains(receives, |first| unsafe { post(self.queue.raw, first, &mut null_mut()) })
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Operation {
    /// Into the peer's next receive, whose completion has this immediate value.
    Send(u32),
    Write(Remote),
    /// Into the parts.
    Read(Remote),
}

#[derive(Clone, Copy, Debug)]
pub struct Send {
    pub id: u64,
    pub operation: Operation,
    pub parts: [Sge; PARTS],
    /// Whether its success gives a completion, which then stands for all before it too.
    pub signalled: bool,
}

/// With it, a request fills four of mlx5's 64-byte blocks, which is what one doorbell can carry.
const INLINE_BYTES: u32 = 220;

pub struct QueuePair {
    /// The most bytes that a request can hold itself.
    inline: u32,
    pair: Owned<Qp>,
    pub(crate) completions: Arc<CompletionQueue>,
    pub(crate) shared: Option<Arc<ReceiveQueue>>,
}

impl QueuePair {
    /// It takes `depth` sends that have not completed. [`cm`](crate::cm) connects it.
    pub fn new(
        completions: &Arc<CompletionQueue>,
        receives: &Arc<ReceiveQueue>,
        depth: u32,
    ) -> io::Result<Self> {
        // A device does not tell its limit, but refuses more.
        let create = |inline| Self::create(completions, Some(receives), depth, inline);
        create(INLINE_BYTES).or_else(|_| create(0))
    }

    /// Like [`new`](Self::new), with a queue of its own that takes `depth` receives.
    pub fn with_own_receives(completions: &Arc<CompletionQueue>, depth: u32) -> io::Result<Self> {
        Self::create(completions, None, depth, 0)
    }

    fn create(
        completions: &Arc<CompletionQueue>,
        shared: Option<&Arc<ReceiveQueue>>,
        depth: u32,
        inline: u32,
    ) -> io::Result<Self> {
        let (Device { library, mlx5, .. }, domain) =
            (&*completions.device, completions.device.queue_domain());
        let mut wanted = QpInitAttr {
            send_cq: completions.queue.raw,
            recv_cq: completions.queue.raw,
            max_send_wr: depth,
            max_send_sge: PARTS as u32,
            max_inline_data: inline,
            qp_type: sys::IBV_QPT_RC,
            ..Default::default()
        };
        match shared {
            Some(shared) => wanted.srq = shared.queue.raw,
            None => (wanted.max_recv_wr, wanted.max_recv_sge) = (depth, PARTS as u32),
        }
        // SAFETY: the order of the fields drops the pair before its queues.
        let pair = unsafe {
            let raw = match mlx5 {
                Some(mlx5) => mlx5.create_queue_pair(domain, &wanted),
                None => (library.ibv_create_qp)(domain, &mut wanted),
            };
            Owned::new("make a queue pair", raw, library.ibv_destroy_qp)?
        };
        Ok(Self { inline, pair, completions: completions.clone(), shared: shared.cloned() })
    }

    /// Its name in completions and alerts.
    pub fn number(&self) -> u32 {
        // SAFETY: the pair is alive, and its number never changes.
        unsafe { (*self.pair.raw).qp_num }
    }

    pub(crate) fn modify(&mut self, mut attributes: QpAttr, mask: u32) -> io::Result<()> {
        let modify = self.completions.device.library.ibv_modify_qp;
        // SAFETY: the pair is alive, and the kernel checks the attributes.
        done("set up a queue pair", unsafe { modify(self.pair.raw, &mut attributes, mask) })
    }

    /// Moves it to the error state for good. What it had begun completes as flushed.
    pub fn fail(&mut self) {
        let error = QpAttr { qp_state: sys::IBV_QPS_ERR, ..Default::default() };
        // This fails only if the device is gone, and then the pair has stopped anyway.
        let _ = self.modify(error, sys::IBV_QP_STATE);
    }

    /// Only for a pair [`with_own_receives`](Self::with_own_receives), once it is connected.
    pub fn post_receives(&mut self, receives: &[Receive]) -> io::Result<()> {
        assert!(self.shared.is_none(), "this pair's receives go to its shared queue");
        let post = self.completions.device.operations().post_recv.expect("the device made it");
        // SAFETY: the pair is alive, and the chain is valid during the call, which copies it.
        post_chains(receives, |first| unsafe { post(self.pair.raw, first, &mut null_mut()) })
    }

    pub fn post(&mut self, sends: &[Send]) -> io::Result<()> {
        self.post_from(sends, [].into_iter())
    }

    /// A small send that lies wholly in `near` memory is copied into its request, which spares the
    /// NIC a read.
    pub fn post_from<'a>(
        &mut self,
        sends: &[Send],
        near: impl Iterator<Item = &'a Registered> + Clone,
    ) -> io::Result<()> {
        let is_near = |part: &Sge| near.clone().any(|it| it.holds(part));
        let post = self.completions.device.operations().post_send.expect("the device made it");
        for batch in sends.chunks(CHAIN) {
            let mut chain = [const { std::mem::MaybeUninit::<SendWr>::uninit() }; CHAIN];
            let first = chain.as_mut_ptr().cast::<SendWr>();
            for (at, Send { id, operation, parts, signalled }) in batch.iter().enumerate() {
                let mut request = SendWr {
                    wr_id: *id,
                    next: if at + 1 < batch.len() {
                        first.wrapping_add(at + 1)
                    } else {
                        null_mut()
                    },
                    sg_list: parts.as_ptr(),
                    num_sge: count(parts),
                    send_flags: if *signalled { sys::IBV_SEND_SIGNALED } else { 0 },
                    ..Default::default()
                };
                match *operation {
                    Operation::Send(immediate) => {
                        request.opcode = sys::IBV_WR_SEND_WITH_IMM;
                        request.imm_data = immediate.to_be();
                        let used = &parts[..request.num_sge as usize];
                        let bytes: u64 = used.iter().map(|it| u64::from(it.length)).sum();
                        if (1..=self.inline.into()).contains(&bytes) && used.iter().all(is_near) {
                            request.send_flags |= sys::IBV_SEND_INLINE;
                        }
                    }
                    Operation::Write(Remote { address, key }) => {
                        request.opcode = sys::IBV_WR_RDMA_WRITE;
                        (request.remote_addr, request.rkey) = (address, key);
                    }
                    Operation::Read(Remote { address, key }) => {
                        request.opcode = sys::IBV_WR_RDMA_READ;
                        (request.remote_addr, request.rkey) = (address, key);
                    }
                }
                // SAFETY: `at` is below `CHAIN`.
                unsafe { first.add(at).write(request) };
            }
            // SAFETY: the chain and its parts outlive the call, which copies them. Inline parts lie
            // in live mappings. Nothing is scattered from a completion, so only the NIC follows
            // the others' addresses, and it checks them.
            done("post a send", unsafe { post(self.pair.raw, first, &mut null_mut()) })?;
        }
        Ok(())
    }
}
