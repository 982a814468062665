//! TCP as a link between machines.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use rustix::net::sockopt;

const PROBE_INTERVAL: Duration = Duration::from_secs(1);

/// Sends without delay, and breaks the connection once the peer's kernel has been silent for
/// `silence`, whether or not there is traffic. A pulled cable or a reboot sends no FIN.
pub fn watch_over(socket: impl AsFd, silence: Duration) -> io::Result<()> {
    sockopt::set_tcp_nodelay(&socket, true)?;
    sockopt::set_socket_keepalive(&socket, true)?;
    sockopt::set_tcp_keepidle(&socket, PROBE_INTERVAL)?;
    sockopt::set_tcp_keepintvl(&socket, PROBE_INTERVAL)?;
    Ok(sockopt::set_tcp_user_timeout(&socket, silence.as_millis() as u32)?)
}

/// Names the socket's network namespace. `None` before Linux 5.14.
pub fn namespace(socket: impl AsFd) -> Option<u64> {
    const SO_NETNS_COOKIE: libc::c_int = 71;
    option(socket, SO_NETNS_COOKIE)
}

/// A connection's state, and how many bytes the kernel has carried on it since it began.
#[derive(Clone, Copy, Debug)]
pub struct Counters {
    state: u8,
    /// Taken from the program, whether or not they have left.
    pub written: u64,
    /// This counts the SYN of the end that connected.
    pub acknowledged: u64,
    /// This counts the peer's FIN.
    pub received: u64,
}

/// `struct tcp_info` as far as Linux 4.19 has it, with the fields that matter here.
#[repr(C)]
#[derive(Default)]
struct Info {
    state: u8,
    _before: [u64; 14],
    bytes_acked: u64,
    bytes_received: u64,
    _segments: u64,
    notsent_bytes: u32,
    _between: [u64; 6],
    bytes_sent: u64,
    bytes_retrans: u64,
}

const _: () = assert!(std::mem::offset_of!(Info, bytes_sent) == 200);

impl Counters {
    const ESTABLISHED: u8 = 1;
    const FIN_WAIT: [u8; 2] = [4, 5];

    #[allow(unsafe_code)]
    pub fn of(socket: impl AsFd) -> Option<Self> {
        let (mut info, mut len) = (Info::default(), size_of::<Info>() as libc::socklen_t);
        let (fd, value) = (socket.as_fd().as_raw_fd(), (&raw mut info).cast());
        // SAFETY: `value` points to `len` bytes of plain integers.
        let failed =
            unsafe { libc::getsockopt(fd, libc::SOL_TCP, libc::TCP_INFO, value, &mut len) };
        (failed == 0 && len as usize == size_of::<Info>()).then(|| Self {
            state: info.state,
            written: (info.bytes_sent + u64::from(info.notsent_bytes))
                .wrapping_sub(info.bytes_retrans),
            acknowledged: info.bytes_acked,
            received: info.bytes_received,
        })
    }

    /// Whether both directions are open.
    pub fn is_established(&self) -> bool {
        self.state == Self::ESTABLISHED
    }

    /// Whether a FIN or a reset has come.
    pub fn has_peer_ended(&self) -> bool {
        !self.is_established() && !Self::FIN_WAIT.contains(&self.state)
    }
}

/// The bytes of the send queue that the peer has yet to acknowledge.
#[allow(unsafe_code)]
pub fn unacknowledged(socket: impl AsFd) -> Option<u64> {
    let mut count: libc::c_int = 0;
    // SAFETY: `SIOCOUTQ`, which is this request on a socket, writes one integer.
    let failed = unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::TIOCOUTQ, &mut count) };
    (failed == 0).then_some(count as u64)
}

/// Whether the program has set the size of either buffer. `None` before Linux 5.14.
pub fn has_fixed_buffers(socket: impl AsFd) -> Option<bool> {
    const SO_BUF_LOCK: libc::c_int = 72;
    option::<libc::c_int>(socket, SO_BUF_LOCK).map(|locks| locks != 0)
}

#[allow(unsafe_code)]
fn option<T: Default + Into<i128>>(socket: impl AsFd, name: libc::c_int) -> Option<T> {
    let (mut value, mut len) = (T::default(), size_of::<T>() as libc::socklen_t);
    let (fd, pointer) = (socket.as_fd().as_raw_fd(), (&raw mut value).cast());
    // SAFETY: `pointer` is to an integer of `len` bytes.
    let failed = unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, name, pointer, &mut len) };
    (failed == 0).then_some(value)
}
