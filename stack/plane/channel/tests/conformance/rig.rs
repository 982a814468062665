//! The two ends of a channel, each on a thread of its own.

use std::os::unix::net::UnixStream;
use std::sync::mpsc;
use std::time::Duration;
use std::{env, thread};

use offpath_channel::{Broken, Channel, ChannelKind, End, comch};
use offpath_os::poll::{Events, Poller, Token};
use offpath_wire::Descriptor;
use rustix::thread::{CapabilitySet, capabilities};

/// Where DOCA plays both sides of a BlueField, this holds the card's address on its host.
const CARD_VARIABLE: &str = "OFFPATH_TEST_CARD";
const CHANNEL: Token = Token { class: 0, index: 0 };
const SERVER: Token = Token { class: 1, index: 0 };
/// Goes there and back once Comch has connected, which takes both ends' attention.
const GREETING: u32 = u32::MAX;

/// Every kind that this user can have. `sk_msg_without_the_privilege_says_so` covers the rest.
pub fn kinds() -> Vec<ChannelKind> {
    if env::var_os(CARD_VARIABLE).is_some() {
        return vec![ChannelKind::ComchEvent, ChannelKind::ComchPoll];
    }
    let held = capabilities(None).unwrap().effective;
    let sk_msg = held.contains(CapabilitySet::BPF | CapabilitySet::NET_ADMIN);
    let always = [ChannelKind::Ring, ChannelKind::Socket, ChannelKind::Tcp];
    always.into_iter().chain(sk_msg.then_some(ChannelKind::SkMsg)).collect()
}

pub struct Sleeper {
    pub channel: Box<dyn Channel>,
    pub kind: ChannelKind,
    server: Option<comch::Server>,
    poller: Poller,
}

impl Sleeper {
    pub fn new(end: End) -> Self {
        let (poller, kind) = (Poller::new().unwrap(), end.handle.kind);
        Self { channel: end.open(&poller, CHANNEL).unwrap(), kind, server: None, poller }
    }

    fn sleep(&mut self) {
        let may_sleep = self.server.iter().all(comch::Server::arm) && self.channel.arm();
        let mut events = Events::default();
        let patience = if may_sleep { Duration::from_secs(20) } else { Duration::ZERO };
        self.poller.wait(&mut events, Some(patience)).unwrap();
        // A ring's last bell and its peer's end can come in one wait.
        let woken = std::iter::from_fn(|| events.pop()).map(|it| self.channel.notify(it)).count();
        assert!(woken > 0 || !may_sleep, "a wake-up was lost");
        self.channel.disarm();
        thread::yield_now();
    }

    fn try_recv(&mut self) -> Result<Option<u32>, Broken> {
        self.server.iter().for_each(|server| server.poll().unwrap());
        let next = self.channel.recv()?;
        self.channel.flush();
        Ok(next.map(|descriptor| descriptor.id))
    }

    pub fn recv(&mut self) -> Result<u32, Broken> {
        loop {
            match self.try_recv()? {
                Some(id) => return Ok(id),
                None => self.sleep(),
            }
        }
    }

    pub fn offer(&mut self, ids: impl IntoIterator<Item = u32>) {
        ids.into_iter().for_each(|id| self.channel.send(Descriptor::done(id, Ok(()))));
        self.channel.flush();
    }

    /// Waits for room, from a peer that says nothing meanwhile.
    pub fn send(&mut self, ids: impl IntoIterator<Item = u32>) {
        self.offer(ids);
        while self.channel.backlog() > 0 {
            self.sleep();
            assert_eq!(self.try_recv(), Ok(None));
        }
    }
}

type Opener = Box<dyn FnOnce() -> Sleeper + Send>;

/// The engine's end, and a function's.
fn comch_ends(kind: ChannelKind) -> [Opener; 2] {
    let ((near, far), (invite, invited)) = (UnixStream::pair().unwrap(), mpsc::channel());
    let engine = move || {
        let (poller, host) =
            (Poller::new().unwrap(), env::var(CARD_VARIABLE).unwrap().parse().ok());
        let server = comch::Server::start(kind, [None, host], &poller, SERVER).unwrap();
        let (channel, handle) = server.offer(near.into(), CHANNEL).unwrap();
        invite.send(handle).unwrap();
        let mut engine = Sleeper { channel, kind, server: Some(server), poller };
        assert_eq!(engine.recv(), Ok(GREETING));
        engine.send([GREETING]);
        engine
    };
    let function = move || {
        let mut function =
            Sleeper::new(End { handle: invited.recv().unwrap(), fds: vec![far.into()] });
        function.offer([GREETING]);
        assert_eq!(function.recv(), Ok(GREETING));
        function
    };
    [Box::new(engine), Box::new(function)]
}

/// On every kind of channel, with each of the two at each end.
pub fn both_ways(one: impl Fn(Sleeper) + Sync, other: impl Fn(Sleeper) + Sync) {
    for (kind, is_swapped) in kinds().into_iter().flat_map(|kind| [(kind, false), (kind, true)]) {
        println!("{kind:?}, swapped: {is_swapped}");
        let mut ends = match kind.is_comch() {
            true => comch_ends(kind),
            false => {
                offpath_channel::pair(kind).unwrap().map(|it| Box::new(|| Sleeper::new(it)) as _)
            }
        };
        ends.rotate_left(is_swapped.into());
        let [first, second] = ends;
        thread::scope(|scope| {
            scope.spawn(|| one(first()));
            scope.spawn(|| other(second()));
        });
    }
}
