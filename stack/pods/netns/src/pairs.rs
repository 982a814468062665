//! This side's halves, and what they and the other daemon have to say to each other.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::binds::{BindWatch, Claims};
use anyhow::{Context, Result, bail, ensure};

use crate::admin_socket::Join;
use crate::half::Half;
use crate::link::{Holdings, Link, Message, Offer, PORTS_PER_MESSAGE};
use crate::namespace::Namespace;
use crate::ports::Ports;
use crate::record;
use crate::status::{Counts, PairStatus, State, Status};
use crate::values::{Pair, Port, Side};
use crate::wiring::{Tunnel, Wiring};

const RETRY: Duration = Duration::from_secs(3);

/// How far the exchange of ports has come, since the other half was last offered.
#[derive(Default)]
struct Exchange {
    is_open: bool,
    arriving: Ports,
    has_heard: bool,
    is_heard: bool,
}

struct Entry {
    half: Half,
    exchange: Exchange,
    reported: Ports,
    /// Why it is not joined, and when to try again.
    failure: Option<(String, Instant)>,
}

pub struct Pairs {
    side: Side,
    folder: PathBuf,
    watch: Arc<BindWatch>,
    entries: BTreeMap<Pair, Entry>,
    link: Option<Arc<Link>>,
    /// The other side's halves.
    offers: BTreeMap<Pair, Offer>,
    counts: Counts,
}

impl Entry {
    fn new(half: Half) -> Self {
        Self { half, exchange: Exchange::default(), reported: Ports::new(), failure: None }
    }

    fn offer(&self) -> Message {
        let record = &self.half.record;
        let offer = Offer { realm: record.join.realm.clone(), proposal: record.proposal.clone() };
        Message::Offer(record.join.pair.clone(), offer)
    }

    fn status(&self) -> PairStatus {
        let (record, ports, wiring) = (&self.half.record, &self.half.ports, self.half.wiring());
        PairStatus {
            pair: record.join.pair.clone(),
            state: match wiring {
                None => State::Waiting,
                Some(_) if self.exchange.is_heard => State::Joined,
                Some(_) => State::Unconfirmed,
            },
            netns: record.join.netns.clone(),
            address: wiring.map_or(&record.proposal, |it| &it.agreed).address,
            local: ports.local.clone(),
            remote: ports.remote.clone(),
            conflicts: ports.conflicts(),
            error: self.failure.as_ref().map(|it| it.0.clone()),
        }
    }
}

impl Pairs {
    /// Starts with the halves that an earlier daemon has left in `folder`.
    pub fn adopt(side: Side, folder: &Path, watch: Arc<BindWatch>) -> Result<Self> {
        let mut entries = BTreeMap::new();
        for file in record::files(folder)? {
            match Half::adopt(side, &file, &watch) {
                Ok(half) => drop(entries.insert(half.record.join.pair.clone(), Entry::new(half))),
                Err(error) => {
                    tracing::warn!("dropping {}: {error:#}", file.display());
                    let _ = fs::remove_file(file);
                }
            }
        }
        let (offers, counts) = Default::default();
        Ok(Self { side, folder: folder.into(), watch, entries, link: None, offers, counts })
    }

    pub fn status(&self) -> Status {
        let pairs = self.entries.values().map(Entry::status).collect();
        Status { side: self.side, linked: self.link.is_some(), counts: self.counts, pairs }
    }

    fn send(&self, message: &Message) {
        self.link.iter().for_each(|link| link.send(message));
    }

    fn names(&self, is_wanted: impl Fn(&Pair, &Entry) -> bool) -> Vec<Pair> {
        self.entries.iter().filter(|it| is_wanted(it.0, it.1)).map(|it| it.0.clone()).collect()
    }

    pub fn add(&mut self, join: Join) -> Result<()> {
        let (side, pair) = (self.side, join.pair.clone());
        if let Some(wanted) = join.side.filter(|it| *it != side) {
            bail!(
                "this is the {wanted} half of {pair}, on a {side} node; run it on a {wanted} node"
            );
        }
        ensure!(
            side == Side::Host || join.address.is_none() || join.container.is_some(),
            "the pod's address is the host half's; give --address there"
        );
        let namespace = Namespace::open(&join.netns)?;
        self.drop_dead();
        for (name, Entry { half, .. }) in &self.entries {
            let place = half.record.join.netns.display();
            match (*name == pair, half.record.cookie == namespace.cookie) {
                (false, false) => {}
                (true, true) if half.record.join == join => return Ok(()),
                (_, true) => bail!("{place} is already a half of {name}; have that leave first"),
                (true, false) => bail!(
                    "{name} already has its {side} half, {place}; have that leave, or use another name"
                ),
            }
        }
        let is_free = |new: &Tunnel| {
            self.entries.values().all(|it| it.half.record.proposal.tunnel.id != new.id)
        };
        let tunnel = std::iter::repeat_with(Tunnel::draw).find(is_free).expect("it never ends");
        let entry =
            Entry::new(Half::new(side, join, namespace, tunnel, &self.folder, &self.watch)?);
        self.send(&entry.offer());
        self.entries.insert(pair.clone(), entry);
        self.pair_up(&pair);
        Ok(())
    }

