//! A Comch server or client: its connections, and the messages that they carry themselves.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::CString;
use std::io;
use std::rc::Rc;
use std::time::Instant;

use slab::Slab;

use super::line::{Connection, Line};
use super::polled::Polled;
use super::{Cookie, Mode, TIME_LIMIT};
use crate::call::Owned;
use crate::choice::Wanted;
use crate::context::{self, Context};
use crate::stream::DEPTH;
use crate::sys::{self, doca_comch_client, doca_comch_server, doca_data};
use crate::{Device, Progress};

struct Switchboard {
    lines: RefCell<HashMap<Connection, Rc<Line>>>,
    expected: RefCell<HashMap<Cookie, Rc<Line>>>,
    /// Connections without a line, and when each will be cut.
    strangers: RefCell<HashMap<Connection, Instant>>,
    /// The line and slot of each unfinished send.
    sends: RefCell<Slab<(Rc<Line>, usize)>>,
    /// Drops before the device.
    _representor: Option<Owned<sys::doca_dev_rep>>,
    device: Device,
}

impl Switchboard {
    fn new(device: &Device, representor: Option<Owned<sys::doca_dev_rep>>) -> Self {
        let (lines, expected, strangers, sends) = Default::default();
        let device = device.clone();
        Self { lines, expected, strangers, sends, _representor: representor, device }
    }

    /// # Safety
    /// In a callback for `connection`, which belongs to a server if `IS_SERVER`, else to a client.
    unsafe fn of<'a, const IS_SERVER: bool>(connection: Connection) -> &'a Self {
        // SAFETY: the connection's context is a `Hub`'s, and has its user data from the start.
        unsafe {
            let base = if IS_SERVER {
                sys::doca_comch_server_as_ctx(sys::doca_comch_server_get_server_ctx(connection))
            } else {
                sys::doca_comch_client_as_ctx(sys::doca_comch_client_get_client_ctx(connection))
            };
            context::state(get!(doca_ctx_get_user_data(base)).expect("the context is live"))
        }
    }

    fn attach(&self, connection: Connection, line: Rc<Line>) {
        self.strangers.borrow_mut().remove(&connection);
        line.attached.set(Some(connection));
        self.lines.borrow_mut().insert(connection, line);
    }

    fn detach(&self, connection: Connection) {
        self.strangers.borrow_mut().remove(&connection);
        if let Some(line) = self.lines.borrow_mut().remove(&connection) {
            line.attached.set(None);
            line.close();
        }
    }

    fn on_message(&self, connection: Connection, message: &[u8]) {
        if let Some(line) = self.lines.borrow().get(&connection) {
            return line.on_message(message);
        }
        // What is still queued from a connection that has been cut names nothing any more.
        let Some(cut_at) = self.strangers.borrow().get(&connection).copied() else { return };
        let (now, cookie) = (Instant::now(), Cookie::try_from(message).ok());
        let cookie = cookie.filter(|_| now < cut_at);
        match cookie.and_then(|cookie| self.expected.borrow_mut().remove(&cookie)) {
            Some(line) => self.attach(connection, line),
            None => drop(self.strangers.borrow_mut().insert(connection, now)),
        }
    }
}

unsafe extern "C" fn on_sent(task: *mut sys::doca_comch_task_send, _: doca_data, data: doca_data) {
    // SAFETY: DOCA calls this once for each task of a `Hub`.
    let (board, (key, outcome)) = unsafe {
        let task = sys::doca_comch_task_send_as_task(task);
        (context::state::<Switchboard>(data), context::finish(task))
    };
    let (line, slot) = board.sends.borrow_mut().remove(key);
    line.on_sent(slot, outcome);
}

unsafe extern "C" fn on_message<const IS_SERVER: bool>(
    _: *mut sys::doca_comch_event_msg_recv,
    bytes: *mut u8,
    len: u32,
    connection: Connection,
) {
    // SAFETY: the connection and the message are good until this returns.
    let (board, message) = unsafe {
        (Switchboard::of::<IS_SERVER>(connection), std::slice::from_raw_parts(bytes, len as usize))
    };
    board.on_message(connection, message);
}

