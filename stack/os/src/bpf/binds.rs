//! Sees every `bind` in chosen network namespaces, and refuses those of chosen ports.
//!
//! Programs on a cgroup keep a map of the bound sockets, and ring a bell when it changes. The map
//! is the truth, so a bell that overflows loses nothing. They go when the [`BindWatch`] does.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::mm::{self, MapFlags, ProtFlags};

use super::Register::{R1, R2, R3, R4};
use super::{Instruction, MAP_CREATE, MAP_UPDATE_ELEM, PROG_LOAD, Register, bpf, create, number};

/// From `linux/bpf.h`.
const MAP_DELETE_ELEM: u32 = 3;
const MAP_LOOKUP_BATCH: u32 = 24;
const LINK_CREATE: u32 = 28;
const MAP_TYPE_HASH: u32 = 1;
const MAP_TYPE_RINGBUF: u32 = 27;
const NO_PREALLOC: u32 = 1;
const PROG_TYPE_CGROUP_SOCK: u32 = 9;
const ATTACH_INET4_POST_BIND: u32 = 12;
const ATTACH_INET6_POST_BIND: u32 = 13;
const ATTACH_INET_SOCK_RELEASE: u32 = 34;
const LOOKUP: i32 = 1;
const UPDATE: i32 = 2;
const DELETE: i32 = 3;
const GET_SOCKET_COOKIE: i32 = 46;
const GET_NETNS_COOKIE: i32 = 122;
const RINGBUF_OUTPUT: i32 = 130;
const SET_RETVAL: i32 = 187;
/// In `struct bpf_sock`.
const PROTOCOL: i16 = 12;
const SOURCE_PORT: i16 = 44;

/// The result of a call, a register that outlasts calls, and the frame pointer.
const RESULT: u8 = 0;
const CONTEXT: u8 = 6;
const FRAME: u8 = 10;
/// Where the programs keep a [`Binding`], whose start is a namespace's cookie, and a socket's.
const BINDING: i16 = -16;
const SOCKET: i16 = -24;

pub const MAX_NAMESPACES: u32 = 4096;
pub const MAX_BINDINGS: u32 = 1 << 16;
const BATCH: usize = 1024;

/// A port in a network namespace.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Binding {
    /// See [`namespace_cookie`].
    pub namespace: u64,
    pub protocol: u32,
    pub port: u32,
}

/// The number that the kernel has given to a socket's network namespace, and gives to no other.
pub fn namespace_cookie(socket: impl AsFd) -> io::Result<u64> {
    const SO_NETNS_COOKIE: i32 = 71;
    let (fd, mut cookie, mut len) = (socket.as_fd().as_raw_fd(), 0u64, 8);
    let value = (&raw mut cookie).cast();
    // SAFETY: the kernel writes at most `len` bytes, which is the size of `cookie`.
    match unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, SO_NETNS_COOKIE, value, &mut len) } {
        0 => Ok(cookie),
        _ => Err(io::Error::last_os_error()),
    }
}

/// A hash map. Its keys and values are integers or [`Binding`]s, for which any bits are valid.
struct Map<K, V>(OwnedFd, std::marker::PhantomData<(K, V)>);

impl<K: Copy + Default, V: Copy + Default> Map<K, V> {
    fn new(entries: u32) -> io::Result<Self> {
        let (key, value) = (size_of::<K>() as u32, size_of::<V>() as u32);
        // SAFETY: these attributes hold no pointer, and the command makes a descriptor.
        let fd = unsafe { create(MAP_CREATE, &[MAP_TYPE_HASH, key, value, entries, NO_PREALLOC]) }?;
        Ok(Self(fd, std::marker::PhantomData))
    }

    /// `None` removes the key, if it is there.
    fn set(&self, key: K, value: Option<V>) -> io::Result<()> {
        #[repr(C)]
        struct Element {
            map: u32,
            padding: u32,
            key: u64,
            value: u64,
        }
        let (command, value) = match &value {
            Some(value) => (MAP_UPDATE_ELEM, &raw const *value as u64),
            None => (MAP_DELETE_ELEM, 0),
        };
        let key = &raw const key as u64;
        let element = Element { map: number(&self.0), padding: 0, key, value };
        // SAFETY: the kernel reads a key and a value of the sizes given in `new`, from two locals.
        match unsafe { bpf(command, &element) } {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            other => other.map(drop),
        }
    }

