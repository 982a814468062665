//! A pod's memory and connections, on one kernel or shared with a partner on another.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use anyhow::{Result, bail};
use bytesize::ByteSize;
use offpath_os::poll::{Poller, Token};
use offpath_os::shm::{self, Mapping};
use offpath_os::socket::Connection;
use offpath_socket_memory::protocol::{Application, Grant, Reply, Status};
use offpath_socket_memory::{BLOCK, Endpoint, Lease, Region, Role};
use rustix::process::Pid;
use slab::Slab;

use super::{HANG_UP, IDLE_BELL, PARTNER, RELAY};
use crate::admission::{Admission, Name};
use crate::local_ends::LocalEnds;
use crate::mirror::Mirror;
use crate::options::{Options, Side};
use crate::partner::{Message, Partner};
use crate::slot_table::{Place, SlotTable};
use crate::socket_watch::SocketWatch;
use crate::stalls::{Stalls, Tended, Whereabouts};
use crate::{BadInput, rdma};

/// Each new end has this many old ones looked at, so the dead go faster than they come.
const SWEEP_STEP: usize = 3;

/// An end that wants a slot.
pub(super) struct Applicant {
    pub name: Name,
    pub role: Role,
    pub origin: Origin,
    /// The end that was waiting for it.
    pub peer: Option<Lease>,
}

pub(super) enum Origin {
    Program { caller: Connection, socket_watch: SocketWatch, whereabouts: Whereabouts },
    Partner { ticket: usize },
}

pub struct Pod<'a> {
    pub admission: Admission<'a>,
    /// Of servers, which may have outlived what `exec` started.
    pub listeners: Vec<SocketWatch>,
    pub(super) memory: OwnedFd,
    /// With its name. The DPU's broker has it only while it has a partner, and never a slot table.
    pub(super) region: Option<(u64, Arc<Region>)>,
    pub(super) slot_table: Option<SlotTable>,
    pub(super) landmark: Option<Lease>,
    pub local_ends: LocalEnds,
    pub(super) partner: Option<Partner>,
    pub(super) mirror: Option<Mirror>,
    /// Those that wait for the partner's answer, by ticket.
    pub(super) parked: Slab<Applicant>,
    overflows: u64,
    /// In the DPU's own copy of the region, by connections that are over.
    pub(super) moved: u64,
}

impl<'a> Pod<'a> {
    pub fn new(options: &'a Options, poller: &Poller) -> Result<Self> {
        let pairing = options.pairing.as_ref();
        let is_dpu = pairing.is_some_and(|it| it.side == Side::Dpu);
        let window = pairing.and_then(|it| it.window.as_deref()).map(shm::open_window).transpose();
        let window = window.map_err(|it| BadInput(it.to_string()))?;
        let room = window.as_ref().map(|it| Mapping::new(it, 0).map(|it| size_of_val(&*it)));
        let (room, pinned) = (room.transpose()?, pairing.and_then(|it| it.rdma));
        let layout = (!is_dpu).then(|| options.layout(room.or(pinned))).transpose()?;
        let size = layout.map_or(0, |it| it.size());
        if pinned.is_some() {
            rdma::find_port(None)?;
            if let Err(limit) = offpath_verbs::check_lockable(size as u64) {
                let [size, limit] = [size as u64, limit].map(ByteSize);
                bail!(
                    "--rdma pins {size}, but the limit is {limit}; raise it with `ulimit -l`, or give a smaller size"
                );
            }
        }
        let memory = window.map_or_else(|| shm::create("offpath-socket", size), Ok)?;
        let stalls = Stalls::new(options.stall, poller, Token::new(IDLE_BELL, 0))?;
        let own = (!is_dpu).then(|| memory.try_clone().map(|it| (it, size))).transpose()?;
        let partner = pairing.map(|it| Partner::start(it, own, poller, Token::new(PARTNER, 0)));
        let mut pod = Self {
            admission: Admission::new(options),
            listeners: Vec::new(),
            memory,
            region: None,
            slot_table: None,
            landmark: None,
            local_ends: LocalEnds::new(poller.clone(), HANG_UP, pairing.map(|_| RELAY), stalls),
            partner: partner.transpose()?,
            mirror: pinned.map(|_| Mirror::new()),
            parked: Slab::new(),
            overflows: 0,
            moved: 0,
        };
        let Some(layout) = layout else { return Ok(pod) };
        let region = Arc::new(Region::map(&pod.memory, layout)?);
        pod.slot_table = Some(if pairing.is_some() {
            room.inspect(|_| region.wipe());
            pod.landmark = Some(region.open(layout.slots - 1));
            SlotTable::new(region.clone(), None, layout.slots - 1)
        } else {
            SlotTable::new(region.clone(), Some(pod.memory.try_clone()?), layout.slots)
        });
        pod.region = Some((u64::from_ne_bytes(offpath_os::random()), region));
        Ok(pod)
    }

