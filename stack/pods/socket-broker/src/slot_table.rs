//! Which connection has which slot. Of a pair of brokers, the host's keeps this for both.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use offpath_socket_memory::{Lease, Region, Role};
use rustix::fs::{FallocateFlags, fallocate};
use slab::Slab;

use crate::admission::Name;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    Here,
    /// With the partner.
    There,
}

struct Slot {
    lease: Lease,
    name: Name,
    ends: [Option<Place>; 2],
}

pub struct SlotTable {
    region: Arc<Region>,
    /// The memory, if unused pages can be given back to the kernel.
    sparse: Option<OwnedFd>,
    capacity: usize,
    slots: Slab<Slot>,
    /// Slots that one end has come to, by the role that is missing.
    waiting: HashMap<(Name, usize), Lease>,
    /// Slots whose records have pages that a connection has left.
    used: HashSet<u32>,
    /// By connections that are over.
    moved: u64,
    pub ended: Vec<Lease>,
}

impl SlotTable {
    pub fn new(region: Arc<Region>, sparse: Option<OwnedFd>, capacity: u32) -> Self {
        let (slots, waiting, used, moved, ended) = Default::default();
        Self { region, sparse, capacity: capacity as usize, slots, waiting, used, moved, ended }
    }

    pub fn is_full(&self) -> bool {
        self.slots.len() == self.capacity
    }

    /// The other end, if it came first. It may be of an earlier connection with the same name, so
    /// ask whether it is still open.
    pub fn waiting_for(&self, name: Name, role: Role) -> Option<(Lease, Place)> {
        let lease = *self.waiting.get(&(name, role as usize))?;
        Some((lease, self.slots[lease.slot as usize].ends[role.other() as usize]?))
    }

    /// Puts an end in the slot of `peer` if that is still waiting, or else in a new one.
    pub fn enter(
        &mut self,
        name: Name,
        role: Role,
        at: Place,
        peer: Option<Lease>,
    ) -> Option<Lease> {
        let lease = match self.waiting.remove(&(name, role as usize)) {
            Some(lease) if Some(lease) == peer => lease,
            _ if self.is_full() => return None,
            _ => {
                let lease = self.region.open(self.slots.vacant_key() as u32);
                self.slots.insert(Slot { lease, name, ends: [None; 2] });
                self.waiting.insert((name, role.other() as usize), lease);
                lease
            }
        };
        self.slots[lease.slot as usize].ends[role as usize] = Some(at);
        Some(lease)
    }

    /// With its last end, a connection's memory goes back. In a mirrored region the other side may
    /// still be writing to it, so there it is only added to [`ended`](Self::ended).
    pub fn leave(&mut self, lease: Lease, role: Role) {
        let index = lease.slot as usize;
        let Some(slot) = self.slots.get_mut(index).filter(|slot| slot.lease == lease) else {
            return;
        };
        if slot.ends[role as usize].take().is_none() {
            return;
        }
        let awaited = (slot.name, role.other() as usize);
        if self.waiting.get(&awaited) == Some(&lease) {
            self.waiting.remove(&awaited);
        }
        if slot.ends != [None; 2] {
            return;
        }
        if self.region.layout().is_mirrored { self.ended.push(lease) } else { self.free(lease) }
    }

    /// Takes back a slot that has no end left.
    pub fn free(&mut self, lease: Lease) {
        let index = lease.slot as usize;
        if !self.slots.get(index).is_some_and(|it| it.lease == lease && it.ends == [None; 2]) {
            return;
        }
        self.slots.remove(index);
        let moved = self.region.moved(lease.slot);
        self.moved = self.moved.wrapping_add(moved);
        self.region.reclaim(lease.slot);
        if moved > 0 {
            self.used.insert(lease.slot);
        }
    }

    /// Not at once, as the next connection in a slot would have to fault its pages in again.
    pub fn release_unused(&mut self) {
        let used = std::mem::take(&mut self.used);
        for &slot in used.iter().filter(|&&slot| !self.slots.contains(slot as usize)) {
            self.release(self.region.layout().record_bytes(slot));
        }
        let has_arena_been_used = !used.is_empty();
        self.used.extend(used.into_iter().filter(|&slot| self.slots.contains(slot as usize)));
        if has_arena_been_used && self.slots.is_empty() {
            self.release(self.region.layout().arena_bytes());
        }
    }

