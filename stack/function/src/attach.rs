//! Joining a node: the pool from the agent, then a channel from the engine.

use std::cell::RefCell;
use std::io::{self, ErrorKind};
use std::rc::Rc;
use std::sync::OnceLock;
use std::time::{Duration, Instant};
use std::{env, thread};

use offpath_channel::End;
use offpath_channel::handshake::expect_channel;
use offpath_control::Token;
use offpath_control::attach::{
    AGENT_VARIABLE, Answer, Credential, HIDE_VARIABLE, TOKEN_VARIABLE, Welcome, dial, only_fd,
    unless_refused,
};
use offpath_control::elastic::{NO_REPLICA, REPLICA_VARIABLE, ReplicaId, STANDBY};
use offpath_os::fork::Pid;
use offpath_os::poll::Poller;
use offpath_os::socket::Connection;
use offpath_pool::{Holder, Pool};
use offpath_wire::GATEWAY;

use crate::endpoint::Endpoint;
use crate::links::{Links, Sibling};
use crate::{Function, Shared, Target, forks};

/// Long enough for a daemon that dies in mid-answer to be restarted.
const TIME_LIMIT: Duration = Duration::from_secs(3);
const RETRY: Duration = Duration::from_millis(20);

fn variable(name: &str) -> io::Result<String> {
    env::var(name).map_err(|_| {
        let cure = "name this program in an app manifest and start it with `offpath up`";
        io::Error::new(ErrorKind::NotFound, format!("{name} is not set; {cure}"))
    })
}

/// Which replica this process is, if INIT has forked it.
static FORKED_AS: OnceLock<ReplicaId> = OnceLock::new();

fn replica() -> ReplicaId {
    let named = || env::var(REPLICA_VARIABLE).ok()?.parse().ok();
    FORKED_AS.get().copied().or_else(named).unwrap_or(NO_REPLICA)
}

/// All that agent and engine give a new instance. None of it is in use yet, so a child can have it.
pub(crate) struct Admission {
    agent: Connection,
    welcome: Welcome,
    pool: Pool,
    siblings: Vec<Sibling>,
    engine: End,
}

impl Admission {
    fn ask(address: &str, token: Token, replica: ReplicaId) -> io::Result<Self> {
        let agent = dial(address, Credential::Token(token))?;
        let mut siblings = Vec::new();
        let (mut welcome, memory) = loop {
            match unless_refused(agent.recv()?)? {
                (Answer::Sibling { function, instance, is_serving, channel: handle }, fds) => {
                    siblings.push(Sibling {
                        function,
                        instance,
                        is_serving,
                        end: End { handle, fds },
                    });
                }
                (Answer::Welcome(welcome), fds) => break (welcome, only_fd(fds)?),
                _ => return Err(io::Error::other("that is not an agent")),
            }
        };
        let pool = Pool::open(memory, welcome.layout)?;
        welcome.ticket.replica = replica;
        let engine = dial(&welcome.engine, Credential::Ticket(welcome.ticket))?;
        let engine = expect_channel(&engine, engine.recv()?)?;
        Ok(Self { agent, welcome, pool, siblings, engine })
    }
}

impl Function {
    /// Attaches as the function that this process was started for.
    ///
    /// With `start = "fork"` in the manifest, the program's first call is where it forks: the call
    /// returns once in each replica. If it has a second thread or a socket by then, or anything
    /// else that they would share, they start warm.
    pub fn attach() -> io::Result<Self> {
        if forks::is_due() && offpath_os::fork::has_other_threads()? {
            forks::decline_fork("a second thread is running, and a child would not have it");
        }
        Self::attach_forking(offpath_os::fork::fork_alone)
    }

    /// [`attach`](Self::attach), for a runtime that has its own rules for forking. `fork` returns
    /// the child's id in the parent.
    pub fn attach_forking(fork: impl Fn() -> io::Result<Option<Pid>>) -> io::Result<Self> {
        if env::var_os(HIDE_VARIABLE).is_some() {
            offpath_os::hide_memory()?;
        }
        let (address, token) = (variable(AGENT_VARIABLE)?, variable(TOKEN_VARIABLE)?);
        if forks::is_due() {
            let token = token.parse().map_err(io::Error::other)?;
            let (replica, standby) =
                forks::serve(|| Admission::ask(&address, token, STANDBY), fork)?;
            FORKED_AS.get_or_init(|| replica);
            if let Some(Ok(function)) = standby.map(Self::open) {
                return Ok(function);
            }
        }
        Self::attach_to(&address, &token)
    }

    /// Attaches to the agent at `address` as the function that `token` was made for.
    pub fn attach_to(address: &str, token: &str) -> io::Result<Self> {
        let token = token.parse().map_err(io::Error::other)?;
        let give_up = Instant::now() + TIME_LIMIT;
        loop {
            match Admission::ask(address, token, replica()).and_then(Self::open) {
                Ok(function) => return Ok(function),
                Err(error)
                    if error.kind() == ErrorKind::PermissionDenied || Instant::now() > give_up =>
                {
                    let why = match error.kind() {
                        ErrorKind::WouldBlock => {
                            "it or the engine is silent; see `offpath status`".into()
                        }
                        _ => error.to_string(),
                    };
                    let message = format!("cannot attach to the agent at {address}: {why}");
                    return Err(io::Error::new(error.kind(), message));
                }
                Err(_) => thread::sleep(RETRY),
            }
        }
    }

    fn open(admission: Admission) -> io::Result<Self> {
        let Admission { agent, welcome, pool, siblings, engine } = admission;
        let holder = Holder::new(pool, welcome.ticket.instance);
        let on_sockets = engine.handle.kind.is_on_sockets();
        let poller = Poller::new()?;
        let mut links = Links::new(poller.clone(), holder.clone(), agent, &welcome, engine)?;
        siblings.into_iter().for_each(|it| links.add_sibling(it));
        if welcome.ticket.replica == STANDBY {
            links.join(replica());
        }
        let mut endpoint = Endpoint::new(links, holder.clone(), replica(), &welcome, on_sockets);
        if welcome.ticket.function == GATEWAY {
            endpoint.never_hold();
        }
        let endpoint = RefCell::new(endpoint);
        let (names, target) = (welcome.functions, Target(welcome.ticket.function));
        Ok(Self(Rc::new(Shared { endpoint, holder, poller, names, target })))
    }
}
