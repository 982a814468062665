//! The container that a function's warm or forked replicas share. For fork start, INIT runs in it.

use std::io;
use std::os::fd::AsFd;
use std::time::Instant;

use offpath_container::Bundle;
use offpath_control::elastic::{ForkReport, ForkRequest, ReplicaId};
use offpath_os::poll::{Interest, Poller};
use offpath_os::socket::{Connection, Received};

use super::launch::{Launched, TOKEN};
use crate::program::Program;

pub(super) struct Base {
    pub launched: Launched,
    init: Option<Connection>,
    pub born: Instant,
    pub is_ready: bool,
}

impl Base {
    /// `init` is the program that is to become INIT, if there is one.
    pub fn start(bundle: &Bundle, init: Option<&Program>, poller: &Poller) -> io::Result<Self> {
        let (ours, theirs) = Connection::pair()?;
        let launched = Launched::cold(bundle, init.map(|it| (it, theirs.as_fd())), poller);
        let init = init.map(|_| ours);
        let base = Self { launched: launched?, init, born: Instant::now(), is_ready: false };
        match base.init.iter().try_for_each(|it| poller.add(it, TOKEN, Interest::InputEdge)) {
            Ok(()) => Ok(base),
            Err(error) => {
                base.launched.reap(Some(bundle));
                Err(error)
            }
        }
    }

    /// INIT's next word about a child.
    pub fn listen(&mut self) -> Option<Received<ForkReport>> {
        let Some(init) = &self.init else {
            self.is_ready = self.is_ready || self.launched.pid().is_some();
            return None;
        };
        let heard = init.try_recv().ok()??;
        self.is_ready = true;
        Some(heard)
    }

    pub fn fork(&self, replica: ReplicaId) -> io::Result<()> {
        self.init.as_ref().expect("only a fork start asks").try_send(&ForkRequest(replica), &[])
    }
}