    /// Misses no entry that is there throughout.
    fn entries(&self) -> io::Result<Vec<(K, V)>> {
        #[repr(C)]
        struct Batch {
            from: u64,
            next: u64,
            keys: u64,
            values: u64,
            count: u32,
            map: u32,
        }
        let (mut keys, mut values) = (vec![K::default(); BATCH], vec![V::default(); BATCH]);
        let (mut entries, mut bucket, mut from) = (Vec::new(), 0u32, 0);
        loop {
            let mut batch = Batch {
                from,
                next: &raw mut bucket as u64,
                keys: keys.as_mut_ptr() as u64,
                values: values.as_mut_ptr() as u64,
                count: BATCH as u32,
                map: number(&self.0),
            };
            // SAFETY: the kernel writes up to `count` keys and values, a bucket's number, and
            // `count` itself. All of them are ours to change.
            let result = unsafe {
                libc::syscall(libc::SYS_bpf, MAP_LOOKUP_BATCH, &raw mut batch, size_of::<Batch>())
            };
            let error = (result == -1).then(io::Error::last_os_error);
            let found = keys.iter().copied().zip(values.iter().copied());
            entries.extend(found.take(batch.count as usize));
            match error {
                None => from = batch.next,
                Some(error) if error.kind() == io::ErrorKind::NotFound => return Ok(entries),
                Some(error) => return Err(error),
            }
        }
    }
}

/// A ring buffer whose records are never read.
struct Bell {
    ring: OwnedFd,
    /// The consumer's position and the producers', each at the start of a mapped page.
    positions: [&'static AtomicUsize; 2],
}

impl Bell {
    /// Its two pages stay mapped until the process ends.
    fn new() -> io::Result<Self> {
        let page = rustix::param::page_size();
        // SAFETY: these attributes hold no pointer, and the command makes a descriptor.
        let ring = unsafe { create(MAP_CREATE, &[MAP_TYPE_RINGBUF, 0, 0, page as u32]) }?;
        let map = |protection, offset| {
            // SAFETY: the kernel picks the address. The page is never unmapped, and starts with an
            // aligned word. The read-only one gets only relaxed loads, which that allows.
            unsafe {
                let base = mm::mmap(null_mut(), page, protection, MapFlags::SHARED, &ring, offset)?;
                io::Result::Ok(&*base.cast::<AtomicUsize>())
            }
        };
        let consumer = map(ProtFlags::READ | ProtFlags::WRITE, 0)?;
        let producer = map(ProtFlags::READ, page as u64)?;
        Ok(Self { ring, positions: [consumer, producer] })
    }

    fn wait(&self) -> io::Result<()> {
        rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&self.ring, PollFlags::IN)], None))?;
        let [consumer, producer] = self.positions;
        consumer.store(producer.load(Ordering::Relaxed), Ordering::SeqCst);
        Ok(())
    }
}

/// Instructions, in order.
#[derive(Default)]
struct Program(Vec<Instruction>);

impl Program {
    fn push(&mut self, instruction: Instruction) -> &mut Self {
        self.0.push(instruction);
        self
    }

    fn copy(&mut self, to: u8, from: u8) -> &mut Self {
        self.push(Instruction::new(0xbf, to, from, 0, 0))
    }

    fn point(&mut self, to: Register, slot: i16) -> &mut Self {
        self.copy(to as u8, FRAME).push(Instruction::new(0x07, to as u8, 0, 0, slot.into()))
    }

    /// Calls a helper with the socket, and keeps its result in `slot`.
    fn ask(&mut self, helper: i32, slot: i16) -> &mut Self {
        self.copy(R1 as u8, CONTEXT).push(Instruction::call(helper));
        self.push(Instruction::new(0x7b, FRAME, RESULT, slot, 0))
    }

    /// Keeps a 32-bit field of the socket in `slot`.
    fn keep(&mut self, field: i16, slot: i16) -> &mut Self {
        self.push(Instruction::new(0x61, RESULT, CONTEXT, field, 0));
        self.push(Instruction::new(0x63, FRAME, RESULT, slot, 0))
    }

    /// Calls a helper with a map and `slot` as its first two arguments.
    fn call(&mut self, helper: i32, map: &OwnedFd, slot: i16) -> &mut Self {
        const PSEUDO_MAP_FD: u8 = 1;
        self.push(Instruction::new(0x18, R1 as u8, PSEUDO_MAP_FD, 0, map.as_raw_fd()));
        self.push(Instruction::new(0, 0, 0, 0, 0));
        self.point(R2, slot).push(Instruction::call(helper))
    }

    fn end(&mut self, is_allowed: bool) -> &mut Self {
        self.push(Instruction::new(0xb7, RESULT, 0, 0, is_allowed.into())).push(Instruction::EXIT)
    }

    /// Runs `then` if whether the last result is zero equals `is_zero`.
    fn when(&mut self, is_zero: bool, then: impl Fn(&mut Self) -> &mut Self) -> &mut Self {
        let mut body = Self::default();
        then(&mut body);
        let skip = if is_zero { 0x55 } else { 0x15 };
        self.push(Instruction::new(skip, RESULT, 0, body.0.len() as i16, 0)).0.extend(body.0);
        self
    }

