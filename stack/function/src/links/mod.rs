//! An instance's channels, to the engine and to siblings, kept up as peers come and go.

mod callees;

use std::io;
use std::time::Duration;

use offpath_channel::handshake::Dial;
use offpath_channel::{Channel, End, ReadySet};
use offpath_control::Ticket;
use offpath_control::attach::{Answer, Credential, FunctionReport, Welcome};
use offpath_control::elastic::ReplicaId;
use offpath_os::clock::{self, MILLISECOND, NEVER, Nanos};
use offpath_os::poll::{Event, Events, Interest, Poller, Token};
use offpath_os::socket::Connection;
use offpath_pool::{ENGINE, Holder, State};
use offpath_wire::{Descriptor, FunctionId, InstanceId, Kind, Liveness, NodeId};

use self::callees::Callee;
pub(crate) use self::callees::Sibling;

const LINK: u32 = 0;
const AGENT: Token = Token::new(1, 0);
const DIAL: Token = Token::new(2, 0);
/// For the executor's alarm, which only needs to end the wait.
pub(crate) const ALARM: Token = Token::new(3, 0);
const RETRY: Nanos = 20 * MILLISECOND;
/// The engine's place among the links.
const ENGINE_PLACE: usize = 0;

/// Names a link, and not any later one in the same place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LinkId {
    place: u32,
    serial: u32,
}

pub(crate) struct Link {
    pub id: LinkId,
    pub channel: Box<dyn Channel>,
    /// The peer's name in the pool's ownership words.
    pub owner: InstanceId,
    /// `None` for the engine, which speaks for any function.
    pub function: Option<FunctionId>,
    pub liveness: Liveness,
    /// It has heard that this instance is leaving, and has sent its last request.
    has_let_go: bool,
}

/// Whether this instance is to be given requests.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Standing {
    /// Only if its function has no other.
    Starting,
    Serving,
    Leaving,
    /// And it has told its agent that it is idle.
    Gone,
}

impl Link {
    /// Takes in what a descriptor says of the peer's health, and answers for our own.
    #[inline]
    pub fn note(&mut self, descriptor: &Descriptor, now: Nanos) {
        match descriptor.kind {
            Kind::Reply | Kind::Done => self.liveness.answered(now),
            Kind::Alive => self.liveness.heard(),
            Kind::Probe => self.tell(Kind::Alive),
            Kind::Serving => {
                (self.liveness.is_serving, self.liveness.batch) = (true, descriptor.len)
            }
            Kind::Left => self.has_let_go = true,
            _ => {}
        }
    }

    #[cold]
    fn tell(&mut self, kind: Kind) {
        self.send_now(Descriptor::new(kind));
    }

    fn send_now(&mut self, descriptor: Descriptor) {
        self.channel.send(descriptor);
        self.channel.flush();
    }
}

pub(crate) struct Links {
    pub all: Vec<Option<Link>>,
    pub ready: ReadySet,
    /// By function.
    callees: Vec<Callee>,
    pub node: NodeId,
    /// What it says when it serves.
    serving: Descriptor,
    serial: u32,
    holder: Holder,
    poller: Poller,
    events: Events,
    pub agent: Connection,
    engine_address: String,
    ticket: Ticket,
    dialling: Option<Dial>,
    /// When to dial at the engine again.
    pub retry_at: Nanos,
    /// When to tell the agent of silent siblings again.
    pub report_at: Nanos,
    /// The deployment has ended, or the engine has turned this instance out.
    pub detached: bool,
    pub standing: Standing,
}

impl Links {
    pub fn new(
        poller: Poller,
        holder: Holder,
        agent: Connection,
        welcome: &Welcome,
        engine: End,
    ) -> io::Result<Self> {
        poller.add(&agent, AGENT, Interest::Input)?;
        let mut links = Self {
            all: vec![None],
            ready: ReadySet::default(),
            callees: Callee::all(welcome),
            node: welcome.node,
            serving: Descriptor::new(Kind::Serving),
            serial: 0,
            holder,
            poller,
            events: Events::default(),
            agent,
            engine_address: welcome.engine.clone(),
            ticket: welcome.ticket,
            dialling: None,
            retry_at: NEVER,
            report_at: NEVER,
            detached: false,
            standing: Standing::Starting,
        };
        links.open(ENGINE_PLACE, ENGINE, None, engine)?;
        Ok(links)
    }

