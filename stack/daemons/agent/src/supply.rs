//! The agent as the engine's hands in host memory: it allocates and frees on the engine's behalf.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use offpath_channel::handshake::offer_channel;
use offpath_control::attach::Answer;
use offpath_control::control_socket::Report;
use offpath_control::elastic::Notice;
use offpath_os::poll::Token;
use offpath_os::socket::Connection;
use offpath_pool::{ENGINE, State};
use offpath_wire::{Descriptor, Kind};

use crate::Agent;

/// Freeing a buffer tells nobody, so an exhausted pool has to be looked at again.
const RETRY: Duration = Duration::from_millis(2);

impl Agent {
    pub(crate) fn link_engine(&mut self, connection: &Connection, fresh: bool) -> io::Result<()> {
        self.exports.iter_mut().try_for_each(|exports| exports.admit(fresh))?;
        self.engine = None;
        for (tenant, store) in &mut self.stores {
            store.owed = 0;
            if fresh {
                let pool = store.holder.pool();
                // Its predecessor is dead, and with it every send and receive that it had posted.
                pool.reclaim(|state| matches!(state, State::Handed { to: ENGINE, .. }));
                let memory = (!connection.is_remote()).then(|| pool.as_fd());
                let export = self.exports.as_ref().map(|exports| exports.answer(*tenant));
                connection.send(&export.unwrap_or(Answer::Pool(*tenant)), memory.as_slice())?;
            }
        }
        let (kind, token) = (self.plan.network.channel, Token::new(crate::ENGINE_CHANNEL, 0));
        self.engine = Some(offer_channel(connection, kind, &self.poller, token)?);
        for tenant in Vec::from_iter(self.stores.keys().copied()) {
            self.sweep(tenant);
        }
        Ok(())
    }

    /// Does what the engine has asked, and returns how long the agent may then sleep.
    pub(crate) fn supply(&mut self) -> Option<Duration> {
        self.engine.as_mut()?.disarm();
        loop {
            match self.engine.as_mut()?.recv() {
                Ok(Some(Descriptor { kind: Kind::Silent, peer, id, len, .. })) => {
                    self.hear_silence(peer, id, len.into());
                }
                Ok(Some(descriptor @ Descriptor { kind, peer, len, buffer, .. })) => {
                    if let Some(notice) = Notice::decode(descriptor) {
                        // If the supervisor is gone, so shall we be.
                        let _ = self.control_socket.report(&Report::Notice(peer, notice));
                        continue;
                    }
                    let store = self.stores.get_mut(&peer).expect("the engine has the same plan");
                    match kind {
                        Kind::Want => store.owed += len,
                        _ => store.holder.pool().release_from_engine(buffer),
                    }
                }
                Ok(None) => break,
                Err(_) => {
                    self.engine = None;
                    return None;
                }
            }
        }
        let engine = self.engine.as_mut()?;
        for (tenant, store) in &mut self.stores {
            while store.owed > 0
                && let Ok(buffer) = store.holder.alloc()
            {
                let buffer = buffer.hand_to(ENGINE);
                engine.send(Descriptor { peer: *tenant, buffer, ..Descriptor::new(Kind::Post) });
                store.owed -= 1;
            }
        }
        engine.flush();
        if !engine.arm() {
            return Some(Duration::ZERO);
        }
        self.stores.values().any(|store| store.owed > 0).then_some(RETRY)
    }
}
