//! The calls after which a socket may be used where the library cannot see it, or in a way that
//! only the kernel can serve. Each hook returns the sockets concerned, and then jumps to libc.

use std::ffi::{c_int, c_long, c_void};

use libc::{SOL_SOCKET, SOL_TCP};
use rustix::io::Errno;

use super::escape;
use crate::process;
use crate::real::{self, Original};
use crate::stream::Escape;
use crate::table::{self, Entry};

/// Stable Rust cannot define a variadic function, so this keeps every register that may hold an
/// argument, calls `$prepare`, and jumps to where that says.
#[cfg(target_arch = "x86_64")]
macro_rules! detour {
    ($prepare:path) => {
        std::arch::naked_asm!(
            ".irp register, rdi, rsi, rdx, rcx, r8, r9, rax", "push \\register", ".endr",
            "sub rsp, 128",
            ".irp n, 0, 1, 2, 3, 4, 5, 6, 7", "movaps [rsp + 16 * \\n], xmm\\n", ".endr",
            "call {prepare}",
            "mov r11, rax",
            ".irp n, 0, 1, 2, 3, 4, 5, 6, 7", "movaps xmm\\n, [rsp + 16 * \\n]", ".endr",
            "add rsp, 128",
            ".irp register, rax, r9, r8, rcx, rdx, rsi, rdi", "pop \\register", ".endr",
            "jmp r11",
            prepare = sym $prepare,
        )
    };
}

#[cfg(target_arch = "aarch64")]
macro_rules! detour {
    ($prepare:path) => {
        std::arch::naked_asm!(
            "sub sp, sp, 208",
            ".irp n, 0, 1, 2, 3, 4, 5, 6, 7", "str q\\n, [sp, 16 * \\n]", "str x\\n, [sp, 128 + 8 * \\n]", ".endr",
            "stp x29, x30, [sp, 192]",
            "bl {prepare}",
            "mov x16, x0",
            "ldp x29, x30, [sp, 192]",
            ".irp n, 0, 1, 2, 3, 4, 5, 6, 7", "ldr q\\n, [sp, 16 * \\n]", "ldr x\\n, [sp, 128 + 8 * \\n]", ".endr",
            "add sp, sp, 208",
            "br x16",
            prepare = sym $prepare,
        )
    };
}

macro_rules! before {
    ($($action:ident: $($name:ident)*;)*) => {
        $($(
            #[allow(non_snake_case)]
            mod $name {
                use super::*;

                pub static ORIGINAL: Original = Original::named(concat!(stringify!($name), "\0"));

                unsafe extern "C" fn prepare(a: c_long, b: c_long, c: c_long) -> *mut c_void {
                    real::keeping_errno(|| $action([a, b, c]));
                    Some(ORIGINAL.address()).filter(|it| !it.is_null()).unwrap_or(missing as _)
                }

                #[unsafe(export_name = stringify!($name))]
                #[unsafe(naked)]
                unsafe extern "C" fn hook() {
                    detour!(prepare)
                }
            }
        )*)*

        pub fn resolve_all() {
            $($($name::ORIGINAL.address();)*)*
        }
    };
}

extern "C" fn missing() -> isize {
    real::fail(Errno::NOSYS)
}

before! {
    // glibc's streams and these others read and write by inner calls that no library can replace.
    uses_first: fdopen preadv2 preadv64v2 eventfd_read;
    reconnects: connect;
    writes_first: dprintf vdprintf __dprintf_chk __vdprintf_chk pwritev2 pwritev64v2 eventfd_write;
    writes_third: backtrace_symbols_fd;
    uses_request: aio_read aio_read64 aio_write aio_write64;
    uses_any: lio_listio lio_listio64;
    uses_second: posix_spawn_file_actions_adddup2;
    starts_program: posix_spawn posix_spawnp pidfd_spawn pidfd_spawnp system popen wordexp;
    becomes_program: execl execle execlp execv execve execveat execvp execvpe fexecve;
    borrows_memory: vfork __vfork;
    clones: clone _Fork;
    exits: _exit _Exit;
    sets_option: setsockopt;
    controls_process: prctl;
}

pub(super) type Arguments = [c_long; 3];