unsafe extern "C" fn on_connection<const IS_NEW: bool>(
    _: *mut sys::doca_comch_event_connection_status_changed,
    connection: Connection,
    succeeded: u8,
) {
    if IS_NEW && succeeded == 0 {
        return;
    }
    // SAFETY: only a server registers this.
    let board = unsafe { Switchboard::of::<true>(connection) };
    board.detach(connection);
    if IS_NEW {
        board.strangers.borrow_mut().insert(connection, Instant::now() + TIME_LIMIT);
    }
}

unsafe extern "C" fn on_consumer<const IS_SERVER: bool, const IS_NEW: bool>(
    _: *mut sys::doca_comch_event_consumer,
    connection: Connection,
    id: u32,
) {
    // SAFETY: each kind of context registers its own instance of this.
    let board = unsafe { Switchboard::of::<IS_SERVER>(connection) };
    // Each side makes one consumer, and keeps it to the end.
    if let Some(line) = board.lines.borrow().get(&connection)
        && line.consumer.replace(IS_NEW.then_some(id)).is_some()
    {
        line.close();
    }
}

enum End {
    Server(Context<doca_comch_server, Switchboard>),
    Client(Context<doca_comch_client, Switchboard>),
}

/// Evaluates `$body` on either kind of context.
macro_rules! either {
    ($hub:expr, $context:ident => $body:expr) => {
        match &$hub.end {
            End::Server($context) => $body,
            End::Client($context) => $body,
        }
    };
}

pub(super) struct Hub {
    pub mode: Mode,
    /// Lines whose owners have gone. Their producers and consumers drop before `end`.
    leaving: RefCell<Vec<(Rc<Line>, Option<Polled>)>>,
    end: End,
}

impl Hub {
    pub fn serve(device: &Device, host: Wanted, name: &str, mode: Mode) -> io::Result<Self> {
        let (name, representor) = (CString::new(name)?, device.representor(host)?);
        // SAFETY: the server is configured while idle, and its switchboard keeps both devices open.
        let context = unsafe {
            let raw =
                get!(doca_comch_server_create(device.raw(), representor.raw(), name.as_ptr()))?;
            let board = Switchboard::new(device, Some(representor));
            let server = Owned::new(raw, sys::doca_comch_server_destroy);
            let context =
                Context::new(server, sys::doca_comch_server_as_ctx, &Progress::new()?, board)?;
            // All clients share these two queues.
            let sends = get!(doca_comch_cap_get_max_send_tasks(device.info()))?;
            let receives = get!(doca_comch_cap_get_max_recv_queue_size(device.info()))?;
            call!(doca_comch_server_task_send_set_conf(raw, Some(on_sent), Some(on_sent), sends))?;
            call!(doca_comch_server_event_msg_recv_register(raw, Some(on_message::<true>)))?;
            call!(doca_comch_server_event_connection_status_changed_register(
                raw,
                Some(on_connection::<true>),
                Some(on_connection::<false>),
            ))?;
            if mode == Mode::Poll {
                call!(doca_comch_server_event_consumer_register(
                    raw,
                    Some(on_consumer::<true, true>),
                    Some(on_consumer::<true, false>),
                ))?;
            }
            let longest = get!(doca_comch_cap_get_max_msg_size(device.info()))?;
            call!(doca_comch_server_set_max_msg_size(raw, longest))?;
            call!(doca_comch_server_set_recv_queue_size(raw, receives))?;
            context
        };
        context
            .start()
            .map_err(|it| it.with_cure("check that no other engine runs on this DPU"))?;
        Ok(Self { mode, leaving: RefCell::default(), end: End::Server(context) })
    }