    pub fn remove(&mut self, pair: &Pair) -> Result<()> {
        let entry = self.entries.remove(pair);
        let entry =
            entry.with_context(|| format!("no half of {pair} is here; `status` lists them"))?;
        self.send(&Message::Withdraw(pair.clone()));
        tracing::warn!("pair {pair}: the {} half has left", self.side);
        entry.half.leave()
    }

    pub fn remove_container(&mut self, container: &str) -> Result<()> {
        let found = self.names(|_, it| it.half.record.join.container.as_deref() == Some(container));
        found.iter().try_for_each(|pair| self.remove(pair))
    }

    fn drop_dead(&mut self) {
        for pair in self.names(|_, it| !it.half.is_alive()) {
            if let Err(error) = self.remove(&pair) {
                tracing::warn!("pair {pair}: {error:#}");
            }
        }
    }

    /// Does what no event asks for.
    pub fn tidy(&mut self) {
        self.drop_dead();
        let now = Instant::now();
        for pair in self.names(|_, it| it.failure.as_ref().is_some_and(|it| it.1 <= now)) {
            if self.offers.contains_key(&pair) {
                // The other daemon answers an offer with its ports, which a failure has lost.
                self.send(&self.entries[&pair].offer());
                self.pair_up(&pair);
            } else {
                self.separate(&pair);
            }
        }
    }

    /// If `step` fails, the half waits, and is tried again later.
    fn attempt(&mut self, pair: &Pair, step: impl FnOnce(&mut Entry) -> Result<()>) -> bool {
        let Some(entry) = self.entries.get_mut(pair) else { return false };
        let Err(error) = step(entry) else { return true };
        let reason = format!("{error:#}");
        if entry.failure.as_ref().is_none_or(|it| it.0 != reason) {
            tracing::warn!("pair {pair}: {reason}");
        }
        let _ = entry.half.separate();
        entry.exchange = Exchange::default();
        entry.failure = Some((reason, Instant::now() + RETRY));
        self.counts.failures += 1;
        false
    }

    fn pair_up(&mut self, pair: &Pair) {
        let (Some(link), Some(theirs)) = (&self.link, self.offers.get(pair).cloned()) else {
            return;
        };
        let (side, underlay) = (self.side, link.underlay);
        let is_wired = self.attempt(pair, |entry| {
            let record = &entry.half.record;
            ensure!(
                record.join.realm == theirs.realm,
                "its halves are in different Kubernetes namespaces; put them in one"
            );
            entry.half.join(Wiring::new(
                side,
                underlay,
                record.proposal.clone(),
                theirs.proposal,
            ))?;
            (entry.exchange, entry.failure) = (Exchange::default(), None);
            entry.exchange.is_open = true;
            Ok(())
        });
        if is_wired {
            self.tell_ports(pair);
        }
    }

    fn separate(&mut self, pair: &Pair) {
        self.attempt(pair, |entry| {
            if entry.half.wiring().is_some() {
                tracing::warn!("pair {pair}: waiting, as the other half has gone");
            }
            entry.half.separate()?;
            entry.exchange = Exchange::default();
            entry.reported.clear();
            entry.failure = None;
            Ok(())
        });
    }

    /// Has every half wait whose partner the other daemon has not offered.
    pub fn separate_unmatched(&mut self) {
        for pair in self.names(|pair, _| !self.offers.contains_key(pair)) {
            self.separate(&pair);
        }
    }

    fn tell_ports(&self, pair: &Pair) {
        let entry = self.entries.get(pair).filter(|it| it.exchange.is_open);
        let (Some(entry), Some(theirs)) = (entry, self.offers.get(pair)) else { return };
        let (to, has_heard) = (theirs.proposal.tunnel.id, entry.exchange.has_heard);
        let mut rest = entry.half.ports.held().into_iter();
        loop {
            let ports = rest.by_ref().take(PORTS_PER_MESSAGE).collect();
            let has_more = rest.len() > 0;
            self.send(&Message::Ports(pair.clone(), Holdings { to, ports, has_more, has_heard }));
            if !has_more {
                return;
            }
        }
    }

