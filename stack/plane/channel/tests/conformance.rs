use std::os::fd::OwnedFd;
use std::time::Duration;

use offpath_channel::{Broken, Channel, ChannelKind, End};
use offpath_os::poll::{Events, Poller, Token};
use offpath_wire::{Descriptor, Kind};
use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};

/// Half of a pool of the default size: a function that is stuck must not tie all of it up.
const MOST_HELD: u32 = 512;

/// Every kind that this user can have. `sk_msg_without_the_privilege_says_so` covers the rest.
fn kinds() -> Vec<ChannelKind> {
    let held = capabilities(None).unwrap().effective;
    let sk_msg = held.contains(CapabilitySet::BPF | CapabilitySet::NET_ADMIN);
    let always = [ChannelKind::Ring, ChannelKind::Socket, ChannelKind::Tcp];
    always.into_iter().chain(sk_msg.then_some(ChannelKind::SkMsg)).collect()
}

struct Sleeper {
    channel: Box<dyn Channel>,
    poller: Poller,
}

impl Sleeper {
    fn new(end: End) -> Self {
        let poller = Poller::new().unwrap();
        Self { channel: end.open(&poller, Token::new(0, 0)).unwrap(), poller }
    }

    fn sleep(&mut self) {
        if self.channel.arm() {
            let mut events = Events::default();
            self.poller.wait(&mut events, Some(Duration::from_secs(20))).unwrap();
            self.channel.notify(events.pop().expect("a wake-up was lost"));
            // A ring's last bell and its peer's end can come in one wait.
            std::iter::from_fn(|| events.pop()).for_each(|event| self.channel.notify(event));
        }
        self.channel.disarm();
    }

    fn recv(&mut self) -> Result<u32, Broken> {
        loop {
            let next = self.channel.recv()?;
            self.channel.flush();
            match next {
                Some(descriptor) => return Ok(descriptor.id),
                None => self.sleep(),
            }
        }
    }

    fn offer(&mut self, ids: impl IntoIterator<Item = u32>) {
        ids.into_iter().for_each(|id| self.channel.send(Descriptor::done(id, Ok(()))));
        self.channel.flush();
    }

    /// Waits for room, from a peer that says nothing meanwhile.
    fn send(&mut self, ids: impl IntoIterator<Item = u32>) {
        self.offer(ids);
        while self.channel.backlog() > 0 {
            self.sleep();
            assert_eq!(self.channel.recv(), Ok(None));
            self.channel.flush();
        }
    }
}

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
    for kind in kinds() {
        let [left, right] = offpath_channel::pair(kind).unwrap();
        let sender = std::thread::spawn(|| Sleeper::new(left).send(0..50_000));
        let mut receiver = Sleeper::new(right);
        for id in 0..50_000 {
            assert_eq!(receiver.recv(), Ok(id));
        }
        assert_eq!(receiver.recv(), Err(Broken::Closed));
        sender.join().unwrap();
    }
}

#[test]
fn the_doorbell_outlasts_its_socket_buffer() {
    for kind in kinds() {
        let [left, right] = offpath_channel::pair(kind).unwrap();
        let echo = std::thread::spawn(|| {
            let mut echo = Sleeper::new(right);
            while let Ok(id) = echo.recv() {
                echo.send([id]);
            }
        });
        let mut caller = Sleeper::new(left);
        for id in 0..5000 {
            caller.send([id]);
            assert_eq!(caller.recv(), Ok(id));
        }
        drop(caller);
        echo.join().unwrap();
    }
}

#[test]
fn bursts_in_both_directions_at_once_do_not_deadlock() {
    for kind in kinds() {
        let [left, right] = offpath_channel::pair(kind).unwrap();
        let exchange = move |end| {
            let mut end = Sleeper::new(end);
            end.offer(0..50_000);
            (0..50_000).for_each(|id| assert_eq!(end.recv(), Ok(id), "{kind:?}"));
            end
        };
        // It goes on flushing until the other end has had everything and left.
        let stayer = std::thread::spawn(move || exchange(right).recv());
        exchange(left).send([]);
        assert_eq!(stayer.join().unwrap(), Err(Broken::Closed));
    }
}

#[test]
fn last_words_outlive_either_end_even_if_it_left_input_unread() {
    for (kind, is_swapped) in kinds().into_iter().flat_map(|kind| [(kind, false), (kind, true)]) {
        let mut ends = offpath_channel::pair(kind).unwrap();
        ends.rotate_left(is_swapped.into());
        let [mut victim, mut survivor] = ends.map(Sleeper::new);
        // TCP answers that with a reset, and drops what it has yet to send. It is then lost like a
        // backlog, whose buffers the audit finds.
        if kind != ChannelKind::Tcp {
            survivor.send([7]);
        }
        (0..100).for_each(|id| victim.send([id]));
        drop(victim);
        // Had the map died with the victim, the kernel would by then have freed the queue too.
        std::thread::sleep(Duration::from_millis(100));
        survivor.offer([8]);
        (0..100).for_each(|id| assert_eq!(survivor.recv(), Ok(id), "{kind:?}"));
        assert_eq!(survivor.recv(), Err(Broken::Closed), "{kind:?}");
    }
}

#[test]
fn a_peer_that_stops_reading_shows_as_a_backlog_and_can_catch_up() {
    for kind in kinds() {
        let [left, right] = offpath_channel::pair(kind).unwrap();
        let (mut sender, total) = (Sleeper::new(left), 20 * MOST_HELD);
        (0..total).for_each(|id| sender.offer([id]));
        let held = total - sender.channel.backlog() as u32;
        assert!(held <= MOST_HELD, "{kind:?} holds {held} descriptors");
        let reader = std::thread::spawn(move || {
            let mut reader = Sleeper::new(right);
            (0..total).for_each(|id| assert_eq!(reader.recv(), Ok(id), "{kind:?}"));
            assert_eq!(reader.recv(), Err(Broken::Closed));
        });
        sender.send([]);
        drop(sender);
        reader.join().unwrap();
    }
}

#[test]
fn a_credit_that_was_not_due_is_not_swallowed() {
    for kind in kinds() {
        let [mut forger, mut engine] = offpath_channel::pair(kind).unwrap().map(Sleeper::new);
        forger.channel.send(Descriptor { id: 7, ..Descriptor::new(Kind::Credit) });
        forger.channel.flush();
        assert_eq!(engine.recv(), Ok(7), "{kind:?}");
    }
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
