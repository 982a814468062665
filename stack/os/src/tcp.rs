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
#[allow(unsafe_code)]
pub fn namespace(socket: impl AsFd) -> Option<u64> {
    const SO_NETNS_COOKIE: libc::c_int = 71;
    let (mut cookie, mut len) = (0u64, size_of::<u64>() as libc::socklen_t);
    let (fd, value) = (socket.as_fd().as_raw_fd(), (&raw mut cookie).cast());
    // SAFETY: `value` points to `len` bytes.
    let failed =
        unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, SO_NETNS_COOKIE, value, &mut len) };
    (failed == 0).then_some(cookie)
}