    /// Ends every connection that has an end with the partner, and gives their leases.
    pub fn lose_partner(&mut self) -> Vec<Lease> {
        let ends = self.slots.iter().flat_map(|(_, slot)| Role::BOTH.map(|role| (slot, role)));
        let there = ends.filter(|(slot, role)| slot.ends[*role as usize] == Some(Place::There));
        let there: Vec<_> = there.map(|(slot, role)| (slot.lease, role)).collect();
        for &(lease, role) in &there {
            self.region.revoke(lease.slot);
            self.leave(lease, role);
        }
        let all = Vec::from_iter(self.slots.iter().map(|(_, slot)| slot.lease));
        all.into_iter().for_each(|lease| self.free(lease));
        self.ended.clear();
        there.into_iter().map(|(lease, _)| lease).collect()
    }

    pub fn moved(&self) -> u64 {
        let live = self.slots.iter().map(|(index, _)| self.region.moved(index as u32));
        live.fold(self.moved, u64::wrapping_add)
    }

    fn release(&self, bytes: Range<usize>) {
        if let Some(memory) = &self.sparse {
            let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = fallocate(memory, hole, bytes.start as u64, bytes.len() as u64);
        }
    }
}

#[cfg(test)]
mod tests {
    use offpath_socket_memory::Layout;
    use offpath_socket_memory::Role::{Client, Server};

    use super::Place::{Here, There};
    use super::*;

    fn slot_table(slots: u32) -> SlotTable {
        let layout = Layout { slots, record: 2, arena: 2, quota: 1, sides: 1, is_mirrored: false };
        let memory = offpath_os::shm::create("test", layout.size()).unwrap();
        SlotTable::new(Arc::new(Region::map(&memory, layout).unwrap()), Some(memory), slots)
    }

    /// The client is here.
    fn connect(slot_table: &mut SlotTable, port: u16, server: Place) -> Lease {
        let name = Name::from_client_port(port);
        let lease = slot_table.enter(name, Client, Here, None).unwrap();
        assert!(slot_table.waiting_for(name, Server) == Some((lease, Here)));
        assert_eq!(slot_table.enter(name, Server, server, Some(lease)), Some(lease));
        assert!(slot_table.waiting_for(name, Server).is_none());
        lease
    }

    #[test]
    fn a_slot_is_free_again_only_when_both_ends_have_left() {
        let mut slot_table = slot_table(1);
        let lease = connect(&mut slot_table, 1, Here);
        slot_table.leave(lease, Client);
        assert!(slot_table.region.is_current(lease));
        assert_eq!(slot_table.enter(Name::from_client_port(2), Client, Here, None), None);
        slot_table.leave(lease, Server);
        assert!(!slot_table.region.is_current(lease) && !slot_table.is_full());
    }

    #[test]
    fn an_old_lease_cannot_end_the_slot_s_next_connection() {
        let mut slot_table = slot_table(1);
        let old = connect(&mut slot_table, 1, Here);
        Role::BOTH.into_iter().for_each(|role| slot_table.leave(old, role));
        let new = connect(&mut slot_table, 1, Here);
        Role::BOTH.into_iter().for_each(|role| slot_table.leave(old, role));
        assert_eq!(new.slot, old.slot);
        assert!(slot_table.region.is_current(new));
    }

    #[test]
    fn an_end_does_not_join_a_peer_that_has_left_or_is_not_vouched_for() {
        let (mut slot_table, name) = (slot_table(2), Name::from_client_port(1));
        let gone = slot_table.enter(name, Client, Here, None).unwrap();
        slot_table.leave(gone, Client);
        assert!(slot_table.waiting_for(name, Server).is_none());

        let stale = slot_table.enter(name, Client, Here, None).unwrap();
        assert_ne!(slot_table.enter(name, Server, Here, None).unwrap().slot, stale.slot);
    }

    #[test]
    fn losing_the_partner_ends_only_the_connections_that_reach_it() {
        let mut slot_table = slot_table(2);
        let [local, split] =
            [(1, Here), (2, There)].map(|(port, at)| connect(&mut slot_table, port, at));
        assert_eq!(slot_table.lose_partner(), [split]);
        assert!(slot_table.region.is_current(local) && !slot_table.region.is_current(split));
        // The end that is here may still be reading its slot.
        assert!(slot_table.is_full());
        slot_table.leave(split, Client);
        assert!(!slot_table.is_full());
    }
}
