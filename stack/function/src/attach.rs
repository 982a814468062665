//! Joining a node: the pool from the agent, then a channel from the engine.

use std::cell::RefCell;
use std::io::{self, ErrorKind};
use std::rc::Rc;
use std::time::{Duration, Instant};
use std::{env, thread};

use offpath_channel::End;
use offpath_control::Token;
use offpath_control::attach::{
    AGENT_VARIABLE, Answer, Credential, HIDE_VARIABLE, TOKEN_VARIABLE, expect_channel, knock,
    only_fd, unless_refused,
};
use offpath_os::poll::Poller;
use offpath_pool::{Holder, Pool};

use crate::endpoint::Endpoint;
use crate::links::Links;
use crate::{Function, Shared, Target};

/// Long enough for a daemon that dies in mid-answer to be restarted.
const PATIENCE: Duration = Duration::from_secs(3);
const RETRY: Duration = Duration::from_millis(20);

fn variable(name: &str) -> io::Result<String> {
    env::var(name).map_err(|_| {
        let cure = "name this program in an app manifest and start it with `offpath up`";
        io::Error::new(ErrorKind::NotFound, format!("{name} is not set; {cure}"))
    })
}

impl Function {
    /// Attaches as the function that this process was started for.
    pub fn attach() -> io::Result<Self> {
        if env::var_os(HIDE_VARIABLE).is_some() {
            offpath_os::hide_memory()?;
        }
        Self::attach_to(&variable(AGENT_VARIABLE)?, &variable(TOKEN_VARIABLE)?)
    }

    /// Attaches to the agent at `address` as the function that `token` was made for.
    pub fn attach_to(address: &str, token: &str) -> io::Result<Self> {
        let token = token.parse().map_err(io::Error::other)?;
        let give_up = Instant::now() + PATIENCE;
        loop {
            match Self::try_attach(address, token) {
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

    fn try_attach(address: &str, token: Token) -> io::Result<Self> {
        let agent = knock(address, Credential::Token(token))?;
        let mut siblings = Vec::new();
        let (welcome, memory) = loop {
            match unless_refused(agent.recv()?)? {
                (Answer::Sibling { function, instance, channel: handle }, fds) => {
                    siblings.push((function, instance, End { handle, fds }));
                }
                (Answer::Welcome(welcome), fds) => break (welcome, only_fd(fds)?),
                _ => return Err(io::Error::other("that is not an agent")),
            }
        };
        let holder = Holder::new(Pool::open(memory, welcome.layout)?, welcome.ticket.instance);
        let engine = knock(&welcome.engine, Credential::Ticket(welcome.ticket))?;
        let engine = expect_channel(&engine, engine.recv()?)?;
        let on_sockets = engine.handle.kind.is_on_sockets();

        let poller = Poller::new()?;
        let mut links = Links::new(poller.clone(), holder.clone(), agent, &welcome, engine)?;
        for (function, instance, end) in siblings {
            links.add_sibling(function, instance, end);
        }
        let endpoint = RefCell::new(Endpoint::new(links, holder.clone(), welcome.wait, on_sockets));
        let (names, target) = (welcome.functions, Target(token.function));
        Ok(Self(Rc::new(Shared { endpoint, holder, poller, names, target })))
    }
}