    pub fn is_paired(&self) -> bool {
        self.partner.is_some()
    }

    pub fn is_empty(&self) -> bool {
        self.local_ends.is_empty() && self.listeners.is_empty()
    }

    pub fn status(&mut self) -> Status {
        self.sweep_all(true);
        let region = self.region.as_ref().map(|(_, region)| region);
        let is_fast = |lease: &Lease| {
            region.is_some_and(|region| {
                let signs = Role::BOTH.map(|role| region.signs(lease.slot, role));
                region.is_current(*lease)
                    && signs.iter().any(|it| it.switched.is_raised())
                    && !signs.iter().any(|it| it.returning.is_raised())
            })
        };
        let memory = match self.partner {
            Some(_) => region.map_or(0, |region| region.layout().size() as u64),
            None => rustix::fs::fstat(&self.memory).map_or(0, |stat| stat.st_blocks as u64 * 512),
        };
        Status {
            connections: self.local_ends.leases().filter(is_fast).count(),
            bytes: self.slot_table.as_ref().map(SlotTable::moved).or(self.moved_in_copy()),
            memory,
            lent: region.map_or(0, |region| (region.lent() * BLOCK) as u64),
            overflows: self.overflows,
            partner: self.partner.as_ref().map(|it| it.address().is_some() && region.is_some()),
        }
    }

    /// A program's end of a connection. If that had a slot before, it is done with it.
    pub fn enter(&mut self, caller: Connection, end: Application, socket_watch: SocketWatch) {
        if let Some((lease, role)) = self.local_ends.remove(end.cookie) {
            self.leave(lease, role);
        }
        let partner = self.partner.as_ref().and_then(Partner::address);
        let name = self.admission.name(&end, partner);
        let Some(name) = name.filter(|_| self.region.is_some() && socket_watch.is_open()) else {
            return self.answer(&caller, None);
        };
        let process = caller.peer_process().ok().and_then(Pid::from_raw);
        let whereabouts = Whereabouts { process, fd: end.fd, cookie: end.cookie };
        let (role, origin) = (end.role, Origin::Program { caller, socket_watch, whereabouts });
        let applicant = Applicant { name, role, origin, peer: None };
        if self.slot_table.is_some() {
            self.match_up(applicant);
        } else {
            let ticket = self.parked.insert(applicant);
            self.tell(Message::Enter { ticket, name, role });
        }
        self.sweep(SWEEP_STEP, false);
    }

    /// Finds out whether the applicant's peer has come already.
    pub(super) fn match_up(&mut self, applicant: Applicant) {
        let Applicant { name, role, .. } = applicant;
        if !self.admission.allows(&name) {
            return self.conclude(applicant, None);
        }
        match self.slot_table.as_ref().and_then(|slot_table| slot_table.waiting_for(name, role)) {
            Some((lease, Place::There)) => {
                let ticket = self.parked.insert(Applicant { peer: Some(lease), ..applicant });
                self.tell(Message::Probe { ticket, lease, role: role.other() });
            }
            Some((lease, Place::Here)) if self.local_ends.is_open(lease, role.other()) => {
                self.allot(Applicant { peer: Some(lease), ..applicant });
            }
            _ => self.allot(applicant),
        }
    }

