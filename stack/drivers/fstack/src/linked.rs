//! F-Stack itself.
//!
//! Every call needs a started stack, on the thread that started it. Each type here can be had only
//! from a [`Stack`] and cannot leave its thread, so holding one proves both.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::io;
use std::marker::PhantomData;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicBool, Ordering};

use libc::{c_int, c_void};
use offpath_os::poll::{Event, Token};
use rustix::io::Errno;

use crate::sys::{self, Kevent};

const BATCH: usize = 256;

type ThisThread = PhantomData<*const ()>;

fn checked<T: TryInto<usize>>(returned: T) -> Result<usize, Errno> {
    let last = |_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO);
    returned.try_into().map_err(last)
}

/// One of F-Stack's descriptors, which mean nothing to the kernel.
struct Descriptor(c_int, ThisThread);

impl Descriptor {
    fn new(returned: c_int) -> Result<Self, Errno> {
        checked(returned).map(|_| Self(returned, PhantomData))
    }

    /// Has `queue` report each edge of these filters under `token`, until this is closed.
    fn watch<const N: usize>(
        &self,
        queue: &Self,
        filters: [i16; N],
        token: Token,
    ) -> Result<(), Errno> {
        let changes = filters.map(|filter| Kevent {
            ident: self.0 as usize,
            filter,
            flags: sys::EV_ADD | sys::EV_CLEAR,
            udata: u64::from(token.class) << 32 | u64::from(token.index),
            ..Kevent::default()
        });
        // SAFETY: it reads `N` changes, and is given room for no event.
        let returned =
            unsafe { sys::ff_kevent(queue.0, changes.as_ptr(), N as c_int, null_mut(), 0, null()) };
        checked(returned).map(drop)
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: the descriptor is open, and nothing else owns it.
        unsafe { sys::ff_close(self.0) };
    }
}

pub struct Stack(ThisThread);

impl Stack {
    /// Takes the port and the core that `config` names. If it cannot, F-Stack prints why and ends
    /// the process.
    pub fn start(config: &Path) -> io::Result<Self> {
        static IS_STARTED: AtomicBool = AtomicBool::new(false);
        let words = [b"offpathd", &b"--proc-type=primary"[..], b"--conf"];
        let mut arguments = Vec::new();
        for word in words.into_iter().chain([config.as_os_str().as_bytes()]) {
            arguments.push(CString::new(word)?.into_raw());
        }
        let count = arguments.len() as c_int;
        arguments.push(null_mut());
        if IS_STARTED.swap(true, Ordering::Relaxed) {
            return Err(io::Error::other("a process can start F-Stack only once"));
        }
        // SAFETY: this is the first call, and the arguments are C strings that are never freed.
        checked(unsafe { sys::ff_init(count, arguments.leak().as_mut_ptr()) })?;
        Ok(Self(PhantomData))
    }

    /// The listener reports waiting connections under `token`.
    pub fn listen(&self, address: SocketAddrV4, token: Token) -> io::Result<Listener> {
        // SAFETY: neither call takes a pointer.
        let (queue, socket) = unsafe {
            let queue = Descriptor::new(sys::ff_kqueue())?;
            (queue, Descriptor::new(sys::ff_socket(libc::AF_INET, libc::SOCK_STREAM, 0))?)
        };
        let address = libc::sockaddr_in {
            sin_family: libc::AF_INET as _,
            sin_port: address.port().to_be(),
            sin_addr: libc::in_addr { s_addr: address.ip().to_bits().to_be() },
            sin_zero: [0; 8],
        };
        let (fd, mut on): (_, c_int) = (socket.0, 1);
        // SAFETY: each pointer is to a live value of the type and size that the call expects.
        unsafe {
            // Accepted sockets inherit these two.
            checked(sys::ff_ioctl(fd, libc::FIONBIO as _, &raw mut on))?;
            let len = size_of_val(&on) as _;
            checked(sys::ff_setsockopt(fd, libc::IPPROTO_TCP, libc::TCP_NODELAY, &on, len))?;
            checked(sys::ff_bind(fd, &address, size_of_val(&address) as _))?;
            checked(sys::ff_listen(fd, c_int::MAX))?;
        }
        socket.watch(&queue, [sys::EVFILT_READ], token)?;
        Ok(Listener { queue, socket, ready: vec![Kevent::default(); BATCH].into() })
    }

