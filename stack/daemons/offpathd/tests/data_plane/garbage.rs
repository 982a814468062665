//! A function that ignores the library and writes what it likes to all that it has been given.

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use offpath_channel::handshake::expect_channel;
use offpath_channel::{Channel, End};
use offpath_control::Ticket;
use offpath_control::attach::{Answer, Credential, dial};
use offpath_function::Function;
use offpath_os::poll::{Events, Poller, Token};
use offpath_os::shm::Mapping;
use offpath_os::socket::Connection;
use offpath_pool::{ENGINE, Holder, Pool};
use offpath_wire::{BufferRef, Descriptor, Kind, Ttl};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};

use crate::cluster::{Cluster, ask, eventually};

/// The rogue's tenant may call `host`'s, so that its traffic gets as far as it possibly can.
const TENANTS: &str = "tenants = { a-host.allow = ['rogue'], rogue.buffers = 64 }";
const FUNCTIONS: [&str; 5] =
    ["client a-host a", "far a-host b", "near a-host a", "rogue rogue a", "rogue-far rogue b"];
const HOST: u16 = 0;

struct Rogue {
    _agent: Connection,
    ticket: Ticket,
    holder: Holder,
    pool: Mapping,
    rings: Mapping,
    /// Its own copies of the channel's socket and doorbells.
    fds: Vec<OwnedFd>,
    channel: Box<dyn Channel>,
    poller: Poller,
}

impl Rogue {
    fn attach(cluster: &Cluster) -> Self {
        let (address, token) = cluster.credentials("rogue");
        let agent = dial(&address, Credential::Token(token)).unwrap();
        let (welcome, memory) = loop {
            if let (Answer::Welcome(welcome), mut fds) = agent.recv().unwrap() {
                break (welcome, fds.remove(0));
            }
        };
        let end = Self::dial(cluster, welcome.ticket).unwrap();
        let mut fds: Vec<_> = end.fds.iter().map(|fd| fd.try_clone().unwrap()).collect();
        let poller = Poller::new().unwrap();
        Self {
            _agent: agent,
            ticket: welcome.ticket,
            pool: Mapping::new(&memory, 0).unwrap(),
            holder: Holder::new(
                Pool::open(memory, welcome.layout).unwrap(),
                welcome.ticket.instance,
            ),
            rings: Mapping::new(fds.pop().unwrap(), 0).unwrap(),
            fds,
            channel: end.open(&poller, Token::new(0, 0)).unwrap(),
            poller,
        }
    }

    fn dial(cluster: &Cluster, ticket: Ticket) -> std::io::Result<End> {
        let engine = dial(&cluster.addresses[0].engine, Credential::Ticket(ticket))?;
        expect_channel(&engine, engine.recv()?)
    }

    fn is_evicted(&mut self) -> bool {
        let mut events = Events::default();
        self.poller.wait(&mut events, Some(Duration::ZERO)).unwrap();
        std::iter::from_fn(|| events.pop()).any(|event| event.hung_up)
    }

    fn act(&mut self, act: &Act) {
        match *act {
            Act::Send(descriptor) => self.channel.send(descriptor),
            Act::Ring(at, word) => self.rings[at % self.rings.len()].store(word, Relaxed),
            Act::Slot(slot, words) => {
                // The second side's slots, each with the stamp that makes the engine read it.
                let entry = &self.rings[64 + 4 * (256 + slot)..];
                entry[1].store(words[0], Relaxed);
                entry[2].store(words[1], Relaxed);
                entry[0].store(slot as u64 + 1, Relaxed);
            }
            Act::Pool(at, word) => self.pool[at].store(word, Relaxed),
            Act::Jam => {
                // Filling an eventfd and making it blocking would hang any other process that rang
                // it.
                for fd in &self.fds {
                    for count in (0..64).rev().map(|bit| 1u64 << bit) {
                        rustix::io::ioctl_fionbio(fd, true).unwrap();
                        let _ = rustix::io::write(fd, &count.to_ne_bytes());
                    }
                }
                rustix::io::ioctl_fionbio(&self.fds[2], false).unwrap();
                let _ = self.channel.arm();
            }
        }
        self.channel.flush();
    }
}

#[derive(Clone, Debug)]
enum Act {
    Send(Descriptor),
    Ring(usize, u64),
    Slot(usize, [u64; 2]),
    Pool(usize, u64),
    Jam,
}