    pub(super) fn allot(&mut self, applicant: Applicant) {
        let Applicant { name, role, peer, .. } = applicant;
        if peer.is_none() && self.slot_table.as_ref().is_some_and(SlotTable::is_full) {
            // Enough to find the dead among the living, without stalling under a flood.
            self.sweep(16 * SWEEP_STEP, true);
        }
        let is_here = matches!(applicant.origin, Origin::Program { .. });
        let place = if is_here { Place::Here } else { Place::There };
        let lease = self
            .slot_table
            .as_mut()
            .and_then(|slot_table| slot_table.enter(name, role, place, peer));
        self.overflows += u64::from(lease.is_none());
        self.conclude(applicant, lease);
    }

    pub(super) fn conclude(
        &mut self,
        Applicant { role, origin, .. }: Applicant,
        mut lease: Option<Lease>,
    ) {
        let (caller, socket_watch, whereabouts) = match origin {
            Origin::Partner { ticket } => return self.tell(Message::Entered { ticket, lease }),
            Origin::Program { caller, socket_watch, whereabouts } => {
                (caller, socket_watch, whereabouts)
            }
        };
        let local_end = |lease| {
            let (region, side) = (self.region.as_ref()?.1.clone(), self.side());
            let endpoint = || Endpoint::new(region.clone(), lease, role, side);
            let (tended, mirrored) = (Tended::new(endpoint()?, whereabouts), endpoint()?);
            if self.mirror.is_some() && self.slot_table.is_none() && !region.is_current(lease) {
                region.open_as(lease);
            }
            self.local_ends.add(lease, socket_watch, tended).ok()?;
            let is_peer_here = self.local_ends.has_both(lease.slot);
            if let Some(mirror) = &mut self.mirror {
                mirror.add(lease, mirrored, is_peer_here);
            }
            Some(())
        };
        let is_seated = lease.and_then(local_end).is_some();
        if let Some(failed) = lease.take_if(|_| !is_seated) {
            self.overflows += 1;
            self.leave(failed, role);
        }
        self.answer(&caller, lease.map(|lease| (lease, role)));
    }

    fn side(&self) -> u32 {
        self.slot_table.is_none().into()
    }

    fn answer(&self, caller: &Connection, local_end: Option<(Lease, Role)>) {
        let _ = if let Some((lease, role)) = local_end
            && let Some((name, region)) = &self.region
            && let Some([bell, tap]) = self.local_ends.bell_and_tap(lease.slot)
        {
            let grant =
                Grant { region: *name, layout: *region.layout(), side: self.side(), lease, role };
            caller.try_send(&Reply::Granted(grant), &[self.memory.as_fd(), bell, tap])
        } else {
            caller.try_send(&Reply::Declined, &[])
        };
    }

    fn sweep(&mut self, count: usize, is_thorough: bool) {
        for (lease, role) in self.local_ends.sweep(count, is_thorough) {
            self.leave(lease, role);
        }
    }

    /// Also gives the kernel the memory that no connection has.
    pub fn sweep_all(&mut self, is_thorough: bool) {
        self.sweep(usize::MAX, is_thorough);
        self.listeners.retain(SocketWatch::is_open);
        self.slot_table.iter_mut().for_each(SlotTable::release_unused);
    }

    pub(super) fn leave(&mut self, lease: Lease, role: Role) {
        match &mut self.slot_table {
            Some(slot_table) => slot_table.leave(lease, role),
            None => self.tell(Message::Leave { lease, role }),
        }
    }
}
