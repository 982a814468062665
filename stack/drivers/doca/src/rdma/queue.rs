//! One DOCA RDMA context: a receive queue, and the sends of the connections that share it.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use slab::Slab;

use super::connection::{self, Directory, owner_of};
use super::{Event, HEADER, Message, Nic, Owner};
use crate::context::{self, Context, NO_DATA};
use crate::memory::{Buffer, Inventory, Slots};
use crate::sys::{self, Failure, Owned, doca_data, doca_rdma, doca_rdma_connection};
use crate::{Memory, Range};

/// A header has a cache line to itself.
const SLOT: usize = 64;
/// A header and a payload.
const PARTS: u32 = 2;
/// How often to ask again a receiver that has nothing posted.
const FOR_EVER: u8 = 7;
/// How long a failed context may take to give back its tasks.
const TIME_LIMIT: Duration = Duration::from_secs(2);

/// What a queue must hold at once.
#[derive(Clone, Copy)]
pub struct Capacity {
    pub connections: u16,
    pub sends: u32,
    pub receives: u32,
}

enum Purpose<T> {
    Send { owner: Owner, number: u32 },
    Receive(T),
}

pub(super) struct State<T> {
    /// A task's key is also the slot of its header.
    tasks: RefCell<Slab<(Purpose<T>, Buffer)>>,
    slots: usize,
    headers: Slots<SLOT>,
    header_memory: Memory,
    inventory: Inventory,
    pub directory: Directory,
    pub events: Rc<RefCell<VecDeque<Event<T>>>>,
}

pub struct Queue<T>(pub(super) Rc<Context<doca_rdma, State<T>>>);

unsafe extern "C" fn on_sent<T>(
    task: *mut sys::doca_rdma_task_send_imm,
    _: doca_data,
    data: doca_data,
) {
    // SAFETY: DOCA calls this once for each send of a `Queue<T>`.
    let (state, (key, outcome)) = unsafe {
        let task = sys::doca_rdma_task_send_imm_as_task(task);
        (context::state::<State<T>>(data), context::finish(task))
    };
    if let (Purpose::Send { owner, number }, _) = state.tasks.borrow_mut().remove(key) {
        state.events.borrow_mut().push_back(match outcome {
            Ok(()) => Event::Sent { owner, number },
            Err(failure) => Event::Failed { owner, error: failure.into() },
        });
    }
}

/// The sender, immediate data and length of a message that has all three.
///
/// # Safety
/// In the callback for the task's success.
unsafe fn result(task: *const sys::doca_rdma_task_receive) -> Option<(Owner, u32, u32)> {
    // SAFETY: the results are defined here, and the immediate data for this opcode.
    unsafe {
        let opcode = sys::doca_rdma_task_receive_get_result_opcode(task);
        (opcode == sys::DOCA_RDMA_OPCODE_RECV_SEND_WITH_IMM).then_some(())?;
        let from = sys::doca_rdma_task_receive_get_result_rdma_connection(task);
        Some((
            owner_of(get!(doca_rdma_connection_get_user_data(from)).ok()?.u64_),
            u32::from_be(sys::doca_rdma_task_receive_get_result_immediate_data(task)),
            sys::doca_rdma_task_receive_get_result_len(task),
        ))
    }
}

unsafe extern "C" fn on_received<T, const SUCCEEDED: bool>(
    task: *mut sys::doca_rdma_task_receive,
    _: doca_data,
    data: doca_data,
) {
    // SAFETY: DOCA calls this once for each receive of a `Queue<T>`, which is read, then freed.
    let (state, result, (key, _)) = unsafe {
        (
            context::state::<State<T>>(data),
            if SUCCEEDED { result(task) } else { None },
            context::finish(sys::doca_rdma_task_receive_as_task(task)),
        )
    };
    let message = result.map(|(owner, number, len)| {
        let mut header = [0; HEADER];
        state.headers.read(key, &mut header);
        Message { owner, header, number, len }
    });
    if let (Purpose::Receive(buffer), _) = state.tasks.borrow_mut().remove(key) {
        state.events.borrow_mut().push_back(Event::Received { buffer, message });
    }
}

