//! One suite for every channel.

mod rig;

use std::os::fd::OwnedFd;
use std::sync::Barrier;
use std::time::Duration;

use offpath_channel::{Broken, ChannelKind};
use offpath_wire::{Descriptor, Kind};
use rig::{Sleeper, both_ways, kinds};
use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};

/// Half of a pool of the default size: a function that is stuck must not tie all of it up.
const MOST_HELD: u32 = 512;

/// The bytes that have come through TCP to this socket and are unread.
fn tcp_receive_queue(socket: &OwnedFd) -> usize {
    let inode = rustix::fs::fstat(socket).unwrap().st_ino.to_string();
    // The table is no snapshot: a row can be missed while other sockets come and go.
    let queues = (0..100).find_map(|_| {
        let table = std::fs::read_to_string("/proc/net/tcp").unwrap();
        let mut rows = table.lines().map(|row| Vec::from_iter(row.split_whitespace()));
        rows.find(|row| row[9] == inode).map(|row| row[4].to_owned())
    });
    usize::from_str_radix(queues.unwrap().split_once(':').unwrap().1, 16).unwrap()
}

#[test]
fn a_burst_arrives_in_order_and_before_the_close() {
    both_ways(
        |mut sender| sender.send(0..50_000),
        |mut receiver| {
            (0..50_000).for_each(|id| assert_eq!(receiver.recv(), Ok(id)));
            assert_eq!(receiver.recv(), Err(Broken::Closed));
        },
    );
}

#[test]
fn the_doorbell_outlasts_its_socket_buffer() {
    both_ways(
        |mut caller| {
            for id in 0..5000 {
                caller.send([id]);
                assert_eq!(caller.recv(), Ok(id));
            }
        },
        |mut echo| {
            while let Ok(id) = echo.recv() {
                echo.send([id]);
            }
        },
    );
}

#[test]
fn bursts_in_both_directions_at_once_do_not_deadlock() {
    let exchange = |mut end: Sleeper| {
        end.offer(0..50_000);
        (0..50_000).for_each(|id| assert_eq!(end.recv(), Ok(id)));
        end
    };
    both_ways(
        |leaver| exchange(leaver).send([]),
        // It goes on flushing until the other end has had everything and left.
        |stayer| assert_eq!(exchange(stayer).recv(), Err(Broken::Closed)),
    );
}

#[test]
fn last_words_outlive_either_end_even_if_it_left_input_unread() {
    let turn = Barrier::new(2);
    both_ways(
        |mut victim| {
            turn.wait();
            victim.offer(0..100);
            drop(victim);
            turn.wait();
        },
        |mut survivor| {
            // TCP answers that with a reset, and drops what it has yet to send. It is then lost like
            // a backlog, whose buffers the audit finds.
            if survivor.kind != ChannelKind::Tcp {
                survivor.offer([7]);
            }
            turn.wait();
            turn.wait();
            // Had the map died with the victim, the kernel would by then have freed the queue too.
            std::thread::sleep(Duration::from_millis(100));
            survivor.offer([8]);
            (0..100).for_each(|id| assert_eq!(survivor.recv(), Ok(id)));
            assert_eq!(survivor.recv(), Err(Broken::Closed));
        },
    );
}

#[test]
fn a_peer_that_stops_reading_shows_as_a_backlog_and_can_catch_up() {
    let (total, turn) = (20 * MOST_HELD, Barrier::new(2));
    both_ways(
        |mut sender| {
            (0..total).for_each(|id| sender.offer([id]));
            let held = total - sender.channel.backlog() as u32;
            turn.wait();
            assert!(held <= MOST_HELD, "it holds {held} descriptors");
            sender.send([]);
        },
        |mut reader| {
            turn.wait();
            (0..total).for_each(|id| assert_eq!(reader.recv(), Ok(id)));
            assert_eq!(reader.recv(), Err(Broken::Closed));
        },
    );
}

#[test]
fn a_credit_that_was_not_due_is_not_swallowed() {
    both_ways(
        |mut forger| {
            forger.channel.send(Descriptor { id: 7, ..Descriptor::new(Kind::Credit) });
            forger.send([]);
        },
        |mut engine| assert_eq!(engine.recv(), Ok(7)),
    );
}

#[test]
fn sk_msg_bypasses_tcp_in_both_directions() {
    for kind in kinds() {
        let through_tcp = match kind {
            ChannelKind::Tcp => 10 * Descriptor::SIZE,
            ChannelKind::SkMsg => 0,
            _ => continue,
        };
        let mut ends = offpath_channel::pair(kind).unwrap().map(|end| {
            let socket = end.fds[0].try_clone().unwrap();
            (Sleeper::new(end), socket)
        });
        for _ in 0..2 {
            let [(sender, _), (receiver, socket)] = &mut ends;
            sender.send(0..10);
            while rustix::net::recv(&*socket, &mut [0u8], rustix::net::RecvFlags::PEEK).is_err() {}
            assert_eq!(tcp_receive_queue(socket), through_tcp, "{kind:?}");
            (0..10).for_each(|id| assert_eq!(receiver.recv(), Ok(id)));
            ends.reverse();
        }
    }
}

#[test]
fn sk_msg_without_the_privilege_says_so() {
    // Capabilities belong to a thread, so this takes them from no other test.
    let unprivileged = std::thread::spawn(|| {
        let held = capabilities(None).unwrap();
        set_capabilities(None, CapabilitySets { effective: CapabilitySet::empty(), ..held })
            .unwrap();
        offpath_channel::pair(ChannelKind::SkMsg)
    });
    let message = unprivileged.join().unwrap().unwrap_err().to_string();
    assert!(message.contains("eBPF") && message.contains("CAP_BPF"), "{message}");
}
