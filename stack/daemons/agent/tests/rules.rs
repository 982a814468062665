//! Whom an agent admits, and which buffers it takes back. The test plays supervisor, functions and
//! engine over the real sockets.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::thread;
use std::time::{Duration, Instant};

use offpath_channel::Channel;
use offpath_channel::handshake::expect_channel;
use offpath_control::attach::{Answer, Credential, Welcome, dial, only_fd, unless_refused};
use offpath_control::control_socket::{
    Addresses, Boot, ControlSocket, Directive, InheritedFd, Report, Snapshot,
};
use offpath_control::{ClusterKey, Token};
use offpath_manifest::{MAX_INSTANCES, Manifest};
use offpath_os::poll::{self, Poller};
use offpath_os::socket::{Connection, Listener};
use offpath_pool::{AGENT, ENGINE, Holder, Pool, State};
use offpath_wire::{Descriptor, FunctionId, InstanceId, Kind, TenantId};

const APP: &str = "
    tenants.a = { buffers = 8, hugepages = false }
    tenants.b = { buffers = 8, hugepages = false }
    functions.elastic = { command = ['true'], tenant = 'a', scale.max = 2 }
    functions.fixed = { command = ['true'], tenant = 'a' }
    functions.stranger = { command = ['true'], tenant = 'b' }
";
const ELASTIC: (TenantId, FunctionId) = (0, 0);
const FIXED: (TenantId, FunctionId) = (0, 1);
const STRANGER: (TenantId, FunctionId) = (1, 2);
const TIME_LIMIT: Duration = Duration::from_secs(20);

fn eventually<T>(mut probe: impl FnMut() -> Option<T>) -> T {
    let give_up = Instant::now() + TIME_LIMIT;
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(Instant::now() < give_up, "it never happened");
        thread::sleep(Duration::from_millis(1));
    }
}

struct Member {
    connection: Connection,
    welcome: Welcome,
    holder: Holder,
    /// Those that it was introduced to when it came.
    siblings: Vec<InstanceId>,
}

impl Member {
    /// Ends as a killed process does, with no buffer given back.
    fn die(self) {
        std::mem::forget(self.holder);
    }
}

impl Member {
    /// The instances that it is sent, up to the agent's answer.
    fn want(&self, function: FunctionId, known: &[InstanceId]) -> Vec<InstanceId> {
        let wants =
            offpath_control::attach::FunctionReport::Wants { function, known: known.into() };
        self.connection.send(&wants, &[]).unwrap();
        let next = || match self.connection.recv().unwrap().0 {
            Answer::Sibling { instance, .. } => Some(instance),
            _ => None,
        };
        std::iter::from_fn(next).collect()
    }
}

struct Supervisor {
    address: String,
    boot: Boot<Manifest>,
    kept: BTreeMap<InheritedFd, OwnedFd>,
    control_socket: Connection,
    agent: thread::JoinHandle<io::Result<()>>,
}

impl Supervisor {
    fn start(settings: &str) -> Self {
        let address = format!("@offpath-test/{:?}", offpath_os::random::<8>());
        let text = format!("{APP}{settings}");
        let boot = Boot {
            manifest: offpath_manifest::parse(&text, "app.toml".as_ref()).unwrap(),
            node: 0,
            key: ClusterKey::generate(),
            has_spare_core: false,
            addresses: vec![Addresses::default()],
            windows: BTreeMap::new(),
            is_dpu: false,
            worker: 0,
            serving: 1,
            reloaded: None,
            secrets: Default::default(),
        };
        let kept = [(InheritedFd::Listener, Listener::bind(&address).unwrap().into())].into();
        Self::spawn(address, boot, kept)
    }

    fn spawn(address: String, boot: Boot<Manifest>, kept: BTreeMap<InheritedFd, OwnedFd>) -> Self {
        let (control_socket, theirs) = Connection::pair().unwrap();
        control_socket.set_timeout(TIME_LIMIT).unwrap();
        ControlSocket::brief(&control_socket, &boot, &kept).unwrap();
        let agent = thread::spawn(move || {
            ControlSocket::open(theirs)
                .and_then(|(control_socket, boot)| offpath_agent::run(control_socket, boot))
        });
        Self { address, boot, kept, control_socket, agent }
    }

    fn restart(mut self) -> Self {
        self.snapshot();
        drop(self.control_socket);
        self.agent.join().unwrap().expect_err("an agent ends with its supervisor");
        Self::spawn(self.address, self.boot, self.kept)
    }