fn mtu_size(bytes: u32) -> sys::doca_mtu_size {
    match bytes {
        ..512 => sys::DOCA_MTU_SIZE_256_BYTES,
        512..1024 => sys::DOCA_MTU_SIZE_512_BYTES,
        1024..2048 => sys::DOCA_MTU_SIZE_1K_BYTES,
        2048..4096 => sys::DOCA_MTU_SIZE_2K_BYTES,
        4096.. => sys::DOCA_MTU_SIZE_4K_BYTES,
    }
}

impl<T> Queue<T> {
    /// The device may allow fewer receives than `capacity` asks for.
    pub fn start(nic: &Nic<T>, capacity: Capacity) -> io::Result<Self> {
        let (Nic { device, gid_index, mtu, .. }, reliable) =
            (nic, sys::DOCA_RDMA_TRANSPORT_TYPE_RC);
        // SAFETY: these only query an open device.
        let (sends, receives, parts) = unsafe {
            let info = device.info();
            (
                get!(doca_rdma_cap_get_max_send_queue_size(info))?.min(capacity.sends),
                get!(doca_rdma_cap_get_max_recv_queue_size(info))?.min(capacity.receives),
                get!(doca_rdma_cap_task_receive_get_max_dst_buf_list_len(info, reliable))?
                    .min(get!(doca_rdma_cap_get_max_send_buf_list_len(info))?),
            )
        };
        if parts < PARTS {
            let why = "this device cannot keep a header apart from its payload; set `device`";
            return Err(io::Error::other(why));
        }
        let slots = (capacity.sends + receives) as usize;
        let headers = Slots::new(slots)?;
        let state = State {
            tasks: RefCell::new(Slab::with_capacity(slots)),
            slots,
            header_memory: headers.register(device, false)?,
            headers,
            inventory: Inventory::new(device, slots * PARTS as usize)?,
            directory: Directory::new()?,
            events: nic.events.clone(),
        };
        // SAFETY: the object is configured while idle, and its state keeps the device open.
        let context = unsafe {
            let raw = get!(doca_rdma_create(device.raw()))?;
            let object = Owned::new(raw, sys::doca_rdma_destroy);
            let context = Context::new(object, sys::doca_rdma_as_ctx, &nic.progress, state)?;
            // Peers may neither read nor write by address.
            call!(doca_rdma_set_permissions(raw, sys::DOCA_ACCESS_FLAG_LOCAL_READ_WRITE.0))?;
            gid_index.map_or(Ok(()), |index| call!(doca_rdma_set_gid_index(raw, index)))?;
            call!(doca_rdma_set_mtu(raw, mtu_size(*mtu)))?;
            call!(doca_rdma_set_max_num_connections(raw, capacity.connections))?;
            call!(doca_rdma_set_transport_type(raw, reliable))?;
            call!(doca_rdma_set_rnr_retry_count(raw, FOR_EVER))?;
            call!(doca_rdma_set_send_queue_size(raw, sends))?;
            call!(doca_rdma_set_max_send_buf_list_len(raw, PARTS))?;
            call!(doca_rdma_task_receive_set_dst_buf_list_len(raw, PARTS))?;
            call!(doca_rdma_task_send_imm_set_conf(
                raw,
                Some(on_sent::<T>),
                Some(on_sent::<T>),
                capacity.sends,
            ))?;
            call!(doca_rdma_task_receive_set_conf(
                raw,
                Some(on_received::<T, true>),
                Some(on_received::<T, false>),
                receives,
            ))?;
            call!(doca_rdma_set_connection_state_callbacks(
                raw,
                None,
                Some(connection::on_established::<T>),
                Some(connection::on_ended::<T, false>),
                Some(connection::on_ended::<T, true>),
            ))?;
            context
        };
        let queue = Self(Rc::new(context));
        queue.run().map(|()| queue)
    }