    /// The program stays attached for as long as the descriptor is open.
    fn attach(&self, cgroup: impl AsFd, hook: u32) -> io::Result<OwnedFd> {
        #[repr(C)]
        struct Load {
            kind: u32,
            count: u32,
            instructions: u64,
            licence: u64,
            log_and_flags: [u32; 6],
            name: [u8; 16],
            device: u32,
            hook: u32,
        }
        let load = Load {
            kind: PROG_TYPE_CGROUP_SOCK,
            count: self.0.len() as u32,
            instructions: self.0.as_ptr() as u64,
            licence: c"Apache-2.0".as_ptr() as u64,
            log_and_flags: [0; 6],
            name: *b"offpath_binds\0\0\0",
            device: 0,
            hook,
        };
        // SAFETY: the kernel reads `count` instructions and a C string, which both outlive the call,
        // and makes a descriptor. Its verifier refuses a program that is unsound.
        let program = unsafe { create(PROG_LOAD, &load) }?;
        // SAFETY: these attributes hold no pointer, and the command makes a descriptor.
        unsafe { create(LINK_CREATE, &[number(&program), number(&cgroup), hook]) }
    }
}

pub struct BindWatch {
    namespaces: Map<u64, u8>,
    barred: Map<Binding, u8>,
    /// By the socket's cookie.
    bound: Map<u64, Binding>,
    bell: Bell,
    links: Vec<OwnedFd>,
}

impl BindWatch {
    /// Covers the sockets of processes in `cgroup`, a folder of cgroup2, and below it. Needs
    /// `CAP_BPF`, `CAP_NET_ADMIN` and Linux 6.1.
    pub fn attach(cgroup: impl AsFd) -> io::Result<Self> {
        let mut watch = Self {
            namespaces: Map::new(MAX_NAMESPACES)?,
            barred: Map::new(MAX_BINDINGS)?,
            bound: Map::new(MAX_BINDINGS)?,
            bell: Bell::new()?,
            links: Vec::new(),
        };
        let (bind, release) = (watch.on_bind(), watch.on_release());
        watch.links = vec![
            release.attach(&cgroup, ATTACH_INET_SOCK_RELEASE)?,
            bind.attach(&cgroup, ATTACH_INET4_POST_BIND)?,
            bind.attach(&cgroup, ATTACH_INET6_POST_BIND)?,
        ];
        Ok(watch)
    }

    /// Lets the sockets of other namespaces go at once.
    fn opening(&self) -> Program {
        let mut program = Program::default();
        program.copy(CONTEXT, R1 as u8).ask(GET_NETNS_COOKIE, BINDING);
        program.call(LOOKUP, &self.namespaces.0, BINDING).when(true, |it| it.end(true));
        program.ask(GET_SOCKET_COOKIE, SOCKET);
        program
    }

    fn ring<'a>(&self, program: &'a mut Program) -> &'a mut Program {
        program.push(Instruction::set(R3, 8)).push(Instruction::set(R4, 0));
        program.call(RINGBUF_OUTPUT, &self.bell.ring, SOCKET)
    }

    fn on_bind(&self) -> Program {
        let mut program = self.opening();
        program.keep(PROTOCOL, BINDING + 8).keep(SOURCE_PORT, BINDING + 12);
        program.call(LOOKUP, &self.barred.0, BINDING).when(false, |it| {
            it.push(Instruction::set(R1, -libc::EADDRINUSE));
            it.push(Instruction::call(SET_RETVAL)).end(false)
        });
        program.point(R3, BINDING).push(Instruction::set(R4, 0));
        program.call(UPDATE, &self.bound.0, SOCKET);
        self.ring(&mut program).end(true);
        program
    }

    fn on_release(&self) -> Program {
        let mut program = self.opening();
        program.call(DELETE, &self.bound.0, SOCKET).when(true, |it| self.ring(it)).end(true);
        program
    }

    /// Starts or stops seeing the binds of a namespace.
    pub fn watch(&self, namespace: u64, is_watched: bool) -> io::Result<()> {
        self.namespaces.set(namespace, is_watched.then_some(1))
    }

    /// While it is barred in a watched namespace, binding it fails with `EADDRINUSE`.
    pub fn bar(&self, binding: Binding, is_barred: bool) -> io::Result<()> {
        self.barred.set(binding, is_barred.then_some(1))
    }

    /// Enters a socket that was bound before its namespace was watched, or forgets one.
    pub fn record(&self, socket: u64, binding: Option<Binding>) -> io::Result<()> {
        self.bound.set(socket, binding)
    }

    /// The open sockets that have been bound, each with its cookie.
    pub fn bound(&self) -> io::Result<Vec<(u64, Binding)>> {
        self.bound.entries()
    }

    /// Returns once a socket has been bound or a bound one closed, since it last returned.
    pub fn wait(&self) -> io::Result<()> {
        self.bell.wait()
    }
}