    /// Blocks until `line` is connected.
    pub fn dial(device: &Device, name: &str, mode: Mode, line: &Rc<Line>) -> io::Result<Self> {
        const CURE: &str = "set `host_pci` to a device of the BlueField that runs the engine";
        let (name, depth) = (CString::new(name)?, DEPTH as u32);
        // SAFETY: the client is configured while idle, and its switchboard keeps the device open.
        let context = unsafe {
            let raw = get!(doca_comch_client_create(device.raw(), name.as_ptr()))?;
            let board = Switchboard::new(device, None);
            let client = Owned::new(raw, sys::doca_comch_client_destroy);
            let context =
                Context::new(client, sys::doca_comch_client_as_ctx, &Progress::new()?, board)?;
            call!(doca_comch_client_task_send_set_conf(raw, Some(on_sent), Some(on_sent), depth))?;
            call!(doca_comch_client_event_msg_recv_register(raw, Some(on_message::<false>)))?;
            if mode == Mode::Poll {
                call!(doca_comch_client_event_consumer_register(
                    raw,
                    Some(on_consumer::<false, true>),
                    Some(on_consumer::<false, false>),
                ))?;
            }
            let longest = get!(doca_comch_cap_get_max_msg_size(device.info()))?;
            call!(doca_comch_client_set_max_msg_size(raw, longest))?;
            // With room for the messages that Comch itself sends.
            call!(doca_comch_client_set_recv_queue_size(raw, 2 * depth))?;
            context
        };
        context.start().map_err(|failure| failure.with_cure(CURE))?;
        context.progress().poll_until(TIME_LIMIT, || context.is_running() || context.has_ended());
        if !context.is_running() {
            return Err(io::Error::other(format!("the Comch server does not answer; {CURE}")));
        }
        // SAFETY: the client is running.
        let connection = unsafe { get!(doca_comch_client_get_connection(context.raw()))? };
        context.attach(connection, line.clone());
        Ok(Self { mode, leaving: RefCell::default(), end: End::Client(context) })
    }

    fn board(&self) -> &Switchboard {
        either!(self, context => context)
    }

    pub fn device(&self) -> &Device {
        &self.board().device
    }

    pub fn progress(&self) -> &Progress {
        either!(self, context => context.progress())
    }

    pub fn has_ended(&self) -> bool {
        either!(self, context => context.has_ended())
    }

    pub fn is_inherited(&self) -> bool {
        either!(self, context => context.is_inherited())
    }

    pub fn is_server(&self) -> bool {
        matches!(self.end, End::Server(_))
    }

    pub fn expect(&self, cookie: Cookie, line: &Rc<Line>) {
        self.board().expected.borrow_mut().insert(cookie, line.clone());
    }

    /// Returns whether the message is on its way.
    pub fn send(&self, line: &Rc<Line>, message: &[u8]) -> bool {
        let Some(to) = line.connection().filter(|_| !self.has_ended()) else { return false };
        line.send(message, |slot| {
            let (bytes, len) = (line.outbox.pointer(slot).cast(), message.len() as u32);
            let mut sends = self.board().sends.borrow_mut();
            // SAFETY: context and connection are live, and `sends` keeps the slot until `on_sent`.
            unsafe {
                let task = match &self.end {
                    End::Server(it) => {
                        get!(doca_comch_server_task_send_alloc_init(it.raw(), to, bytes, len))
                    }
                    End::Client(it) => {
                        get!(doca_comch_client_task_send_alloc_init(it.raw(), to, bytes, len))
                    }
                };
                let task = sys::doca_comch_task_send_as_task(task?);
                context::submit(task, sends.vacant_key(), true)?;
            }
            sends.insert((line.clone(), slot));
            Ok(())
        })
    }

    pub fn dismiss(&self, line: Rc<Line>, polled: Option<Polled>) {
        line.close();
        self.board().expected.borrow_mut().retain(|_, other| !Rc::ptr_eq(other, &line));
        self.leaving.borrow_mut().push((line, polled));
    }

    /// Cuts the connections that nobody wants. Comch refuses while one has a producer or consumer,
    /// or the queue is full, so each may take several calls.
    pub fn tidy(&self) {
        let End::Server(server) = &self.end else { return };
        let cut = |connection| {
            // SAFETY: the connection is live, or `detach` would have removed it.
            let outcome = unsafe { call!(doca_comch_server_disconnect(server.raw(), connection)) };
            let later = [sys::DOCA_ERROR_AGAIN, sys::DOCA_ERROR_IN_USE];
            if !outcome.is_err_and(|failure| later.contains(&failure.code)) {
                server.detach(connection);
            }
        };
        self.leaving.borrow_mut().retain_mut(|(line, polled)| {
            polled.take_if(|polled| polled.stop());
            line.attached.get().filter(|_| polled.is_none()).into_iter().for_each(cut);
            polled.is_some() || line.attached.get().is_some()
        });
        let is_late = |(connection, cut_at): (&Connection, &Instant)| {
            (*cut_at <= Instant::now()).then_some(*connection)
        };
        let late: Vec<_> = server.strangers.borrow().iter().filter_map(is_late).collect();
        late.into_iter().for_each(cut);
    }
}
