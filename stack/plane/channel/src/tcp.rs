//! A TCP connection over loopback, as a pair of sockets.

use std::io;
use std::net::{Ipv4Addr, TcpListener, TcpStream};

pub(crate) fn pair() -> io::Result<[TcpStream; 2]> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let first = TcpStream::connect(listener.local_addr()?)?;
    // Any process can connect to the port while it is open.
    let second = loop {
        let (socket, peer) = listener.accept()?;
        if peer == first.local_addr()? {
            break socket;
        }
    };
    first.set_nodelay(true)?;
    second.set_nodelay(true)?;
    Ok([first, second])
}
