//! The channel of SPRIGHT, and of NADINO's engine on a host: TCP sockets whose sends an eBPF SK_MSG
//! program puts straight into the peer's receive queue. TCP itself only reports the close.
//!
//! Each pair has a map and a program of its own. Both ends hold the map, so what one of them has
//! sent can still be read after its death, and nothing outlives the second.

use std::io::{self, ErrorKind};
use std::net::TcpStream;
use std::os::fd::OwnedFd;

use offpath_os::bpf::Register::{R1, R2, R3, R4, R5};
use offpath_os::bpf::{Instruction, SocketMap};

use crate::tcp;

/// The socket and the map, for each end.
pub(crate) fn pair() -> io::Result<[Vec<OwnedFd>; 2]> {
    let sockets = tcp::pair()?;
    let map = OwnedFd::from(splice(&sockets).map_err(explain)?);
    let [first, second] = sockets;
    Ok([vec![first.into(), map.try_clone()?], vec![second.into(), map]])
}

fn splice([first, second]: &[TcpStream; 2]) -> io::Result<SocketMap> {
    let map = SocketMap::new(2)?;
    map.steer_sends(&redirect(&map, first.local_addr()?.port()))?;
    map.insert(0, first)?;
    map.insert(1, second)?;
    // A function gets a descriptor of it, and must not put other sockets in.
    map.freeze()?;
    Ok(map)
}

/// `return bpf_msg_redirect_map(msg, map, msg->local_port == first_port, BPF_F_INGRESS);`
///
/// Once the peer has left the map, that verdict is a drop and the send fails.
fn redirect(map: &SocketMap, first_port: u16) -> [Instruction; 9] {
    /// From `linux/bpf.h`; the first is an offset in `struct sk_msg_md`.
    const LOCAL_PORT: i16 = 64;
    const F_INGRESS: i32 = 1;
    const MSG_REDIRECT_MAP: i32 = 60;

    // The message is already in R1, where the helper wants it.
    let [map_low, map_high] = Instruction::load_map(R2, map);
    [
        map_low,
        map_high,
        // The peer's key is 0, unless the first socket is the sender.
        Instruction::set(R3, 0),
        Instruction::load_u32(R5, R1, LOCAL_PORT),
        Instruction::skip_unless(R5, first_port.into()),
        Instruction::set(R3, 1),
        Instruction::set(R4, F_INGRESS),
        Instruction::call(MSG_REDIRECT_MAP),
        Instruction::EXIT,
    ]
}

fn explain(error: io::Error) -> io::Error {
    let cure = match error.kind() {
        ErrorKind::PermissionDenied => "run as root, or with CAP_BPF and CAP_NET_ADMIN",
        ErrorKind::Unsupported | ErrorKind::InvalidInput => "use a kernel with CONFIG_BPF_SYSCALL",
        _ => return error,
    };
    let message = format!(
        "the sk-msg channel cannot load its eBPF program: {error}; {cure}, or choose another `channel`"
    );
    io::Error::new(error.kind(), message)
}
