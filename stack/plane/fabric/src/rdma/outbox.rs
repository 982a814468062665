//! A link's unfinished sends, and the choice of a lane for each (NADINO §3.3).
//!
//! Every lane is connected ahead of time, but only those with sends in flight take room in the
//! NIC's cache. So the cap is on those, and a lane joins them only when the others are congested.

use std::collections::VecDeque;

use offpath_wire::TenantId;

use super::Lane;
use crate::{Completion, SEND_BYTES, SEND_DEPTH, Span};

/// What a send weighs on its lane besides its bytes.
const OVERHEAD: usize = 256;
/// Lanes whose loads differ by less count as equal, so that a burst shares one doorbell.
const GRAIN: usize = 16 << 10;
const CONTROL: usize = 0;

/// How many of a node's tenant lanes have sends in flight.
pub(crate) struct Activity {
    pub active: usize,
    pub cap: usize,
}

#[derive(Default)]
struct Load {
    numbers: VecDeque<u32>,
    weight: usize,
}

struct Flight {
    payload: Option<Span>,
    lane: usize,
    is_done: bool,
}

fn bytes(payload: Option<Span>) -> usize {
    payload.map_or(0, |span| span.len as usize)
}

pub(crate) struct Outbox {
    lanes: Vec<Lane>,
    loads: Vec<Load>,
    /// From the oldest that is unfinished, whose number is `first`.
    flights: VecDeque<Flight>,
    first: u32,
    bytes: usize,
}

impl Outbox {
    pub fn new(lanes: Vec<Lane>) -> Self {
        let loads = lanes.iter().map(|_| Load::default()).collect();
        Self { lanes, loads, flights: VecDeque::with_capacity(SEND_DEPTH), first: 0, bytes: 0 }
    }

    pub fn has_room(&self) -> bool {
        self.flights.len() < SEND_DEPTH && self.bytes < SEND_BYTES
    }

    /// The least congested lane that may carry a payload for `tenant`, or `None` if the cap forbids
    /// them all for now. All else takes the control lane, which is outside the cap.
    pub fn choose(&self, tenant: Option<TenantId>, activity: &Activity) -> Option<usize> {
        let start = self.lanes.partition_point(|lane| *lane < tenant);
        let lanes = start..self.lanes.partition_point(|lane| *lane <= tenant);
        if tenant.is_none() || lanes.is_empty() {
            return Some(CONTROL);
        }
        let is_idle = |lane: &usize| self.loads[*lane].numbers.is_empty();
        // Each link may have one, or a stalled peer could keep them all.
        let may_add = activity.active < activity.cap
            || (CONTROL + 1..self.lanes.len()).all(|it| is_idle(&it));
        let allowed = lanes.filter(|lane| may_add || !is_idle(lane));
        allowed.min_by_key(|lane| (self.loads[*lane].weight / GRAIN, is_idle(lane)))
    }

    /// Records a send, and returns its number.
    pub fn start(&mut self, lane: usize, payload: Option<Span>, activity: &mut Activity) -> u32 {
        let (number, load) =
            (self.first.wrapping_add(self.flights.len() as u32), &mut self.loads[lane]);
        activity.active += usize::from(lane != CONTROL && load.numbers.is_empty());
        load.numbers.push_back(number);
        load.weight += OVERHEAD + bytes(payload);
        self.bytes += bytes(payload);
        self.flights.push_back(Flight { payload, lane, is_done: false });
        number
    }

    /// A send has completed, and with it all before it on its lane.
    pub fn finish(&mut self, number: u32, activity: &mut Activity, out: &mut Vec<Completion>) {
        let first = self.first;
        let place = |number: u32| number.wrapping_sub(first) as usize;
        let Some(flight) = self.flights.get(place(number)).filter(|it| !it.is_done) else { return };
        let lane = flight.lane;
        let load = &mut self.loads[lane];
        while let Some(done) = load.numbers.pop_front_if(|it| place(*it) <= place(number)) {
            let flight = &mut self.flights[place(done)];
            flight.is_done = true;
            load.weight -= OVERHEAD + bytes(flight.payload);
        }
        activity.active -= usize::from(lane != CONTROL && load.numbers.is_empty());
        while let Some(Flight { payload, .. }) = self.flights.pop_front_if(|flight| flight.is_done)
        {
            self.first = self.first.wrapping_add(1);
            self.bytes -= bytes(payload);
            out.extend(payload.map(Completion::Sent));
        }
    }

    /// Gives back every payload. The lanes must have stopped.
    pub fn abandon(self, activity: &mut Activity, out: &mut Vec<Completion>) {
        let busy = self.loads[CONTROL + 1..].iter().filter(|load| !load.numbers.is_empty());
        activity.active -= busy.count();
        out.extend(self.flights.into_iter().filter_map(|it| it.payload).map(Completion::Sent));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Link(Outbox, Activity);

    impl Link {
        fn new(cap: usize) -> Self {
            let lanes = vec![None, Some(0), Some(0), Some(5), Some(5)];
            Self(Outbox::new(lanes), Activity { active: 0, cap })
        }

        /// Returns the lane.
        fn send(&mut self, tenant: TenantId, len: u32) -> Option<usize> {
            let lane = self.0.choose(Some(tenant), &self.1)?;
            let span = Span { region: tenant, len, ..Span::default() };
            self.0.start(lane, Some(span), &mut self.1);
            Some(lane)
        }

        /// Returns how many payloads came back.
        fn finish(&mut self, number: u32) -> usize {
            let mut out = Vec::new();
            self.0.finish(number, &mut self.1, &mut out);
            out.len()
        }
    }

    #[test]
    fn light_traffic_keeps_to_one_lane_and_heavy_takes_the_least_congested() {
        let mut link = Link::new(8);
        assert!((0..20).all(|_| link.send(5, 64) == Some(3)));
        let lanes = [100_000, 20_000, 20_000].map(|len| link.send(5, len));
        assert_eq!(lanes, [3, 4, 4].map(Some));
        assert_eq!(link.finish(20), 21, "one completion stands for its whole lane");
        assert_eq!((link.send(5, 64), link.1.active), (Some(3), 2));
    }

    #[test]
    fn the_cap_holds_until_a_lane_is_idle_but_never_stops_control() {
        let mut link = Link::new(1);
        assert_eq!([0, 0, 5].map(|it| link.send(it, 50_000)), [Some(1), Some(1), None]);
        assert_eq!(link.0.choose(None, &link.1), Some(CONTROL));
        link.finish(0);
        assert_eq!(link.send(5, 1), None);
        link.finish(1);
        assert_eq!(link.send(5, 1), Some(3));
        let Link(outbox, mut activity) = link;
        outbox.abandon(&mut activity, &mut Vec::new());
        assert_eq!(activity.active, 0);
    }

    #[test]
    fn a_link_gets_one_lane_though_others_have_filled_the_cap() {
        let mut link = Link::new(1);
        link.1.active = 1;
        assert_eq!([0, 5].map(|it| link.send(it, 64)), [Some(1), None]);
    }

    #[test]
    fn the_window_moves_only_with_the_oldest_send() {
        let mut link = Link::new(8);
        link.send(0, 1);
        while link.0.has_room() {
            link.send(5, 1);
        }
        assert!((1..SEND_DEPTH as u32).all(|number| link.finish(number) == 0));
        assert!(!link.0.has_room());
        assert_eq!(link.finish(0), SEND_DEPTH);
    }
}