/// Mostly plausible, because pure noise is turned out at its first descriptor.
fn descriptor() -> impl Strategy<Value = Descriptor> {
    let kind = prop_oneof![
        20 => Just(Kind::Request), 4 => Just(Kind::Message), 6 => Just(Kind::Reply),
        6 => Just(Kind::Done), 1 => Just(Kind::Release), 1 => Just(Kind::Credit),
    ];
    let len = prop_oneof![30 => 0..=32_768u32, 1 => 32_769..1u32 << 25];
    let index = prop_oneof![30 => 0..64u16, 1 => any::<u16>()];
    let id = prop_oneof![8192..8200u32, any::<u32>()];
    (kind, len, index, 0..3u16, id, 0..6u16, 0..50_000_000u64).prop_map(
        |(kind, len, index, generation, id, peer, nanos)| {
            let (buffer, ttl) = (BufferRef { index, generation }, Ttl::from_nanos(nanos));
            Descriptor { len, buffer, id, peer, ttl, ..Descriptor::new(kind) }
        },
    )
}

fn act() -> impl Strategy<Value = Act> {
    let word = || prop_oneof![0..300u64, any::<u64>()];
    prop_oneof![
        30 => descriptor().prop_map(Act::Send),
        3 => (prop_oneof![0..64usize, any::<usize>()], word()).prop_map(|(at, it)| Act::Ring(at, it)),
        2 => (0..40usize, any::<[u64; 2]>()).prop_map(|(slot, words)| Act::Slot(slot, words)),
        3 => (1..72usize, word()).prop_map(|(at, word)| Act::Pool(at, word)),
        1 => Just(Act::Jam),
    ]
}

fn start() -> (Cluster, Function) {
    let cluster = Cluster::start(&format!("{TENANTS}\nnetwork.local_calls = 'engine'"), &FUNCTIONS);
    ["near", "far", "rogue-far"].into_iter().for_each(|name| cluster.echo(name));
    let client = cluster.attach("client");
    (cluster, client)
}

#[test]
fn garbage_harms_no_other_tenant() {
    let (cluster, client) = start();
    let config = ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        cases: 300,
        failure_persistence: None,
        ..Default::default()
    };
    let outcome = TestRunner::new(config).run(&vec(act(), 1..40), |acts| {
        let mut rogue = Rogue::attach(&cluster);
        // These are open while the garbage arrives, with ids that the rogue tries to answer.
        let calls = ["near", "far"].map(|name| {
            (
                name,
                client.call(
                    client.resolve(name).unwrap(),
                    client.buffer_with(name.as_bytes()).unwrap(),
                ),
            )
        });
        acts.iter().for_each(|act| rogue.act(act));
        for (name, call) in calls {
            prop_assert_eq!(call.wait().map(|reply| reply.to_vec()), Ok(name.into()));
            prop_assert_eq!(ask(&client, name, &[9; 20_000]), Ok(vec![9; 20_000]));
        }
        Ok(())
    });
    outcome.unwrap();
    cluster.assert_no_leak(Some(HOST));
}

#[test]
fn a_bad_descriptor_gets_its_sender_turned_out_for_good() {
    let (cluster, _) = start();
    let request = Descriptor::new(Kind::Request);
    for (descriptor, why) in [
        (Descriptor { len: 32_769, ..request }, "outside its pool"),
        (
            Descriptor { buffer: BufferRef { index: 64, generation: 0 }, ..request },
            "outside its pool",
        ),
        (Descriptor::new(Kind::Post), "which functions may not"),
    ] {
        let mut rogue = Rogue::attach(&cluster);
        rogue.act(&Act::Send(descriptor));
        eventually("the engine hangs up", || rogue.is_evicted());
        let refusal = Rogue::dial(&cluster, rogue.ticket).unwrap_err().to_string();
        assert!(refusal.contains(why), "{refusal}");
    }
    cluster.assert_no_leak(None);
}

#[test]
fn death_at_any_step_of_a_hand_over_leaks_nothing() {
    let (cluster, client) = start();
    let mut rogue = Rogue::attach(&cluster);
    std::mem::forget(rogue.holder.alloc().unwrap());
    // Marked for the engine, but never sent.
    rogue.holder.alloc().unwrap().hand_to(ENGINE);
    // Sent, with a reply that is delivered but never claimed.
    let buffer = rogue.holder.alloc().unwrap().hand_to(ENGINE);
    let (peer, ttl) = (client.resolve("rogue-far").unwrap().0, Ttl::from_nanos(20_000_000_000));
    rogue.act(&Act::Send(Descriptor {
        buffer,
        len: 1,
        peer,
        ttl,
        ..Descriptor::new(Kind::Request)
    }));
    eventually("the reply comes", || {
        rogue.channel.recv().unwrap().is_some_and(|it| it.kind == Kind::Reply)
    });
    // Each of these then hears nothing more.
    let caller = cluster.attach("rogue-far");
    let call = caller.call(caller.resolve("rogue").unwrap(), caller.alloc().unwrap());
    eventually("the request comes", || rogue.channel.recv().unwrap().is_some());
    drop(rogue);
    assert_eq!(call.wait().unwrap_err(), offpath_function::Error::Lost);
    cluster.assert_no_leak(None);
}