fn uses_first([fd, ..]: Arguments) {
    escape(fd as c_int, Escape::Sure);
}

/// On a connected socket this can dissolve the connection.
fn reconnects([fd, ..]: Arguments) {
    if let Some(Entry::Stream(stream)) = table::get(fd as c_int) {
        stream.seal(fd as c_int);
    }
}

fn uses_second([_, fd, _]: Arguments) {
    escape(fd as c_int, Escape::Sure);
}

fn writes_first([fd, ..]: Arguments) {
    escape(fd as c_int, Escape::OutputOnly);
}

fn writes_third([.., fd]: Arguments) {
    escape(fd as c_int, Escape::OutputOnly);
}

unsafe fn uses_request([request, ..]: Arguments) {
    (request as *const libc::aiocb).as_ref().inspect(|it| escape(it.aio_fildes, Escape::Sure));
}

fn uses_any(_: Arguments) {
    process::retire();
}

fn starts_program(_: Arguments) {
    process::before_new_program(false);
}

fn becomes_program(_: Arguments) {
    process::before_new_program(true);
}

fn borrows_memory(_: Arguments) {
    process::before_vfork();
}

fn clones(_: Arguments) {
    process::before_clone();
}

fn exits(_: Arguments) {
    process::before_exit();
}

/// Any option but these may change how the bytes flow: the buffers' sizes, low-water marks,
/// timestamps, filters or TLS in the kernel. A listener passes that on to its connections.
pub(super) fn sets_option([fd, level, name]: Arguments) {
    use libc::{
        SO_BINDTODEVICE, SO_INCOMING_CPU, SO_KEEPALIVE, SO_LINGER, SO_MARK, SO_PRIORITY,
        SO_RCVTIMEO, SO_REUSEADDR, SO_REUSEPORT, SO_SNDTIMEO, TCP_CONGESTION, TCP_CORK,
        TCP_DEFER_ACCEPT, TCP_FASTOPEN, TCP_KEEPCNT, TCP_KEEPIDLE, TCP_KEEPINTVL, TCP_LINGER2,
        TCP_NODELAY, TCP_QUICKACK, TCP_SYNCNT, TCP_USER_TIMEOUT,
    };
    let is_harmless = matches!(
        (level as c_int, name as c_int),
        (libc::SOL_IP | libc::SOL_IPV6, _)
            | (SOL_SOCKET, SO_BINDTODEVICE | SO_INCOMING_CPU | SO_KEEPALIVE | SO_LINGER | SO_MARK)
            | (SOL_SOCKET, SO_PRIORITY | SO_RCVTIMEO | SO_REUSEADDR | SO_REUSEPORT | SO_SNDTIMEO)
            | (SOL_TCP, TCP_CONGESTION | TCP_CORK | TCP_DEFER_ACCEPT | TCP_FASTOPEN | TCP_KEEPCNT)
            | (SOL_TCP, TCP_KEEPIDLE | TCP_KEEPINTVL | TCP_LINGER2 | TCP_NODELAY | TCP_QUICKACK)
            | (SOL_TCP, TCP_SYNCNT | TCP_USER_TIMEOUT)
    );
    if !is_harmless {
        needs_kernel(fd as c_int);
    }
}

/// Returns it for good, though the library goes on seeing its calls.
pub(super) fn needs_kernel(fd: c_int) {
    let Some(entry) = table::get(fd) else { return };
    entry.socket().inspect(|socket| socket.bar());
    match entry {
        Entry::Stream(stream) => stream.give_back(fd),
        Entry::Listener { .. } => drop(table::set(fd, Some(Entry::Listener { is_barred: true }))),
        _ => {}
    }
}

pub(super) fn controls_process([option, ..]: Arguments) {
    if option as c_int == libc::PR_SET_SECCOMP {
        filters_calls();
    }
}

/// A filter may kill the process for a call of the library's, and is inherited by what it starts.
pub(super) fn filters_calls() {
    if process::is_active() && process::owns_memory() {
        process::retire();
        // SAFETY: a program that is confining itself is not changing its environment elsewhere.
        unsafe { std::env::remove_var(offpath_socket_memory::protocol::BROKER_VARIABLE) };
    }
}
