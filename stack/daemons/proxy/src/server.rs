//! The user's server: starting it, and keeping its port to this machine.

use std::ffi::OsString;
use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::process::{Child, Command};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use offpath_control::attach::{AGENT_VARIABLE, TOKEN_VARIABLE};
use rustix::net::sockopt;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use socket2::SockRef;

const POLL: Duration = Duration::from_millis(1);
/// The state `LISTEN`, in /proc/net/tcp.
const LISTENING: &str = "0A";

pub struct Server {
    pub process: Child,
    /// Readable once it has ended.
    pub pidfd: OwnedFd,
    pub address: SocketAddr,
}

/// The address and the inode of each socket that listens on `port`.
fn listeners(port: u16) -> Vec<(IpAddr, String)> {
    let parse = |row: &str| {
        let columns = Vec::from_iter(row.split_whitespace());
        let (ip, own) = columns.get(1)?.split_once(':')?;
        (u16::from_str_radix(own, 16) == Ok(port) && columns[3] == LISTENING).then_some(())?;
        let words = (0..ip.len())
            .step_by(8)
            .map(|at| u32::from_str_radix(&ip[at..at + 8], 16).unwrap_or(0));
        let bytes = Vec::from_iter(words.flat_map(u32::to_ne_bytes));
        let ip = <[u8; 4]>::try_from(&*bytes)
            .map(IpAddr::from)
            .or(<[u8; 16]>::try_from(bytes).map(IpAddr::from));
        Some((ip.ok()?.to_canonical(), format!("socket:[{}]", columns.get(9)?)))
    };
    let tables =
        ["/proc/net/tcp", "/proc/net/tcp6"].map(|it| fs::read_to_string(it).unwrap_or_default());
    tables.iter().flat_map(|it| it.lines()).filter_map(parse).collect()
}

/// A copy of that socket, from the process or one of its descendants.
fn borrow(pid: i32, socket: &str) -> Option<OwnedFd> {
    let entries =
        |name| fs::read_dir(format!("/proc/{pid}/{name}")).into_iter().flatten().flatten();
    let own = || {
        let entry = entries("fd").find(|it| it.path().read_link().is_ok_and(|it| it == *socket))?;
        let pidfd = pidfd_open(Pid::from_raw(pid)?, PidfdFlags::empty()).ok()?;
        pidfd_getfd(pidfd, entry.file_name().to_str()?.parse().ok()?, PidfdGetfdFlags::empty()).ok()
    };
    own().or_else(|| {
        let children =
            entries("task").flat_map(|it| fs::read_to_string(it.path().join("children")));
        String::from_iter(children)
            .split_whitespace()
            .find_map(|it| borrow(it.parse().ok()?, socket))
    })
}

impl Server {
    /// Returns once it listens. `Err` within is the status with which it has ended before.
    pub fn start(words: &[OsString]) -> Result<Result<Self, i32>> {
        // If another program takes it meanwhile, the server ends and is started again.
        let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
        let mut command = Command::new(&words[0]);
        command.args(words[1..].iter().map(|it| match it.to_str() {
            Some(word) => {
                word.replace("${PORT}", "$PORT").replace("$PORT", &port.to_string()).into()
            }
            None => it.clone(),
        }));
        command.env("PORT", port.to_string()).env("HOST", "127.0.0.1");
        command.env_remove(AGENT_VARIABLE).env_remove(TOKEN_VARIABLE);
        let mut process =
            command.spawn().with_context(|| format!("cannot run {}", words[0].display()))?;
        let pidfd = pidfd_open(Pid::from_child(&process), PidfdFlags::empty())?;
        let found = loop {
            match (listeners(port), process.try_wait()?) {
                (_, Some(status)) => {
                    return Ok(Err(status.code().filter(|it| *it != 0).unwrap_or(1)));
                }
                (found, None) if found.is_empty() => std::thread::sleep(POLL),
                (found, None) => break found,
            }
        };
        // Most servers listen on every address, where clients could go round the gateway's tokens.
        for (ip, socket) in found.iter().filter(|it| !it.0.is_loopback()) {
            let own = borrow(process.id() as i32, socket).filter(|_| ip.is_unspecified());
            if own.is_none_or(|it| SockRef::from(&it).bind_device(Some(b"lo")).is_err()) {
                process.kill().and_then(|()| process.wait())?;
                bail!(
                    "the server listens on {ip}, where other machines could reach it; have it listen on $HOST"
                );
            }
        }
        let is_v6 = |(ip, socket): &(IpAddr, String)| {
            let is_v6_only = || {
                borrow(process.id() as i32, socket)
                    .is_some_and(|it| sockopt::ipv6_v6only(it) == Ok(true))
            };
            ip.is_ipv6() && (ip.is_loopback() || is_v6_only())
        };
        let ip = match found[0].0 {
            ip if ip.is_loopback() => ip,
            _ if is_v6(&found[0]) => Ipv6Addr::LOCALHOST.into(),
            _ => Ipv4Addr::LOCALHOST.into(),
        };
        Ok(Ok(Self { process, pidfd, address: SocketAddr::new(ip, port) }))
    }
}