    fn open(
        &mut self,
        place: usize,
        owner: InstanceId,
        function: Option<FunctionId>,
        end: End,
    ) -> io::Result<()> {
        let channel = end.open(&self.poller, Token::new(LINK, place))?;
        self.ready.insert(place);
        self.serial = self.serial.wrapping_add(1);
        let id = LinkId { place: place as u32, serial: self.serial };
        let link = self.all[place].insert(Link {
            id,
            channel,
            owner,
            function,
            liveness: Liveness::default(),
            has_let_go: false,
        });
        match self.standing {
            Standing::Starting => {}
            Standing::Serving => link.send_now(self.serving),
            Standing::Leaving | Standing::Gone => link.tell(Kind::Leaving),
        }
        Ok(())
    }

    #[cold]
    pub fn begin_serving(&mut self) {
        if !self.holder.is_inherited() {
            self.standing = Standing::Serving;
            self.iter_mut().for_each(|link| link.tell(Kind::Serving));
            let _ = self.agent.try_send(&FunctionReport::Serving, &[]);
        }
    }

    /// See [`Liveness::batch`].
    #[cold]
    pub fn name_batch(&mut self, len: u32) {
        let serving = Descriptor { len, ..self.serving };
        self.serving = serving;
        if self.standing == Standing::Serving {
            self.iter_mut().for_each(|link| link.send_now(serving));
        }
    }

    /// Gives a sibling that is leaving no more requests, and tells it so.
    #[cold]
    pub fn let_go(&mut self, id: LinkId) {
        self.callees.iter_mut().for_each(|it| it.replicas.set(id.place as usize, false));
        self.get(id).into_iter().for_each(|link| link.tell(Kind::Left));
    }

    /// For an instance that is leaving and idle.
    #[cold]
    pub fn report_if_drained(&mut self) {
        if self.iter_mut().all(|link| link.has_let_go)
            && self.agent.try_send(&FunctionReport::Drained, &[]).is_ok()
        {
            self.standing = Standing::Gone;
        }
    }

    /// Ends a standby. Should the engine have changed meanwhile, the ticket will tell the new one.
    pub fn join(&mut self, replica: ReplicaId) {
        self.ticket.replica = replica;
        if let Some(engine) = &mut self.all[ENGINE_PLACE] {
            engine.channel.send(Descriptor { id: replica, ..Descriptor::new(Kind::Join) });
            engine.channel.flush();
        }
    }

    #[inline]
    pub fn get(&mut self, id: LinkId) -> Option<&mut Link> {
        self.at(id.place as usize).filter(|link| link.id == id)
    }

    #[inline]
    fn at(&mut self, place: usize) -> Option<&mut Link> {
        self.all[place].as_mut().inspect(|_| self.ready.touch(place))
    }

    /// How many the app has.
    pub fn functions(&self) -> usize {
        self.callees.len()
    }

