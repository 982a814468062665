//! A peer for handlers: memory that callers with its key may read and write, and an echo for sends.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use offpath_os::shm::{self, Mapping};
use offpath_os::socket::Connection;
use offpath_verbs::cm::{Caller, Listener, Visit};
use offpath_verbs::{
    Access, Completion, CompletionQueue, Device, Operation, QueuePair, Receive, Registered, Send,
    Sge,
};

use crate::greeting::{Admission, Key, Welcome};
use crate::qp_set::register;
use crate::{REGION_BYTES, find_port, ready};

/// Sends that one caller can have in the store at a time, each of up to [`REGION_BYTES`].
const SLOTS: u64 = 4;
/// A caller may ask for up to this many, which are then smaller.
const MOST_SLOTS: u64 = 512;
const SMALL_SLOT_BYTES: usize = 4096;
/// Of all callers together.
const ALL_SLOTS: u64 = 8192;

struct Slots {
    memory: Registered,
    count: u64,
    bytes: u32,
}

struct Guest {
    pair: QueuePair,
    slots: Slots,
    caller: Caller,
}

/// A request's id is its guest's serial number, its slot, and whether it is an echo.
fn id(serial: u64, slot: u64, is_echo: bool) -> u64 {
    (serial * MOST_SLOTS + slot) << 1 | u64::from(is_echo)
}

fn parts(slots: &Slots, slot: u64, length: u32) -> [Sge; 2] {
    [slots.memory.range(slot * u64::from(slots.bytes), length), Sge::default()]
}

fn receive(slots: &Slots, serial: u64, slot: u64) -> Receive {
    Receive { id: id(serial, slot, false), parts: parts(slots, slot, slots.bytes) }
}

struct Server {
    guests: HashMap<u64, Guest>,
    serial: u64,
    listener: Listener,
    completions: Arc<CompletionQueue>,
    device: Arc<Device>,
    admission: Admission,
    welcome: Welcome,
    _pinned: Registered,
}

impl Server {
    fn admit(&mut self, caller: Caller, greeting: &[u8]) -> io::Result<()> {
        let greeting = self.admission.check(greeting)?;
        let mtu = self.device.mtu()?.min(greeting.mtu);
        let (count, bytes) = match greeting.slots {
            0 => (SLOTS, REGION_BYTES),
            count => (count.into(), SMALL_SLOT_BYTES),
        };
        let taken: u64 = self.guests.values().map(|guest| guest.slots.count).sum();
        let room = MOST_SLOTS.min(ALL_SLOTS - taken);
        if count > room {
            return Err(io::Error::other(format!("it needs {count} slots, and can have {room}")));
        }
        let length = count as usize * bytes;
        let memory = Mapping::new(shm::create("offpath-echo", length)?, length)?;
        let memory = Registered::new(&self.device, memory, length, Access::Local)?;
        let slots = Slots { memory, count, bytes: bytes as u32 };
        let mut pair = QueuePair::with_own_receives(&self.completions, count as u32)?;
        self.serial += 1;
        let receives: Vec<_> = (0..count).map(|slot| receive(&slots, self.serial, slot)).collect();
        let answer = self.admission.answer(&greeting, Welcome { mtu, ..self.welcome });
        self.listener.accept(caller, &mut pair, mtu, &answer, |it| it.post_receives(&receives))?;
        self.guests.insert(self.serial, Guest { pair, slots, caller });
        Ok(())
    }

    /// A slot is a receive, then the echo of what it got, then a receive again.
    fn carry_on(&mut self, done: Completion) {
        let (serial, slot, was_echo) =
            (done.id / 2 / MOST_SLOTS, done.id / 2 % MOST_SLOTS, done.id & 1 == 1);
        let Some(Guest { pair, slots, caller }) = self.guests.get_mut(&serial) else { return };
        let (id, operation) = (id(serial, slot, true), Operation::Send(done.immediate));
        let mut post = || match was_echo {
            true => pair.post_receives(&[receive(slots, serial, slot)]),
            false => pair.post(&[Send {
                id,
                operation,
                parts: parts(slots, slot, done.len),
                signalled: true,
            }]),
        };
        if done.outcome.is_err() || post().is_err() {
            self.listener.dismiss(*caller);
            self.guests.remove(&serial);
        }
    }

    fn run(&mut self, stop: BorrowedFd) -> io::Result<()> {
        let mut finished = Vec::new();
        loop {
            self.completions.arm()?;
            self.completions.poll(&mut finished)?;
            finished.drain(..).for_each(|done| self.carry_on(done));
            let fds = [stop, self.completions.as_fd(), self.listener.as_fd(), self.device.as_fd()];
            let [stopped, completed, visited, alerted] = ready(&fds, None)?[..] else {
                unreachable!("there is an answer for each descriptor")
            };
            if stopped {
                return Ok(());
            }
            if completed {
                self.completions.acknowledge();
            }
            // Completions tell of broken pairs too.
            while alerted && self.device.next_alert().is_some() {}
            while visited && let Some(visit) = self.listener.next_visit()? {
                match visit {
                    Visit::Called(caller, greeting) => {
                        if let Err(error) = self.admit(caller, &greeting) {
                            offpath_os::say!("the store turned a caller away: {error}");
                            self.listener.dismiss(caller);
                        }
                    }
                    Visit::Left(caller) => self.guests.retain(|_, guest| guest.caller != caller),
                }
            }
        }
    }
}

/// It serves, on a thread of its own, whoever proves its key, until it is dropped.
pub struct Store {
    memory: OwnedFd,
    address: SocketAddr,
    stop: Connection,
    thread: Option<JoinHandle<()>>,
}

impl Store {
    /// Listens on the RDMA address of `device`, or of any. Port 0 is any that is free.
    pub fn open(device: Option<&str>, port: u16, length: usize, key: Key) -> io::Result<Self> {
        let device = Device::open(find_port(device)?)?;
        let memory = shm::create("offpath-store", length)?;
        let (pinned, region) = register(&device, &memory, length)?;
        let listener = Listener::bind(&device, port)?;
        let mut server = Server {
            guests: HashMap::new(),
            serial: 0,
            admission: Admission::new(key, listener.address()),
            listener,
            // Twice what its guests can have, as those that have left may have some there too.
            completions: CompletionQueue::new(&device, 2 * ALL_SLOTS as u32)?,
            welcome: Welcome {
                key: region.rkey,
                address: region.address,
                length: length as u64,
                mtu: 0,
            },
            device,
            _pinned: pinned,
        };
        let (address, (stop, stopped)) = (server.listener.address(), Connection::pair()?);
        let thread = thread::Builder::new().name("store".into()).spawn(move || {
            if let Err(error) = server.run(stopped.as_fd()) {
                offpath_os::say!("the store at {address} has stopped: {error}");
            }
        })?;
        Ok(Self { memory, address, stop, thread: Some(thread) })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// What callers read and write, to map.
    pub fn memory(&self) -> BorrowedFd<'_> {
        self.memory.as_fd()
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&self.stop, rustix::net::Shutdown::Both);
        self.thread.take().map(JoinHandle::join);
    }
}
