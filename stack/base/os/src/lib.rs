//! Safe wrappers for the kernel interfaces that the data plane uses.

/// Conversions for a type that is one owned descriptor.
macro_rules! wraps_fd {
    ($name:ident) => {
        impl AsFd for $name {
            fn as_fd(&self) -> BorrowedFd<'_> {
                self.0.as_fd()
            }
        }

        impl From<OwnedFd> for $name {
            fn from(fd: OwnedFd) -> Self {
                Self(fd)
            }
        }

        impl From<$name> for OwnedFd {
            fn from(wrapper: $name) -> Self {
                wrapper.0
            }
        }
    };
}

pub mod bpf;
mod cipher;
pub mod clock;
pub mod ethernet;
pub mod fork;
pub mod inheritance;
pub mod mounts;
pub mod pace;
pub mod poll;
pub mod program;
pub mod shm;
pub mod socket;
pub mod tcp;
pub mod text;
pub mod throttle;

/// A line on standard error, from a library that runs inside a user's program and so may install no
/// subscriber for `tracing`. It is one write, and if that fails the program lives on.
#[macro_export]
macro_rules! say {
    ($($message:tt)*) => {{
        let line = format!("offpath: {}\n", format_args!($($message)*));
        let _ = std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes());
    }};
}

/// Bytes from the kernel's random number generator.
pub fn random<const N: usize>() -> [u8; N] {
    const { assert!(N <= 256, "longer reads may be cut short") };
    let mut bytes = [0; N];
    rustix::io::retry_on_intr(|| {
        rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())
    })
    .expect("every supported kernel has getrandom");
    bytes
}

/// Bars other processes of the same user from this one's memory and descriptors, until `exec`.
///
/// This is the owner's half of isolation, and all that is left of it on a kernel without Landlock.
pub fn hide_memory() -> std::io::Result<()> {
    use rustix::process::{DumpableBehavior, set_dumpable_behavior};
    Ok(set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
}

/// Into a pipe, C's `stdout` would hold back what is printed, and lose it at SIGTERM.
#[allow(unsafe_code)]
pub fn print_by_lines() {
    unsafe extern "C" {
        static stdout: *mut libc::FILE;
    }
    // SAFETY: the stream is libc's own, and keeps its buffer.
    unsafe {
        libc::fflush(stdout);
        libc::setvbuf(stdout, std::ptr::null_mut(), libc::_IOLBF, 0);
    }
}
