//! The way to each function. Channels to a sibling function's instances are asked for on first use.

use std::time::{Duration, Instant};

use offpath_channel::End;
use offpath_control::attach::{FunctionReport, Welcome};
use offpath_os::clock::Nanos;
use offpath_wire::{FunctionId, InstanceId, Pin, Replicas, pin_of};

use super::{ENGINE_PLACE, Link, Links};

/// For how long a first call waits for the agent, before it takes the engine.
const PATIENCE: Duration = Duration::from_millis(200);

pub(crate) struct Sibling {
    pub function: FunctionId,
    pub instance: InstanceId,
    pub is_serving: bool,
    pub end: End,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Way {
    #[default]
    Engine,
    Unasked,
    Asked,
    /// The agent was late, so calls have taken the engine. None may overtake those.
    Detour,
    Direct,
}

#[derive(Clone, Default)]
pub(super) struct Callee {
    way: Way,
    pub replicas: Replicas,
}

impl Callee {
    pub fn all(welcome: &Welcome) -> Vec<Self> {
        let mut all = vec![Self::default(); welcome.functions.len()];
        welcome.direct.iter().for_each(|it| all[usize::from(*it)].way = Way::Unasked);
        all
    }
}

impl Links {
    pub fn add_sibling(&mut self, Sibling { function, instance, is_serving, end }: Sibling) {
        let vacant = (ENGINE_PLACE + 1..self.all.len()).find(|place| self.all[*place].is_none());
        let place = vacant.unwrap_or_else(|| {
            self.all.push(None);
            self.all.len() - 1
        });
        // Without the link, calls go through the engine.
        if self.open(place, instance, Some(function), end).is_ok()
            && let Some(callee) = self.callees.get_mut(usize::from(function))
        {
            callee.replicas.set(place, true);
            self.all[place].iter_mut().for_each(|it| it.liveness.is_serving = is_serving);
        }
    }

    fn want(&self, function: FunctionId) -> bool {
        let links = self.all.iter().flatten().filter(|it| it.function == Some(function));
        let known = links.map(|it| it.owner).collect();
        self.agent.try_send(&FunctionReport::Wants { function, known }, &[]).is_ok()
    }

    pub(super) fn repeat_wants(&self) {
        for (function, callee) in (0..).zip(&self.callees) {
            if !matches!(callee.way, Way::Engine | Way::Unasked) {
                self.want(function);
            }
        }
    }

    pub(super) fn hear_introduced(&mut self, function: FunctionId) {
        let callee = self.callees.get_mut(usize::from(function));
        callee.into_iter().filter(|it| it.way == Way::Asked).for_each(|it| it.way = Way::Direct);
    }

    /// Whether calls to a function that has not had them directly now can.
    #[cold]
    fn open_way(&mut self, function: FunctionId) -> bool {
        let (index, began) = (usize::from(function), Instant::now());
        if self.callees[index].way == Way::Unasked && self.want(function) {
            self.callees[index].way = Way::Asked;
            while self.callees[index].way == Way::Asked && !self.detached {
                let Some(left) = PATIENCE.checked_sub(began.elapsed()) else { break };
                self.agent.await_input(left);
                self.hear_agent();
            }
        }
        let is_clear = self.all[ENGINE_PLACE].as_ref().is_none_or(|it| it.liveness.is_idle());
        let Callee { way, replicas } = &mut self.callees[index];
        match way {
            Way::Asked => *way = Way::Detour,
            Way::Detour if is_clear && !replicas.places().is_empty() => *way = Way::Direct,
            _ => {}
        }
        *way == Way::Direct
    }

    /// One of `function`'s instances in this pool, or else the engine.
    #[inline]
    pub fn toward(&mut self, function: FunctionId, now: Nanos) -> Option<&mut Link> {
        let way = self.callees.get(usize::from(function)).map_or(Way::Engine, |it| it.way);
        let mut place = None;
        if way == Way::Direct || (way != Way::Engine && self.open_way(function)) {
            let of = |place: usize| &self.all[place].as_ref().expect("it is open").liveness;
            place = self.callees[usize::from(function)].replicas.choose(now, of);
        }
        self.at(place.unwrap_or(ENGINE_PLACE))
    }

    /// The way to one certain instance of `function`.
    pub fn toward_pin(&mut self, function: FunctionId, pin: Pin) -> Option<&mut Link> {
        let is_it = |it: &Link| it.function == Some(function) && pin_of(self.node, it.owner) == pin;
        let place = self.all.iter().position(|link| link.as_ref().is_some_and(is_it));
        self.at(place.unwrap_or(ENGINE_PLACE))
    }
}
