//! Which device a port's name stands for, and what DPDK needs to open it.

use std::fmt::{self, Display};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, absolute};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketType};

/// With its NUL, it fills a `sockaddr_un`.
const LONGEST_SOCKET: usize = 107;
const LONGEST_INTERFACE: usize = 15;
const FORMS: &str = "use memif:SOCKET, af_packet:INTERFACE or mlx5:DEVICE";

/// Of a memif, whose client makes the rings and connects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Server,
    Client,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Device {
    Memif(String),
    AfPacket(String),
    /// A PCI address or a scalable function, and any options of the driver.
    Mlx5(String),
}

impl Display for Device {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Memif(socket) => write!(out, "memif:{socket}"),
            Self::AfPacket(interface) => write!(out, "af_packet:{interface}"),
            Self::Mlx5(device) => write!(out, "mlx5:{device}"),
        }
    }
}

impl Device {
    pub fn parse(port: &str) -> io::Result<Self> {
        let refuse = |why: &str| {
            Err(io::Error::new(ErrorKind::InvalidInput, format!("{port:?} is no DPDK port: {why}")))
        };
        let Some((kind, name)) = port.split_once(':').filter(|(_, name)| !name.is_empty()) else {
            return refuse(FORMS);
        };
        let (device, name, longest): (fn(_) -> _, String, _) = match &*kind.to_ascii_lowercase() {
            // DPDK takes no relative path.
            "memif" => (Self::Memif, absolute(name)?.display().to_string(), LONGEST_SOCKET),
            "af_packet" => (Self::AfPacket, name.into(), LONGEST_INTERFACE),
            "mlx5" => return Ok(Self::Mlx5(name.into())),
            _ => return refuse(FORMS),
        };
        if name.len() > longest {
            return refuse(&format!("{name} is too long, as {longest} bytes is the most"));
        }
        // DPDK's options have no quoting.
        if name.contains([',', '=', '[', ']', '\0']) {
            return refuse("DPDK takes no name with a comma, an equals sign or brackets");
        }
        Ok(device(name))
    }

    pub fn blame(&self, error: io::Error) -> io::Error {
        io::Error::new(error.kind(), format!("cannot open the port {self}: {error}"))
    }

    /// DPDK's libraries for it, each after those that it needs. The last is the driver.
    pub fn libraries(&self) -> &'static [&'static str] {
        match self {
            Self::Memif(_) => &["net_memif"],
            Self::AfPacket(_) => &["net_af_packet"],
            Self::Mlx5(_) => &["bus_auxiliary", "common_mlx5", "net_mlx5"],
        }
    }

    /// What DPDK calls it. `index` tells a process's virtual devices apart.
    pub fn arguments(&self, index: usize, role: Role, queues: usize) -> String {
        match self {
            Self::Memif(socket) => {
                let role = if role == Role::Server { "server" } else { "client" };
                // An abstract socket has no permissions, so anybody could connect to it.
                format!("net_memif{index},role={role},socket-abstract=no,socket={socket}")
            }
            Self::AfPacket(interface) => {
                format!("net_af_packet{index},iface={interface},framecnt=2048,qpairs={queues}")
            }
            Self::Mlx5(device) if device.starts_with("mlx5_core.") => format!("auxiliary:{device}"),
            Self::Mlx5(device) => device.clone(),
        }
    }

    /// Finds the common faults, of which DPDK would say only that a probe failed.
    pub fn prepare(&self, role: Role, time_limit: Duration) -> io::Result<()> {
        match self {
            Self::Memif(socket) if role == Role::Server => vacate(Path::new(socket)),
            Self::Memif(socket) => {
                let is_bound = || is_bound(Path::new(socket)).unwrap_or(false);
                crate::port::await_that(time_limit, is_bound, "nothing listens on its socket")
            }
            Self::AfPacket(interface) => {
                let socket = net::socket(AddressFamily::PACKET, SocketType::RAW, None)
                    .map_err(|error| io::Error::other(format!("it needs CAP_NET_RAW ({error})")))?;
                net::netdevice::name_to_index(socket, interface)
                    .map(drop)
                    .map_err(|_| io::Error::other("there is no such interface"))
            }
            Self::Mlx5(_) => Ok(()),
        }
    }
}

/// Asks with a socket of the wrong type, so that a live server sees no connection.
fn is_bound(socket: &Path) -> io::Result<bool> {
    let probe = net::socket(AddressFamily::UNIX, SocketType::DGRAM, None)?;
    match net::connect(probe, &net::SocketAddrUnix::new(socket)?) {
        Ok(()) | Err(Errno::PROTOTYPE) => Ok(true),
        Err(Errno::CONNREFUSED | Errno::NOENT) => Ok(false),
        Err(error) => Err(error.into()),
    }
}

/// Removes the socket that a killed server has left, and nothing else.
fn vacate(socket: &Path) -> io::Result<()> {
    match socket.symlink_metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            let folder = socket.parent().unwrap_or(socket);
            rustix::fs::access(folder, rustix::fs::Access::WRITE_OK).map_err(|error| {
                io::Error::other(format!("cannot write to {}: {error}", folder.display()))
            })
        }
        Err(error) => Err(error),
        Ok(found) if !found.file_type().is_socket() => {
            Err(io::Error::new(ErrorKind::AlreadyExists, "a file that is no socket is in the way"))
        }
        Ok(_) if is_bound(socket)? => {
            Err(io::Error::new(ErrorKind::AddrInUse, "another process listens on its socket"))
        }
        Ok(_) => std::fs::remove_file(socket),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_smuggle_in_options() {
        let long = format!("memif:/{}", "a".repeat(LONGEST_SOCKET));
        for port in ["memif:a,role=client", "af_packet:eth0,qpairs=2", "memif:", "tap:0", "", &long]
        {
            assert_eq!(Device::parse(port).unwrap_err().kind(), ErrorKind::InvalidInput, "{port}");
        }
    }

    #[test]
    fn a_bluefield_s_functions_are_found_on_their_buses() {
        let arguments = |port| Device::parse(port).unwrap().arguments(0, Role::Server, 1);
        assert_eq!(arguments("MLX5:mlx5_core.sf.2"), "auxiliary:mlx5_core.sf.2");
        assert_eq!(arguments("mlx5:0000:03:00.0,dv_flow_en=1"), "0000:03:00.0,dv_flow_en=1");
    }
}
