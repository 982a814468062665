//! Tells a function from a scraper, when either connects to `/metrics`.
//!
//! A function could hide its socket from any search, but cannot put it into a process that is no
//! function. So a client of our own user and machine must be shown to be such a process.

use std::fs;
use std::net::{IpAddr, SocketAddr, TcpStream, UdpSocket};
use std::path::PathBuf;

use crate::{procfs, sandbox};

/// An address of `/proc/net/tcp` or `tcp6`, whose words are in this machine's byte order.
fn parse(text: &str) -> Option<(IpAddr, u16)> {
    let (ip, port) = text.split_once(':')?;
    let words = hex::decode(ip).ok()?;
    let words = words.as_chunks().0.iter().map(|word| u32::from_be_bytes(*word).to_ne_bytes());
    let bytes = Vec::from_iter(words.flatten());
    let v4 = <[u8; 4]>::try_from(&*bytes).map(IpAddr::from);
    let ip = v4.or_else(|_| <[u8; 16]>::try_from(&*bytes).map(IpAddr::from)).ok()?;
    Some((ip.to_canonical(), u16::from_str_radix(port, 16).ok()?))
}

/// The user and the inode of the socket at `local` that is connected to `remote`.
fn find_socket(local: SocketAddr, remote: SocketAddr) -> Option<(u32, String)> {
    let wanted = [local, remote].map(|it| Some((it.ip().to_canonical(), it.port())));
    let owner = |line: &str| {
        let fields = Vec::from_iter(line.split_whitespace());
        let [_, local, remote, _, _, _, _, user, _, inode, ..] = fields[..] else { return None };
        let is_it = [local, remote].map(parse) == wanted && inode != "0";
        Some((user.parse().ok().filter(|_| is_it)?, inode.into()))
    };
    let mut tables = ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().flat_map(fs::read_to_string);
    tables.find_map(|table| table.lines().find_map(owner))
}

fn holds(pid: u32, socket: &PathBuf) -> bool {
    let fds = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    fds.flat_map(|fd| fd.path().read_link()).any(|target| target == *socket)
}

pub(crate) fn is_no_function(client: &TcpStream) -> bool {
    let (Ok(peer), Ok(own)) = (client.peer_addr(), client.local_addr()) else { return false };
    // Only an address of this machine can be bound.
    if UdpSocket::bind((peer.ip().to_canonical(), 0)).is_err() {
        return true;
    }
    // A table that changes while it is read may leave a line out.
    let Some((user, inode)) = (0..3).find_map(|_| find_socket(peer, own)) else { return false };
    let socket = PathBuf::from(format!("socket:[{inode}]"));
    user != rustix::process::geteuid().as_raw()
        || procfs::pids().any(|pid| holds(pid, &socket) && sandbox::is_unconfined(pid))
}