    /// Wakes them all.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Link> {
        self.all.iter_mut().flatten().inspect(|it| self.ready.touch(it.id.place as usize))
    }

    /// Whether `act` gives true for each channel that is not parked.
    #[inline]
    pub fn all_awake(&mut self, mut act: impl FnMut(&mut dyn Channel) -> bool) -> bool {
        let mut places = self.ready.awake().iter();
        places.all(|place| self.all[*place].as_mut().is_none_or(|it| act(&mut *it.channel)))
    }

    /// The engine's may be Comch, which has no doorbell of its own.
    #[inline]
    pub fn park_idle(&mut self, now: Nanos) {
        self.ready.review(now, |place| {
            place != ENGINE_PLACE && self.all[place].as_mut().is_some_and(|it| it.channel.park())
        });
    }

    /// Asks a sibling whether it still runs, after a call to it has expired.
    #[cold]
    pub fn probe(&mut self, id: LinkId, now: Nanos) {
        let Some(link) = self.get(id).filter(|link| link.function.is_some()) else { return };
        if link.liveness.expired(now) {
            link.tell(Kind::Probe);
            self.report_at = 0;
        }
    }

    #[cold]
    pub fn report_silences(&mut self, now: Nanos) {
        self.report_at = NEVER;
        for link in self.all.iter_mut().flatten() {
            if let Some(seconds) = link.liveness.report(now) {
                let _ = self
                    .agent
                    .try_send(&FunctionReport::Silent { instance: link.owner, seconds }, &[]);
            }
            self.report_at = self.report_at.min(link.liveness.report_at());
        }
    }

    /// Drops a link that has been read to its end.
    pub fn close(&mut self, id: LinkId) {
        let place = id.place as usize;
        let Some(link) = self.all[place].take() else { return };
        self.ready.remove(place);
        match link.function {
            Some(function) => {
                if let Some(callee) = self.callees.get_mut(usize::from(function)) {
                    callee.replicas.set(place, false);
                }
                let (us, them) = (self.holder.id(), link.owner);
                let between = [(us, them), (them, us)].map(|(from, to)| State::Handed { from, to });
                self.holder.pool().reclaim(|state| between.contains(&state));
            }
            None => self.retry_at = 0,
        }
    }

    /// Looks for a new engine without waiting for it, so that local calls go on meanwhile.
    pub fn dial(&mut self, now: Nanos) {
        let credential = Credential::Ticket(self.ticket);
        self.dialling = Dial::start(&self.engine_address, credential, &self.poller, DIAL).ok();
        self.retry_at = if self.dialling.is_some() { NEVER } else { now + RETRY };
    }

    fn hear_engine(&mut self, event: Event) {
        let Some(end) = self.dialling.as_mut().and_then(|it| it.notify(event).transpose()) else {
            return;
        };
        self.dialling = None;
        if end.as_ref().is_err_and(|error| error.kind() != io::ErrorKind::PermissionDenied) {
            return self.retry_at = clock::now() + RETRY;
        }
        // The agent swept up after the old engine, but perhaps before our last sends to it.
        let orphan = State::Handed { from: self.holder.id(), to: ENGINE };
        match end.and_then(|end| self.open(ENGINE_PLACE, ENGINE, None, end)) {
            Ok(()) => self.holder.pool().reclaim(|state| state == orphan),
            Err(error) => {
                offpath_os::say!("{error}");
                self.detached = true;
            }
        }
    }

    fn hear_agent(&mut self) {
        loop {
            match self.agent.try_recv() {
                Ok(Some((
                    Answer::Sibling { function, instance, is_serving, channel: handle },
                    fds,
                ))) => {
                    self.add_sibling(Sibling {
                        function,
                        instance,
                        is_serving,
                        end: End { handle, fds },
                    });
                }
                Ok(Some((Answer::Introduced(function), _))) => self.hear_introduced(function),
                Ok(Some((Answer::Adopted, _))) => {
                    self.repeat_wants();
                    if self.standing == Standing::Serving {
                        let _ = self.agent.try_send(&FunctionReport::Serving, &[]);
                    }
                }
                Ok(Some((Answer::Leave, _))) => {
                    self.standing = Standing::Leaving;
                    self.iter_mut().for_each(|link| link.tell(Kind::Leaving));
                }
                Ok(_) => return,
                Err(_) => return self.detached = true,
            }
        }
    }

    pub fn poll(&mut self, timeout: Option<Duration>) {
        self.detached |= self.poller.wait(&mut self.events, timeout).is_err();
        while let Some(event) = self.events.pop() {
            match event.token {
                AGENT => self.hear_agent(),
                DIAL => self.hear_engine(event),
                Token { class: LINK, index } => {
                    self.at(index as usize).into_iter().for_each(|link| link.channel.notify(event));
                }
                _ => {}
            }
        }
    }
}
