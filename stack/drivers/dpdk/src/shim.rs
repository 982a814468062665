//! Loads `shim/shim.c`, and puts safe types over it. Only [`Queues`] may change threads.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::io;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::net::SocketAddrV4;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering};

const FILE: &str = "liboffpath_dpdk.so";
const OVERRIDE: &str = "OFFPATH_DPDK_LIBRARY";
const ABI: u32 = 2;
const BURST: usize = 32;

type Handle = *mut c_void;
/// Why a call failed, or null.
type Failure = *const c_char;

#[repr(C)]
struct Frame {
    data: *const u8,
    length: usize,
}

macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        #[derive(Clone, Copy)]
        struct Functions {
            $($name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        fn bind(library: Handle) -> io::Result<Functions> {
            Ok(Functions {
                $($name: {
                    let address = symbol(library, stringify!($name))?;
                    type Function = unsafe extern "C" fn($($argument),*) $(-> $result)?;
                    // SAFETY: this is its signature in shim.c, whose version has been checked.
                    unsafe { std::mem::transmute::<*mut c_void, Function>(address) }
                },)*
            })
        }
    };
}

functions! {
    load(*const c_char) -> Failure;
    start(c_int, *mut *mut c_char) -> Failure;
    open(*const c_char, bool, bool, u16, *mut Handle, *mut [u8; 6]) -> Failure;
    steer(Handle, u32, u16, *mut Handle) -> Failure;
    unsteer(Handle, Handle);
    close(Handle);
    is_up(Handle) -> bool;
    receive(Handle, *mut Frame) -> usize;
    append(Handle, usize) -> *mut u8;
    flush(Handle) -> usize;
    hold_interrupts() -> Failure;
    serve_interrupts();
}

/// # Safety
/// `failure` is null or a C string.
unsafe fn check(failure: Failure) -> io::Result<()> {
    if failure.is_null() {
        return Ok(());
    }
    // SAFETY: by the contract.
    Err(io::Error::other(unsafe { CStr::from_ptr(failure) }.to_string_lossy()))
}

fn symbol(library: Handle, name: &str) -> io::Result<*mut c_void> {
    let name = CString::new(format!("offpath_dpdk_{name}"))?;
    // SAFETY: the library is open, and the name is a C string.
    let address = unsafe { libc::dlsym(library, name.as_ptr()) };
    if address.is_null() {
        return Err(io::Error::other(format!("{FILE} has no {name:?}; build it again")));
    }
    Ok(address)
}

/// `lib` beside the program's folder, as in a checkout and a package, or where the loader looks.
fn location() -> PathBuf {
    let beside = || Some(std::env::current_exe().ok()?.parent()?.parent()?.join("lib").join(FILE));
    let chosen = std::env::var_os(OVERRIDE).map(PathBuf::from);
    chosen.or_else(|| beside().filter(|path| path.exists())).unwrap_or(FILE.into())
}

/// There is one in a process at most.
pub struct Shim {
    call: Functions,
    has_started: Cell<bool>,
    holds_interrupts: Cell<bool>,
    on_one_thread: PhantomData<Handle>,
}

