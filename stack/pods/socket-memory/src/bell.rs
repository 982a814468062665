//! One eventfd that wakes either end of a connection.
//!
//! Its count stays near the middle of its range, so it is always both readable and writable. A
//! write is then an input edge, which the client watches for, and a read an output edge, which the
//! server does. Nobody clears it, so no waiter can take a ring from another.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::event::epoll::EventFlags;
use rustix::event::{EventfdFlags, eventfd};

use crate::Role;

pub fn create() -> io::Result<OwnedFd> {
    let bell =
        eventfd(0, EventfdFlags::SEMAPHORE | EventfdFlags::NONBLOCK | EventfdFlags::CLOEXEC)?;
    rustix::io::write(&bell, &(1u64 << 63).to_ne_bytes())?;
    Ok(bell)
}

pub fn ring(bell: impl AsFd, whom: Role) {
    let _ = match whom {
        Role::Client => rustix::io::write(bell, &1u64.to_ne_bytes()),
        Role::Server => rustix::io::read(bell, &mut [0; 8]),
    };
}

/// What to ask of epoll in order to hear the rings for `whom`. Adding or modifying the
/// registration counts as one.
pub fn edge(whom: Role) -> EventFlags {
    EventFlags::ET | if whom == Role::Client { EventFlags::IN } else { EventFlags::OUT }
}

#[cfg(test)]
mod tests {
    use rustix::buffer::spare_capacity;
    use rustix::event::Timespec;
    use rustix::event::epoll::{self, CreateFlags, EventData};

    use super::*;

    #[test]
    fn a_ring_reaches_every_waiter_of_one_end() {
        let bell = create().unwrap();
        let waiters = [Role::Client, Role::Client, Role::Server].map(|role| {
            let waiter = epoll::create(CreateFlags::CLOEXEC).unwrap();
            epoll::add(&waiter, &bell, EventData::new_u64(0), edge(role)).unwrap();
            waiter
        });
        let heard = || {
            waiters.each_ref().map(|waiter| {
                let mut events = Vec::with_capacity(1);
                epoll::wait(waiter, spare_capacity(&mut events), Some(&Timespec::default()))
                    .unwrap()
            })
        };
        heard();
        for (whom, expected) in [(Role::Client, [1, 1, 0]), (Role::Server, [0, 0, 1])] {
            ring(&bell, whom);
            assert_eq!(heard(), expected);
            assert_eq!(heard(), [0, 0, 0]);
        }
    }
}
