//! An open device, with its one protection domain.

use std::any::Any;
use std::ffi::{CStr, c_void};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use crate::Port;
use crate::library::{Library, Owned, done, library};
use crate::mlx5::Mlx5;
use crate::shared_queues::SharedQueues;
use crate::sys::{self, AsyncEvent, Context, DeviceAttr, Pd, PortAttr};

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub queue_pairs: u32,
    pub completions: u32,
    /// In one shared receive queue.
    pub receives: u32,
}

/// What the device reports outside its completion queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Alert {
    /// The queue pair with this number has gone into the error state.
    Broken(u32),
    /// The device or a shared queue has failed, and nothing short of reopening it will help.
    Fatal,
    Harmless,
}

pub struct Device {
    pub(crate) library: &'static Library,
    pub(crate) mlx5: Option<Mlx5>,
    pub(crate) shared_queues: Option<SharedQueues>,
    pub(crate) domain: Owned<c_void>,
    pub(crate) context: Owned<Context>,
    /// Of a domain and a context that another library made.
    _owner: Box<dyn Any + Send + Sync>,
    port: Port,
    limits: Limits,
}

fn open_context(library: &Library, name: &str) -> io::Result<Owned<Context>> {
    let mut count = 0;
    // SAFETY: the list has `count` devices with C names, and an open context outlives it.
    unsafe {
        let list = (library.ibv_get_device_list)(&mut count);
        let list = Owned::new("list the RDMA devices", list, library.ibv_free_device_list)?;
        let is_it =
            |it: &&_| CStr::from_ptr((library.ibv_get_device_name)(**it)).to_str() == Ok(name);
        let Some(device) = std::slice::from_raw_parts(list.raw, count as usize).iter().find(is_it)
        else {
            let cure = "install ibverbs-providers, and load the kernel module ib_uverbs";
            return Err(io::Error::other(format!("rdma-core cannot drive {name}; {cure}")));
        };
        let what = format!("open {name} (its node in /dev/infiniband must be writable)");
        Owned::new(&what, (library.ibv_open_device)(*device), library.ibv_close_device)
    }
}

impl Device {
    pub fn open(port: Port) -> io::Result<Arc<Self>> {
        let library = library()?;
        let context = open_context(library, &port.device)?;
        // SAFETY: the context is open, and the order of the fields drops it after the domain.
        let domain = unsafe {
            let domain = (library.ibv_alloc_pd)(context.raw);
            Owned::new("make a protection domain", domain, library.ibv_dealloc_pd)?
        };
        Self::assemble(port, Box::new(()), context, domain)
    }

    /// Like [`open`](Self::open), with queues that forked children share where the driver can do that.
    pub fn open_for_children(port: Port) -> io::Result<Arc<Self>> {
        let mut device = Self::open(port)?;
        let it = Arc::get_mut(&mut device).expect("it is new");
        // SAFETY: the order of the fields drops the parent domain first.
        it.shared_queues = unsafe { SharedQueues::of(it.library, it.context.raw, it.domain.raw) };
        Ok(device)
    }

    /// The domain in which queue pairs are made.
    pub(crate) fn queue_domain(&self) -> *mut c_void {
        self.shared_queues.as_ref().map_or(self.domain.raw, |it| it.domain.raw)
    }

    /// Works in another library's protection domain, and so with that library's keys.
    ///
    /// # Safety
    /// `domain` is an `ibv_pd` of the port's device, and lives as long as `owner`.
    pub unsafe fn on_domain(
        port: Port,
        domain: *mut c_void,
        owner: impl Any + Send + Sync,
    ) -> io::Result<Arc<Self>> {
        // SAFETY: by this function's contract.
        let context = unsafe { (*domain.cast::<Pd>()).context };
        Self::assemble(port, Box::new(owner), Owned::borrowed(context), Owned::borrowed(domain))
    }

    fn assemble(
        port: Port,
        _owner: Box<dyn Any + Send + Sync>,
        context: Owned<Context>,
        domain: Owned<c_void>,
    ) -> io::Result<Arc<Self>> {
        let (library, mut found) = (library()?, DeviceAttr::default());
        // SAFETY: the context is open, and the device keeps it and the domain.
        let mlx5 = unsafe {
            done("query the RDMA device", (library.ibv_query_device)(context.raw, &mut found))?;
            Mlx5::of(context.raw, domain.raw)
        };
        let limits = Limits {
            queue_pairs: found.max_qp as u32,
            completions: found.max_cqe as u32,
            receives: found.max_srq_wr as u32,
        };
        let device =
            Self { library, mlx5, shared_queues: None, domain, context, _owner, port, limits };
        rustix::io::ioctl_fionbio(&device, true)?;
        Ok(Arc::new(device))
    }

    pub fn port(&self) -> &Port {
        &self.port
    }

    pub fn limits(&self) -> Limits {
        self.limits
    }

    /// The most payload bytes that the port can now put in a packet.
    pub fn mtu(&self) -> io::Result<u32> {
        let (query, mut found) = (self.library.ibv_query_port, PortAttr::default());
        // SAFETY: the context is open, and `found` is larger than any version of the structure.
        done("query the port", unsafe { query(self.context.raw, self.port.number, &mut found) })?;
        Ok(256 << found.active_mtu.saturating_sub(sys::IBV_MTU_256))
    }

    /// The verbs that the headers define inline.
    #[inline]
    pub(crate) fn operations(&self) -> &Context {
        // SAFETY: the library never changes these fields of an open context.
        unsafe { &*self.context.raw }
    }

    /// Never blocks. [`as_fd`](AsFd::as_fd) is readable while there are any.
    pub fn next_alert(&self) -> Option<Alert> {
        let mut event = AsyncEvent::default();
        // SAFETY: until an event is acknowledged, the queue pair that it names cannot be destroyed.
        unsafe {
            if (self.library.ibv_get_async_event)(self.context.raw, &mut event) != 0 {
                return None;
            }
            let alert = match event.event_type {
                sys::IBV_EVENT_QP_FATAL
                | sys::IBV_EVENT_QP_REQ_ERR
                | sys::IBV_EVENT_QP_ACCESS_ERR
                | sys::IBV_EVENT_QP_LAST_WQE_REACHED => {
                    Alert::Broken((*event.element.cast::<sys::Qp>()).qp_num)
                }
                sys::IBV_EVENT_CQ_ERR | sys::IBV_EVENT_SRQ_ERR | sys::IBV_EVENT_DEVICE_FATAL => {
                    Alert::Fatal
                }
                _ => Alert::Harmless,
            };
            (self.library.ibv_ack_async_event)(&mut event);
            Some(alert)
        }
    }
}

impl AsFd for Device {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the context is.
        unsafe { BorrowedFd::borrow_raw(self.operations().async_fd) }
    }
}