    /// Runs F-Stack's loop, which calls `pass` after each burst of packets, until that fails.
    pub fn run(self, mut pass: impl FnMut() -> io::Result<()>) -> io::Error {
        struct Loop<'a>(&'a mut dyn FnMut() -> io::Result<()>, Option<io::Error>);

        extern "C" fn call(state: *mut c_void) -> c_int {
            // SAFETY: it is the `Loop` below, which nothing else touches while `ff_run` runs.
            let Loop(pass, failure) = unsafe { &mut *state.cast::<Loop>() };
            if let Err(error) = pass() {
                *failure = Some(error);
                // SAFETY: it only sets a flag.
                unsafe { sys::ff_stop_run() };
            }
            0
        }

        let mut state = Loop(&mut pass, None);
        // SAFETY: `state` outlives the call. A primary process has one core, its own thread's, so
        // `call` runs only there. A panic in it aborts.
        unsafe { sys::ff_run(call, (&raw mut state).cast()) };
        state.1.unwrap_or_else(|| io::Error::other("F-Stack's loop has ended"))
    }
}

/// A listening socket, and the queue of events for it and for the sockets that it accepts.
pub struct Listener {
    queue: Descriptor,
    socket: Descriptor,
    ready: Box<[Kevent]>,
}

impl Listener {
    /// The socket's events come under `token`: once for each arrival, and for each gain of room.
    pub fn accept(&self, token: Token) -> Result<Socket, Errno> {
        // SAFETY: it is plain numbers.
        let mut peer: libc::sockaddr_in = unsafe { std::mem::zeroed() };
        let mut len = size_of_val(&peer) as libc::socklen_t;
        // SAFETY: the listener is IPv4, so `peer` has room for the address.
        let fd = Descriptor::new(unsafe { sys::ff_accept(self.socket.0, &mut peer, &mut len) })?;
        fd.watch(&self.queue, [sys::EVFILT_READ, sys::EVFILT_WRITE], token)?;
        Ok(Socket(fd, peer.sin_addr.s_addr.to_ne_bytes().into()))
    }

    /// Appends a batch of events.
    pub fn poll(&mut self, events: &mut Vec<Event>) {
        let ready = self.ready.as_mut_ptr();
        // SAFETY: `ready` has room for `BATCH` events. F-Stack never waits, whatever the timeout.
        let count = unsafe { sys::ff_kevent(self.queue.0, null(), 0, ready, BATCH as _, null()) };
        events.extend(self.ready[..checked(count).unwrap_or(0)].iter().map(|event| {
            let hung_up = event.flags & sys::EV_EOF != 0;
            Event {
                token: Token { class: (event.udata >> 32) as u32, index: event.udata as u32 },
                readable: event.filter == sys::EVFILT_READ || hung_up,
                writable: event.filter == sys::EVFILT_WRITE,
                hung_up,
            }
        }));
    }
}

/// A connection, which is closed when dropped.
pub struct Socket(Descriptor, Ipv4Addr);

impl Socket {
    pub fn peer(&self) -> Ipv4Addr {
        self.1
    }

    pub fn recv(&self, buffer: &mut [u8]) -> Result<usize, Errno> {
        // SAFETY: it writes at most `len` bytes.
        checked(unsafe { sys::ff_read(self.0.0, buffer.as_mut_ptr(), buffer.len()) })
    }

    /// Returns how many bytes it took.
    pub fn send(&self, parts: [&[u8]; 2]) -> Result<usize, Errno> {
        let mut vectors = parts.map(|part| libc::iovec {
            iov_base: part.as_ptr().cast_mut().cast(),
            iov_len: part.len(),
        });
        // SAFETY: it only reads the parts, and the vectors are ours to lose.
        checked(unsafe { sys::ff_writev(self.0.0, vectors.as_mut_ptr(), 2) })
    }

    /// Ends the stream after what has been sent.
    pub fn finish_sending(&self) {
        // SAFETY: it takes no pointer.
        unsafe { sys::ff_shutdown(self.0.0, libc::SHUT_WR) };
    }
}