    fn run(&self) -> io::Result<()> {
        let context = &self.0;
        context.start()?;
        context.progress().poll_until(TIME_LIMIT, || context.is_running() || context.has_ended());
        context.is_running().then_some(()).ok_or_else(|| io::Error::other("RDMA does not start"))
    }

    /// Whether an error has stopped all its connections. It then needs a `restart`.
    pub fn has_failed(&self) -> bool {
        self.0.has_ended()
    }

    /// Ends its connections, gives back its buffers as events, and starts afresh. This blocks.
    pub fn restart(&self) -> io::Result<()> {
        self.0.directory.hang_up(&self.0);
        if !self.0.progress().poll_until(TIME_LIMIT, || self.0.stop()) {
            return Err(io::Error::other("RDMA does not stop after an error"));
        }
        self.0.directory.clear();
        self.run()
    }

    /// Starts a task on a header slot and a payload, and keeps them until its callback.
    fn submit(
        &self,
        purpose: Purpose<T>,
        header: Option<&[u8; HEADER]>,
        payload: Option<Range>,
        make_task: impl FnOnce(&Buffer) -> Result<*mut sys::doca_task, Failure>,
    ) -> Result<(), Failure> {
        let (state, mut tasks) = (&self.0, self.0.tasks.borrow_mut());
        let key = tasks.vacant_key();
        if key >= state.slots || !state.is_running() {
            return sys::check("starting an RDMA task", sys::DOCA_ERROR_AGAIN);
        }
        header.inspect(|header| state.headers.write(key, *header));
        let take = if header.is_some() { Inventory::full } else { Inventory::empty };
        let range = Slots::<SLOT>::range(&state.header_memory, key, HEADER);
        let mut buffer = take(&state.inventory, range)?;
        // To the NIC, a part of length zero would mean 2 GiB.
        if let Some(payload) = payload.filter(|payload| !payload.is_empty()) {
            buffer = buffer.then(take(&state.inventory, payload)?)?;
        }
        // SAFETY: the task is new, and `tasks` keeps the buffer and the slot.
        unsafe { context::submit(make_task(&buffer)?, key, false)? };
        tasks.insert((purpose, buffer));
        Ok(())
    }

    /// Offers room for a header and `payload`. Returns false if the queue is full or has failed.
    pub fn receive(&self, payload: Option<Range>, buffer: T) -> io::Result<bool> {
        // SAFETY: `submit` calls this while the context is running, with a live buffer.
        let make_task = |room: &Buffer| unsafe {
            get!(doca_rdma_task_receive_allocate_init(self.0.raw(), room.raw(), NO_DATA))
                .map(|task| sys::doca_rdma_task_receive_as_task(task))
        };
        sys::started(self.submit(Purpose::Receive(buffer), None, payload, make_task))
    }

    /// # Safety
    /// `to` is an established connection of this queue.
    pub(super) unsafe fn send(
        &self,
        (to, owner): (*mut doca_rdma_connection, Owner),
        header: &[u8; HEADER],
        payload: Option<Range>,
        number: u32,
    ) -> Result<(), Failure> {
        let (rdma, immediate) = (self.0.raw(), number.to_be());
        // SAFETY: as in `receive`, and by this function's contract.
        let make_task = |bytes: &Buffer| unsafe {
            get!(doca_rdma_task_send_imm_allocate_init(rdma, to, bytes.raw(), immediate, NO_DATA))
                .map(|task| sys::doca_rdma_task_send_imm_as_task(task))
        };
        self.submit(Purpose::Send { owner, number }, Some(header), payload, make_task)
    }

    /// Rings the doorbell for the sends and receives since the last flush.
    pub fn flush(&self) {
        self.0.flush();
    }
}
