//! TCP as a link between machines.

use std::io;
use std::os::fd::AsFd;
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