    fn snapshot(&mut self) -> Snapshot {
        self.control_socket.send(&Directive::Count(0), &[]).unwrap();
        loop {
            match self.control_socket.recv().unwrap() {
                (Report::Keep(what), fds) => drop(self.kept.insert(what, only_fd(fds).unwrap())),
                (Report::Forget(what), _) => drop(self.kept.remove(&what)),
                (Report::Snapshot(_, snapshot), _) => return snapshot,
                _ => {}
            }
        }
    }

    fn await_members(&mut self, count: usize) {
        eventually(|| (self.snapshot().instances.len() == count).then_some(()));
    }

    fn present(&self, token: Token) -> io::Result<Member> {
        let (connection, mut siblings) = (dial(&self.address, Credential::Token(token))?, vec![]);
        loop {
            match unless_refused(connection.recv()?)? {
                (Answer::Sibling { instance, .. }, _) => siblings.push(instance),
                (Answer::Welcome(welcome), fds) => {
                    let pool = Pool::open(only_fd(fds)?, welcome.layout)?;
                    let holder = Holder::new(pool, welcome.ticket.instance);
                    return Ok(Member { connection, welcome, holder, siblings });
                }
                _ => panic!("that answer is for an engine"),
            }
        }
    }

    fn attach(&self, (tenant, function): (TenantId, FunctionId)) -> Member {
        self.present(self.boot.key.token(0, tenant, function)).unwrap()
    }

    fn link_engine(&self, key: &ClusterKey, fresh: bool) -> io::Result<Box<dyn Channel>> {
        let credential = Credential::Engine { proof: key.engine_proof(0), fresh };
        let connection = dial(&self.address, credential)?;
        loop {
            let answer = connection.recv()?;
            if !matches!(answer.0, Answer::Pool(_)) {
                let end = expect_channel(&connection, answer)?;
                return end.open(&Poller::new()?, poll::Token::new(0, 0));
            }
        }
    }
}

fn states(pool: &Pool) -> Vec<State> {
    pool.states().map(|(_, state)| state).filter(|state| *state != State::Free).collect()
}

fn next(engine: &mut dyn Channel) -> Descriptor {
    eventually(|| engine.recv().unwrap())
}

#[test]
fn a_token_buys_its_own_tenant_s_pool_and_a_ticket_for_the_engine() {
    let mut supervisor = Supervisor::start("");
    let (member, stranger) = (supervisor.attach(FIXED), supervisor.attach(STRANGER));
    let ticket = member.welcome.ticket;
    let key = &supervisor.boot.key;
    let genuine = key.ticket(0, &key.token(0, ticket.tenant, ticket.function), ticket.instance);
    assert!(ticket == genuine);
    assert_eq!((ticket.tenant, ticket.function), FIXED);
    assert_eq!(member.welcome.functions, ["elastic", "fixed", "stranger"]);

    let _held = member.holder.alloc().unwrap();
    assert_eq!(stranger.holder.pool().taken(), 0);
    assert_eq!(supervisor.snapshot().taken, [(0, 1), (1, 0)]);
}

#[test]
fn credentials_of_another_node_or_deployment_are_refused() {
    let mut supervisor = Supervisor::start("");
    let other = ClusterKey::generate();
    for token in [supervisor.boot.key.token(1, 0, 1), other.token(0, 0, 1)] {
        assert_eq!(supervisor.present(token).err().unwrap().kind(), ErrorKind::PermissionDenied);
    }
    let refusal = supervisor.link_engine(&other, true).err().unwrap();
    assert!(refusal.to_string().contains("another cluster key"), "{refusal}");
    let snapshot = supervisor.snapshot();
    assert_eq!((snapshot.instances, snapshot.ready), (vec![], false));
}

#[test]
fn a_caller_gets_a_channel_to_each_instance_only_once_it_asks() {
    let supervisor = Supervisor::start("");
    let [first, caller] = [FIXED, FIXED].map(|it| supervisor.attach(it));
    assert_eq!((first.siblings.len(), caller.siblings.len()), (0, 0));
    assert_eq!(caller.want(FIXED.1, &[]), [first.holder.id()]);
    assert_eq!(first.want(FIXED.1, &[]), [caller.holder.id()], "the one channel serves both");
    assert_eq!(supervisor.attach(FIXED).siblings.len(), 2);
}

#[test]
fn a_new_agent_makes_no_second_channel() {
    let supervisor = Supervisor::start("");
    let [first, caller] = [FIXED, FIXED].map(|it| supervisor.attach(it));
    let known = caller.want(FIXED.1, &[]);
    let supervisor = supervisor.restart();
    assert!(matches!(caller.connection.recv().unwrap().0, Answer::Adopted));
    assert_eq!(caller.want(FIXED.1, &known), [0u32; 0]);
    assert_eq!(
        (known, supervisor.attach(FIXED).siblings),
        (vec![first.holder.id()], vec![caller.holder.id()])
    );
}

