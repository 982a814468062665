//! The lambdas, the match stage's tables, and the replacing of both.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::SocketAddr;
use std::sync::Arc;

use offpath_lambda_abi::Lambda;
use offpath_lambda_rpc::{CallRules, Failure};
use offpath_os::clock;
use offpath_os::throttle::Throttle;
use slab::Slab;

use crate::{MAX_REQUEST, Member, Set, Versions};

#[derive(Clone, Debug, Default)]
pub(crate) struct Usage {
    pub successes: u64,
    pub nanos: u64,
    pub cycles: u64,
    pub failures: BTreeMap<&'static str, u64>,
}

pub(crate) struct Slot {
    pub lambda: Box<dyn Lambda>,
    pub call_rules: CallRules,
    pub is_on_port: bool,
    pub usage: Usage,
    /// Requests that have not ended. The slot stays for as long as there are any.
    open: usize,
    pub name: Arc<str>,
    pub services: BTreeMap<String, SocketAddr>,
    version: [u8; 32],
}

#[derive(Default)]
pub(crate) struct Table {
    pub slots: Slab<Slot>,
    /// Sorted, each with its slot.
    ids: Vec<(u32, u32)>,
    udp_ports: Vec<(u16, u32)>,
    /// Slots that no rule leads to any more.
    leaving: Vec<usize>,
    /// By slot and failure.
    lines: Throttle<(usize, &'static str)>,
}

#[inline]
fn look_up<K: Ord + Copy>(rules: &[(K, u32)], key: K) -> Option<usize> {
    rules.binary_search_by_key(&key, |rule| rule.0).ok().map(|at| rules[at].1 as usize)
}

impl Table {
    #[inline]
    pub fn by_id(&self, id: u32) -> Option<usize> {
        look_up(&self.ids, id)
    }

    pub fn by_udp_port(&self, port: u16) -> Option<usize> {
        look_up(&self.udp_ports, port)
    }

    /// The lambdas that new requests can reach.
    pub fn current(&self) -> impl Iterator<Item = (usize, &Slot)> {
        self.ids.iter().map(|(_, index)| (*index as usize, &self.slots[*index as usize]))
    }

    #[inline]
    pub fn open(&mut self, index: usize) -> CallRules {
        let slot = &mut self.slots[index];
        slot.open += 1;
        slot.call_rules
    }

    #[inline]
    pub fn close(&mut self, index: usize, outcome: Result<(), Failure>) {
        let slot = &mut self.slots[index];
        slot.open -= 1;
        match outcome {
            Ok(()) => slot.usage.successes += 1,
            Err(failure) => {
                *slot.usage.failures.entry(failure.name()).or_default() += 1;
                // These are the lambda's own answers.
                if !matches!(failure, Failure::ToHost | Failure::Dropped | Failure::Status(_)) {
                    let line = format_args!("lambda {}: {failure}", slot.name);
                    self.lines.say((index, failure.name()), clock::now(), line);
                }
            }
        }
    }

    pub fn versions(&self) -> Versions {
        self.current().map(|(_, slot)| (slot.name.to_string(), slot.version)).collect()
    }

    /// Returns the UDP ports that `set` matches, if it can replace what is here.
    pub fn check(&self, set: &Set) -> Result<Vec<u16>, String> {
        let running: HashSet<_> = self.current().map(|(_, it)| (&*it.name, it.version)).collect();
        let (mut names, mut ids, mut ports) = (HashSet::new(), HashMap::new(), BTreeMap::new());
        for Member { name, id, udp_ports, version, lambda, .. } in &set.members {
            if !names.insert(name) {
                return Err(format!("two lambdas are named {name}"));
            }
            if let Some(other) = ids.insert(id, name) {
                return Err(format!("lambdas {other} and {name} both have ID {id}"));
            }
            for port in udp_ports {
                if let Some(other) = ports.insert(*port, name) {
                    return Err(format!("lambdas {other} and {name} both match UDP port {port}"));
                }
            }
            if lambda.is_none() && !running.contains(&(name.as_str(), *version)) {
                return Err(format!("lambda {name} was to be kept, but has been replaced"));
            }
        }
        Ok(ports.into_keys().collect())
    }

    /// `members` must have passed [`check`](Self::check).
    pub fn replace(&mut self, members: Vec<Member>, account_of: impl Fn(&str) -> usize) {
        let mut old: HashMap<_, _> = self.current().map(|(at, it)| (it.name.clone(), at)).collect();
        self.ids.clear();
        self.udp_ports.clear();
        for member in members {
            let Member { name, tenant, is_on_port, is_idempotent, services, version, .. } = member;
            let account = account_of(&tenant);
            let call_rules = CallRules { is_idempotent, max_request: MAX_REQUEST, account };
            let name = Arc::from(name);
            let before = old.remove(&name);
            let index = if let Some(lambda) = member.lambda {
                // A counter goes with the name, so it does not fall back at a swap.
                let usage = before.map(|index| std::mem::take(&mut self.slots[index].usage));
                let usage = usage.unwrap_or_default();
                self.leaving.extend(before);
                self.slots.insert(Slot {
                    lambda,
                    call_rules,
                    is_on_port,
                    usage,
                    open: 0,
                    name,
                    services,
                    version,
                })
            } else {
                let index = before.expect("checked to be running");
                let slot = &mut self.slots[index];
                (slot.call_rules, slot.is_on_port, slot.services) =
                    (call_rules, is_on_port, services);
                index
            };
            self.ids.push((member.id, index as u32));
            self.udp_ports.extend(member.udp_ports.iter().map(|port| (*port, index as u32)));
        }
        self.leaving.extend(old.into_values());
        self.ids.sort_unstable();
        self.udp_ports.sort_unstable();
    }

    /// Frees the replaced lambdas whose last request has ended.
    #[inline]
    pub fn bury(&mut self) {
        if !self.leaving.is_empty() {
            self.bury_drained();
        }
    }

    fn bury_drained(&mut self) {
        let drained = self.leaving.extract_if(.., |index| self.slots[*index].open == 0);
        let mut dead = Vec::new();
        for index in Vec::from_iter(drained) {
            let Slot { lambda, name, usage, .. } = self.slots.remove(index);
            dead.push(lambda);
            let was_used = usage.nanos > 0 || !usage.failures.is_empty();
            let heir = was_used.then(|| self.current().find(|(_, slot)| slot.name == name));
            if let Some((heir, _)) = heir.flatten() {
                self.slots[heir].usage.absorb(usage);
            }
        }
        // Unmapping a thousand lambdas takes long enough for a port to overflow.
        if !dead.is_empty() {
            let _ = std::thread::Builder::new().spawn(move || drop(dead));
        }
    }
}

impl Usage {
    pub fn absorb(&mut self, other: Self) {
        self.successes += other.successes;
        self.nanos += other.nanos;
        self.cycles += other.cycles;
        for (name, count) in other.failures {
            *self.failures.entry(name).or_default() += count;
        }
    }
}
