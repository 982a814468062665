//! What the software fabrics share: a link for each peer, which moves bytes with the CPU.

use std::io;

use offpath_os::poll::{Event, Poller, Token};
use offpath_wire::{Header, NodeId};

use crate::connector::{ALARM, Connector, Medium};
use crate::pools::Pools;
use crate::{Completion, Fabric, Region, Setup, Span};

/// The connection to one peer. Its methods mean what those of [`Fabric`] do.
pub(crate) trait Link: Send {
    const IS_ON_SOCKETS: bool;

    fn register(&mut self, poller: &Poller, token: Token) -> io::Result<()>;
    fn has_room(&self) -> bool;
    fn send(&mut self, header: &Header, payload: Option<Span>);
    fn flush(&mut self, pools: &Pools);
    /// An error ends the link.
    fn poll(
        &mut self,
        peer: NodeId,
        pools: &mut Pools,
        out: &mut Vec<Completion>,
    ) -> io::Result<()>;
    /// Gives back every buffer that the link holds.
    fn close(self, pools: &mut Pools, out: &mut Vec<Completion>);
    fn has_quiet_sends(&self) -> bool;
    fn arm(&mut self, on_sent: bool) -> bool;
    fn disarm(&mut self);
    fn notify(&mut self, event: Event);
}

pub(crate) struct Links<M: Medium> {
    pools: Pools,
    links: Vec<Option<M::Link>>,
    connector: Connector<M>,
    /// Links that `poll` has yet to announce.
    newcomers: Vec<(NodeId, M::Link)>,
    poller: Poller,
    class: u32,
}

impl<M: Medium<Link: Link>> Links<M> {
    pub fn start(mut setup: Setup, medium: impl FnOnce(Vec<Region>) -> M) -> io::Result<Self> {
        let pools = Pools::map(&setup.regions)?;
        let medium = medium(std::mem::take(&mut setup.regions));
        let own = setup.has_link_to(setup.node).then(|| medium.loopback()).transpose()?;
        Ok(Self {
            pools,
            links: (0..setup.nodes).map(|_| None).collect(),
            newcomers: Vec::from_iter(own.map(|link| (setup.node, link))),
            connector: Connector::start(medium, &mut setup)?,
            poller: setup.poller,
            class: setup.class,
        })
    }

    pub fn link(&mut self, peer: NodeId) -> &mut M::Link {
        self.links[usize::from(peer)].as_mut().expect("the caller checks for room")
    }

    fn connect(&mut self, peer: NodeId, mut link: M::Link, completions: &mut Vec<Completion>) {
        // A peer that dials again has restarted, even if we have not yet seen its old link end.
        self.disconnect(peer, completions);
        let token = Token::new(self.class, peer.into());
        if link.register(&self.poller, token).is_ok() {
            self.links[usize::from(peer)] = Some(link);
            completions.push(Completion::Connected(peer));
        } else {
            self.connector.reconnect(peer);
        }
    }

    fn disconnect(&mut self, peer: NodeId, completions: &mut Vec<Completion>) {
        if let Some(link) = self.links[usize::from(peer)].take() {
            link.close(&mut self.pools, completions);
            completions.push(Completion::Disconnected(peer));
        }
    }
}

impl<M: Medium<Link: Link>> Fabric for Links<M> {
    fn post_receive(&mut self, span: Span) {
        self.pools.posted.push(span);
    }

    fn has_room(&self, peer: NodeId) -> bool {
        self.links[usize::from(peer)].as_ref().is_some_and(Link::has_room)
    }

    fn send(&mut self, peer: NodeId, header: &Header, payload: Option<Span>) {
        self.link(peer).send(header, payload);
    }

    fn flush(&mut self) {
        self.links.iter_mut().flatten().for_each(|link| link.flush(&self.pools));
    }

    fn poll(&mut self, completions: &mut Vec<Completion>) {
        for (peer, link) in std::mem::take(&mut self.newcomers) {
            self.connect(peer, link, completions);
        }
        for peer in 0..self.links.len() as NodeId {
            if let Some(link) = &mut self.links[usize::from(peer)]
                && link.poll(peer, &mut self.pools, completions).is_err()
            {
                self.disconnect(peer, completions);
                self.connector.reconnect(peer);
            }
        }
    }

    fn has_quiet_sends(&self) -> bool {
        self.links.iter().flatten().any(Link::has_quiet_sends)
    }

    fn arm(&mut self, on_sent: bool) -> bool {
        self.newcomers.is_empty() && self.links.iter_mut().flatten().all(|link| link.arm(on_sent))
    }

    fn disarm(&mut self) {
        self.links.iter_mut().flatten().for_each(Link::disarm);
    }

    fn notify(&mut self, event: Event) {
        if event.token.index == ALARM {
            self.newcomers.extend(std::iter::from_fn(|| self.connector.next()));
        } else if let Some(link) = &mut self.links[event.token.index as usize] {
            link.notify(event);
        }
    }

    fn is_on_sockets(&self) -> bool {
        M::Link::IS_ON_SOCKETS
    }
}