impl Shim {
    pub fn load() -> io::Result<Self> {
        static IS_TAKEN: AtomicBool = AtomicBool::new(false);
        let path = CString::new(location().into_os_string().into_vec())?;
        // SAFETY: the path is a C string, and DPDK's constructors only register its parts.
        let library = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL) };
        if library.is_null() {
            // SAFETY: after a failure, dlerror gives this thread a C string.
            let why = unsafe { check(libc::dlerror()) }.err().map(|it| it.to_string());
            return Err(io::Error::other(format!(
                "DPDK is missing ({}); run `offpath setup dpdk`, or use the port udp",
                why.unwrap_or_default()
            )));
        }
        // SAFETY: in every version, this is a constant of 32 bits.
        if unsafe { *symbol(library, "abi")?.cast::<u32>() } != ABI {
            return Err(io::Error::other(format!("{path:?} is another release's; build it again")));
        }
        let call = bind(library)?;
        if IS_TAKEN.swap(true, Ordering::Relaxed) {
            return Err(io::Error::other("a process can start DPDK only once"));
        }
        let (has_started, holds_interrupts, on_one_thread) = Default::default();
        Ok(Self { call, has_started, holds_interrupts, on_one_thread })
    }

    pub fn load_library(&self, name: &str) -> io::Result<()> {
        let name = CString::new(name)?;
        // SAFETY: the name is a C string.
        unsafe { check((self.call.load)(name.as_ptr())) }
    }

    pub fn start(&self, arguments: &[String]) -> io::Result<()> {
        let own = |argument: &String| Ok(CString::new(argument.as_str())?.into_raw());
        let mut argv = arguments.iter().map(own).collect::<io::Result<Vec<_>>>()?;
        argv.push(ptr::null_mut());
        // SAFETY: DPDK may change and keep its arguments, which are never freed.
        unsafe { check((self.call.start)(arguments.len() as c_int, argv.leak().as_mut_ptr())) }?;
        self.has_started.set(true);
        Ok(())
    }

    /// Gives that many queues, and the device's MAC address.
    pub fn open(
        &self,
        device: &str,
        count: u16,
        is_promiscuous: bool,
        is_isolated: bool,
    ) -> io::Result<(Vec<Queues>, [u8; 6])> {
        assert!(self.has_started.get());
        let (device, mut ports, mut mac) =
            (CString::new(device)?, vec![ptr::null_mut(); count.into()], [0; 6]);
        // SAFETY: DPDK has started, and the pointers are good for the call.
        unsafe {
            check((self.call.open)(
                device.as_ptr(),
                is_promiscuous,
                is_isolated,
                count,
                ports.as_mut_ptr(),
                &mut mac,
            ))
        }?;
        let queues = |port| Queues { call: self.call, port, rules: BTreeMap::new() };
        Ok((ports.into_iter().map(queues).collect(), mac))
    }

    /// From now on, DPDK handles interrupts only within
    /// [`serve_interrupts`](Self::serve_interrupts).
    pub fn hold_interrupts(&self) -> io::Result<()> {
        assert!(self.has_started.get());
        if !self.holds_interrupts.get() {
            // SAFETY: DPDK has started, and its thread is not yet held.
            unsafe { check((self.call.hold_interrupts)()) }?;
            self.holds_interrupts.set(true);
        }
        Ok(())
    }

    pub fn serve_interrupts(&self) {
        if self.holds_interrupts.get() {
            // SAFETY: the thread is held.
            unsafe { (self.call.serve_interrupts)() }
        }
    }
}

/// One queue each way, of an open device.
pub struct Queues {
    call: Functions,
    port: Handle,
    /// By UDP port. They go when the device closes.
    rules: BTreeMap<u16, Handle>,
}

// SAFETY: a queue and its buffers are used through no other value, and the count of a device's
// users is atomic. A memif, whose interrupts take turns with its one queue, never leaves its thread.
unsafe impl Send for Queues {}

impl Queues {
    /// Has an isolated device take the datagrams for `address`, on all its queues.
    pub fn steer(&mut self, address: SocketAddrV4) -> io::Result<()> {
        let (ip, mut rule) = (address.ip().to_bits(), ptr::null_mut());
        // SAFETY: the port is open.
        unsafe { check((self.call.steer)(self.port, ip, address.port(), &mut rule)) }?;
        self.rules.insert(address.port(), rule);
        Ok(())
    }

    pub fn unsteer(&mut self, udp_port: u16) {
        if let Some(rule) = self.rules.remove(&udp_port) {
            // SAFETY: the port is open, and the rule is its own.
            unsafe { (self.call.unsteer)(self.port, rule) }
        }
    }

    pub fn is_up(&self) -> bool {
        // SAFETY: the port is open.
        unsafe { (self.call.is_up)(self.port) }
    }

    #[inline]
    pub fn receive(&mut self, each: &mut dyn FnMut(&[u8])) -> usize {
        let mut frames = [const { MaybeUninit::<Frame>::uninit() }; BURST];
        // SAFETY: the port is open, and there is room for a burst.
        let count = unsafe { (self.call.receive)(self.port, frames.as_mut_ptr().cast()) };
        for frame in &frames[..count] {
            // SAFETY: it has set this many. Each is in a buffer of this process alone, which stays
            // until the next burst.
            each(unsafe {
                let Frame { data, length } = frame.assume_init_read();
                std::slice::from_raw_parts(data, length)
            });
        }
        count
    }

    /// False if there is no room for it.
    #[inline]
    pub fn append(&mut self, parts: &[&[u8]]) -> bool {
        let length = parts.iter().fold(0, |sum: usize, part| sum.saturating_add(part.len()));
        // SAFETY: the port is open.
        let mut place = unsafe { (self.call.append)(self.port, length) };
        if place.is_null() {
            return false;
        }
        for part in parts {
            // SAFETY: the new buffer has room for all the parts.
            unsafe {
                ptr::copy_nonoverlapping(part.as_ptr(), place, part.len());
                place = place.add(part.len());
            }
        }
        true
    }

    #[inline]
    pub fn flush(&mut self) {
        // SAFETY: the port is open.
        unsafe { (self.call.flush)(self.port) };
    }
}

impl Drop for Queues {
    fn drop(&mut self) {
        // SAFETY: the port is open, and is not used again.
        unsafe { (self.call.close)(self.port) }
    }
}
