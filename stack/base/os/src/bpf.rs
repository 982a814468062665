//! As much of `bpf(2)` as it takes to run a program on every send through some TCP sockets.
//!
//! The one program has nine instructions. They are written out, so that building an app's daemons
//! or a function takes no clang.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

/// From `linux/bpf.h`.
const MAP_CREATE: u32 = 0;
const MAP_UPDATE_ELEM: u32 = 2;
const PROG_LOAD: u32 = 5;
const PROG_ATTACH: u32 = 8;
const MAP_FREEZE: u32 = 22;
const MAP_TYPE_SOCKMAP: u32 = 15;
const PROG_TYPE_SK_MSG: u32 = 16;
const ATTACH_SK_MSG_VERDICT: u32 = 7;

/// The registers in which a program gets its context and passes arguments.
#[derive(Clone, Copy, Debug)]
pub enum Register {
    R1 = 1,
    R2,
    R3,
    R4,
    R5,
}

/// `struct bpf_insn`, with the opcodes of RFC 9669.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Instruction {
    opcode: u8,
    registers: u8,
    offset: i16,
    immediate: i32,
}

impl Instruction {
    /// Ends the program, with the result of the last call as its verdict.
    pub const EXIT: Self = Self::new(0x95, 0, 0, 0, 0);

    const fn new(opcode: u8, to: u8, from: u8, offset: i16, immediate: i32) -> Self {
        let registers =
            if cfg!(target_endian = "little") { from << 4 | to } else { to << 4 | from };
        Self { opcode, registers, offset, immediate }
    }

    /// `to = value`
    pub const fn set(to: Register, value: i32) -> Self {
        Self::new(0xb7, to as u8, 0, 0, value)
    }

    /// `to = *(u32 *)(base + offset)`
    pub const fn load_u32(to: Register, base: Register, offset: i16) -> Self {
        Self::new(0x61, to as u8, base as u8, offset, 0)
    }

    /// `to = map`, which takes two instructions.
    pub fn load_map(to: Register, map: &SocketMap) -> [Self; 2] {
        const PSEUDO_MAP_FD: u8 = 1;
        [Self::new(0x18, to as u8, PSEUDO_MAP_FD, 0, map.0.as_raw_fd()), Self::new(0, 0, 0, 0, 0)]
    }

    /// Skips the next instruction if `register != value`.
    pub const fn skip_unless(register: Register, value: i32) -> Self {
        Self::new(0x55, register as u8, 0, 1, value)
    }

    /// Calls the kernel's helper of that number.
    pub const fn call(helper: i32) -> Self {
        Self::new(0x85, 0, 0, 0, helper)
    }
}

/// A `BPF_MAP_TYPE_SOCKMAP`. When its last descriptor closes, its sockets turn back into plain ones
/// and lose whatever was redirected to them and is still unread.
#[derive(Debug)]
pub struct SocketMap(OwnedFd);

impl SocketMap {
    /// Needs `CAP_BPF` and `CAP_NET_ADMIN`.
    pub fn new(entries: u32) -> io::Result<Self> {
        let (key_size, value_size) = (4, 4);
        // SAFETY: these attributes hold no pointer, and the command makes a descriptor.
        unsafe { create(MAP_CREATE, &[MAP_TYPE_SOCKMAP, key_size, value_size, entries]) }.map(Self)
    }

    /// Has an SK_MSG program decide where each send goes, for the sockets inserted from now on.
    pub fn steer_sends(&self, program: &[Instruction]) -> io::Result<()> {
        #[repr(C)]
        struct Load {
            kind: u32,
            count: u32,
            instructions: u64,
            licence: u64,
        }
        let load = Load {
            kind: PROG_TYPE_SK_MSG,
            count: program.len().try_into().map_err(io::Error::other)?,
            instructions: program.as_ptr() as u64,
            licence: c"Apache-2.0".as_ptr() as u64,
        };
        // SAFETY: the kernel reads `count` instructions and a C string, which both outlive the
        // call, and makes a descriptor. Its verifier refuses a program that is unsound.
        let program = unsafe { create(PROG_LOAD, &load) }?;
        let attach = [number(self), number(&program), ATTACH_SK_MSG_VERDICT];
        // SAFETY: these attributes hold no pointer.
        unsafe { bpf(PROG_ATTACH, &attach) }.map(drop)
    }

    /// Takes a connected TCP socket, which leaves the map by itself when it closes.
    pub fn insert(&self, key: u32, socket: impl AsFd) -> io::Result<()> {
        #[repr(C)]
        struct Update {
            map: u32,
            padding: u32,
            key: u64,
            value: u64,
        }
        let value = number(&socket);
        let (key, value) = (&raw const key as u64, &raw const value as u64);
        let update = Update { map: number(self), padding: 0, key, value };
        // SAFETY: the kernel reads a key and a value of the sizes given in `new`, from two locals.
        unsafe { bpf(MAP_UPDATE_ELEM, &update) }.map(drop)
    }

    /// Bars every holder of a descriptor from changing the entries.
    pub fn freeze(&self) -> io::Result<()> {
        // SAFETY: these attributes hold no pointer.
        unsafe { bpf(MAP_FREEZE, &number(self)) }.map(drop)
    }
}

impl From<SocketMap> for OwnedFd {
    fn from(map: SocketMap) -> Self {
        map.0
    }
}

impl AsFd for SocketMap {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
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

fn number(fd: &impl AsFd) -> u32 {
    fd.as_fd().as_raw_fd() as u32
}

/// # Safety
///
/// `attributes` must be the start of `union bpf_attr` for `command`, with every pointer in it good
/// for what the command does. The kernel takes the rest of the union to be zero.
unsafe fn bpf<T>(command: u32, attributes: &T) -> io::Result<RawFd> {
    // SAFETY: the size is that of `attributes`, and the caller vouches for what they point to.
    match unsafe { libc::syscall(libc::SYS_bpf, command, &raw const *attributes, size_of::<T>()) } {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result as RawFd),
    }
}

/// # Safety
///
/// As for [`bpf`], and `command` must be one that returns a new descriptor.
unsafe fn create<T>(command: u32, attributes: &T) -> io::Result<OwnedFd> {
    // SAFETY: the caller vouches for the attributes, and nothing else owns a new descriptor.
    unsafe { bpf(command, attributes).map(|fd| OwnedFd::from_raw_fd(fd)) }
}