#[test]
fn only_fixed_functions_of_one_tenant_get_direct_channels() {
    let supervisor = Supervisor::start("");
    let [_fixed, elastic, stranger] = [FIXED, ELASTIC, STRANGER].map(|it| supervisor.attach(it));
    for member in [&elastic, &stranger] {
        assert_eq!(member.want(FIXED.1, &[]), [0u32; 0]);
    }
    let caller = supervisor.attach(FIXED);
    assert_eq!(caller.welcome.direct, [FIXED.1]);
    assert!([ELASTIC, STRANGER].iter().all(|it| caller.want(it.1, &[]).is_empty()));

    let supervisor = Supervisor::start("network.local_calls = 'engine'");
    assert_eq!([FIXED, FIXED].map(|it| supervisor.attach(it))[1].want(FIXED.1, &[]), [0u32; 0]);
}

#[test]
fn a_full_pool_admits_nobody_until_a_member_leaves() {
    let mut supervisor = Supervisor::start("");
    let mut members = Vec::new();
    for _ in 0..MAX_INSTANCES {
        members.push(supervisor.attach(ELASTIC));
        // Unread reports would fill the control socket.
        supervisor.snapshot();
    }
    let token = supervisor.boot.key.token(0, ELASTIC.0, ELASTIC.1);
    let refusal = supervisor.present(token).err().unwrap();
    assert_eq!(refusal.to_string(), "the tenant has 128 instances here");
    members.pop();
    supervisor.await_members(MAX_INSTANCES - 1);
    assert!(supervisor.present(token).is_ok());
}

#[test]
fn a_buffer_is_taken_back_once_every_party_to_it_is_dead() {
    let mut supervisor = Supervisor::start("");
    let [first, second] = [FIXED, FIXED].map(|it| supervisor.attach(it));
    let (pool, from, to) = (first.holder.pool().clone(), first.holder.id(), second.holder.id());
    std::mem::forget(first.holder.alloc().unwrap());
    first.holder.alloc().unwrap().hand_to(to);
    assert_eq!(pool.taken(), 2);

    first.die();
    supervisor.await_members(1);
    assert_eq!(states(&pool), [State::Handed { from, to }]);
    second.die();
    supervisor.await_members(0);
    assert_eq!(states(&pool), []);
}

#[test]
fn what_the_dead_gave_the_engine_is_freed_only_on_the_engine_s_word() {
    let supervisor = Supervisor::start("");
    let mut engine = supervisor.link_engine(&supervisor.boot.key, true).unwrap();
    let member = supervisor.attach(FIXED);
    let (pool, id) = (member.holder.pool().clone(), member.holder.id());
    let buffer = member.holder.alloc().unwrap().hand_to(ENGINE);
    member.die();

    assert_eq!(next(&mut *engine), Descriptor { buffer, id, ..Descriptor::new(Kind::Audit) });
    assert_eq!(pool.taken(), 1);
    engine.send(Descriptor { buffer, ..Descriptor::new(Kind::Release) });
    engine.flush();
    eventually(|| (pool.taken() == 0).then_some(()));
}

#[test]
fn the_engine_is_owed_what_a_full_pool_lacks_and_only_a_fresh_one_loses_its_buffers() {
    let supervisor = Supervisor::start("");
    let (key, member) = (&supervisor.boot.key, supervisor.attach(FIXED));
    let mut held = Vec::from_iter((0..7).map(|_| member.holder.alloc().unwrap()));
    let mut engine = supervisor.link_engine(key, true).unwrap();
    engine.send(Descriptor { len: 2, ..Descriptor::new(Kind::Want) });
    engine.flush();
    assert_eq!(next(&mut *engine).kind, Kind::Post);
    held.clear();
    assert_eq!(next(&mut *engine).kind, Kind::Post);

    let _same = supervisor.link_engine(key, false).unwrap();
    assert_eq!(states(member.holder.pool()), [State::Handed { from: AGENT, to: ENGINE }; 2]);
    let _fresh = supervisor.link_engine(key, true).unwrap();
    assert_eq!(states(member.holder.pool()), []);
}

#[test]
fn a_restarted_agent_has_the_same_pools_and_members() {
    let supervisor = Supervisor::start("");
    let member = supervisor.attach(FIXED);
    std::mem::forget(member.holder.alloc().unwrap());

    let mut supervisor = supervisor.restart();
    let snapshot = supervisor.snapshot();
    assert_eq!((snapshot.instances, snapshot.taken[0]), (vec![FIXED.1], (0, 1)));
    member.die();
    supervisor.await_members(0);
    assert_eq!(supervisor.snapshot().taken[0], (0, 0));
}