    fn hear_ports(&mut self, pair: &Pair, holdings: Holdings) {
        let Some(Entry { half, exchange, .. }) = self.entries.get_mut(pair) else { return };
        if !exchange.is_open || holdings.to != half.record.proposal.tunnel.id {
            return;
        }
        exchange.arriving.extend(holdings.ports);
        if holdings.has_more {
            return;
        }
        if holdings.has_heard && !exchange.is_heard {
            tracing::warn!("pair {pair}: joined");
        }
        let must_answer = !exchange.has_heard || !holdings.has_heard;
        (exchange.has_heard, exchange.is_heard) = (true, holdings.has_heard);
        let remote = std::mem::take(&mut exchange.arriving);
        let take = |Entry { half, .. }: &mut Entry| {
            half.ports.set_claims(half.wiring().map_or(Claims::Never, Wiring::claims))?;
            half.ports.set_remote(remote)
        };
        if self.attempt(pair, take) {
            self.steer(pair);
        }
        if must_answer {
            self.tell_ports(pair);
        }
    }

    fn steer(&mut self, pair: &Pair) {
        self.attempt(pair, |it| it.half.steer());
        let Some(entry) = self.entries.get_mut(pair) else { return };
        let conflicts = entry.half.ports.conflicts();
        for port in conflicts.difference(&entry.reported) {
            self.counts.conflicts += 1;
            tracing::warn!(
                "pair {pair}: both halves have bound {port}, and each reaches only its own; \
                 restart one of the two programs on another port"
            );
        }
        entry.reported = conflicts;
    }

    /// The port is reached from here before its bind returns.
    fn grant(&mut self, pair: &Pair, port: Port) -> bool {
        let mut is_granted = true;
        if self.entries.get(pair).is_some_and(|it| it.exchange.is_open) {
            self.attempt(pair, |it| it.half.ports.grant(port).map(|it| is_granted = it));
            self.steer(pair);
        }
        is_granted
    }

    /// Follows the binds and closes on this side.
    pub fn refresh_ports(&mut self) -> Result<()> {
        // A socket enters the second map before it leaves the first.
        let claims = self.watch.claims().context("cannot read the map of claims")?;
        let bound = self.watch.bound().context("cannot read the map of bound sockets")?;
        let (mut questions, mut changed) = (Vec::new(), Vec::new());
        for (pair, Entry { half, .. }) in &mut self.entries {
            let (new, is_any_over) = half.ports.take_claims(&claims);
            let ask = |(socket, port)| Message::Claim { pair: pair.clone(), socket, port };
            questions.extend(new.into_iter().map(ask));
            changed.extend((half.ports.take_local(&bound) || is_any_over).then(|| pair.clone()));
        }
        questions.iter().for_each(|it| self.send(it));
        for pair in changed {
            self.tell_ports(&pair);
            self.steer(&pair);
        }
        Ok(())
    }

    pub fn uses(&self, link: &Arc<Link>) -> bool {
        self.link.as_ref().is_some_and(|it| Arc::ptr_eq(it, link))
    }

    /// Wirings stay as they are, so traffic goes on.
    pub fn set_link(&mut self, link: Option<Arc<Link>>) {
        if let Some(old) = std::mem::replace(&mut self.link, link) {
            old.close();
            self.counts.disconnects += 1;
        }
        self.offers.clear();
        for entry in self.entries.values_mut() {
            entry.exchange = Exchange::default();
            let _ = entry.half.ports.set_claims(Claims::Never);
        }
        self.entries.values().for_each(|it| self.send(&it.offer()));
        self.send(&Message::Complete);
    }

    pub fn hear(&mut self, message: Message) {
        match message {
            Message::Offer(pair, offer) => {
                self.offers.insert(pair.clone(), offer);
                // If both sides failed, retrying on each other's word would never pause.
                if self.entries.get(&pair).is_some_and(|it| it.failure.is_none()) {
                    self.pair_up(&pair);
                }
            }
            Message::Withdraw(pair) => {
                self.offers.remove(&pair);
                self.separate(&pair);
            }
            Message::Complete => self.separate_unmatched(),
            Message::Ports(pair, holdings) => self.hear_ports(&pair, holdings),
            Message::Claim { pair, socket, port } => {
                let is_granted = self.grant(&pair, port);
                self.send(&Message::Verdict { socket, is_granted });
            }
            Message::Verdict { socket, is_granted } => drop(self.watch.settle(socket, is_granted)),
        }
    }
}
