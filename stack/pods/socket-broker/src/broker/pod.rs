//! A pod's memory and connections, on one kernel or shared with a partner on another.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use offpath_os::poll::{Poller, Token};
use offpath_os::shm::{self, Mapping};
use offpath_os::socket::Connection;
use offpath_socket_memory::protocol::{Application, Grant, Reply, Status};
use offpath_socket_memory::{BLOCK, Endpoint, Lease, Region, Role};
use rustix::process::Pid;
use slab::Slab;

use super::{HANG_UP, IDLE_BELL, PARTNER, RELAY};
use crate::BadInput;
use crate::admission::{Admission, Name};
use crate::local_ends::LocalEnds;
use crate::options::{Options, Side};
use crate::partner::{Message, News, Partner};
use crate::slot_table::{Place, SlotTable};
use crate::socket_watch::SocketWatch;
use crate::stalls::{Stalls, Tended, Whereabouts};

/// Each new end has this many old ones looked at, so the dead go faster than they come.
const SWEEP_STEP: usize = 3;

/// An end that wants a slot.
struct Applicant {
    name: Name,
    role: Role,
    origin: Origin,
    /// The end that was waiting for it.
    peer: Option<Lease>,
}

enum Origin {
    Program { caller: Connection, socket_watch: SocketWatch, whereabouts: Whereabouts },
    Partner { ticket: usize },
}

pub struct Pod<'a> {
    pub admission: Admission<'a>,
    /// Of servers, which may have outlived what `exec` started.
    pub listeners: Vec<SocketWatch>,
    memory: OwnedFd,
    /// With its name. The DPU's broker has it only while it has a partner, and never a slot table.
    region: Option<(u64, Arc<Region>)>,
    slot_table: Option<SlotTable>,
    landmark: Option<Lease>,
    pub local_ends: LocalEnds,
    partner: Option<Partner>,
    /// Those that wait for the partner's answer, by ticket.
    parked: Slab<Applicant>,
    overflows: u64,
}

impl<'a> Pod<'a> {
    pub fn new(options: &'a Options, poller: &Poller) -> Result<Self> {
        let pairing = options.pairing.as_ref();
        let memory = match pairing {
            Some(it) => shm::open_window(&it.window).map_err(|it| BadInput(it.to_string()))?,
            None => shm::create("offpath-socket", options.layout(None)?.size())?,
        };
        let partner = pairing.map(|it| Partner::start(it, poller, Token::new(PARTNER, 0)));
        let stalls = Stalls::new(options.stall, poller, Token::new(IDLE_BELL, 0))?;
        let mut pod = Self {
            admission: Admission::new(options),
            listeners: Vec::new(),
            memory,
            region: None,
            slot_table: None,
            landmark: None,
            local_ends: LocalEnds::new(poller.clone(), HANG_UP, pairing.map(|_| RELAY), stalls),
            partner: partner.transpose()?,
            parked: Slab::new(),
            overflows: 0,
        };
        if pairing.is_some_and(|pairing| pairing.side == Side::Dpu) {
            return Ok(pod);
        }
        let window = pairing.map(|_| Mapping::new(&pod.memory, 0).map(|it| size_of_val(&*it)));
        let layout = options.layout(window.transpose()?)?;
        let region = Arc::new(Region::map(&pod.memory, layout)?);
        pod.slot_table = Some(if pairing.is_some() {
            region.wipe();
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
            bytes: self.slot_table.as_ref().map(SlotTable::moved),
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
    fn match_up(&mut self, applicant: Applicant) {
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

    fn allot(&mut self, applicant: Applicant) {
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

    fn conclude(&mut self, Applicant { role, origin, .. }: Applicant, mut lease: Option<Lease>) {
        let (caller, socket_watch, whereabouts) = match origin {
            Origin::Partner { ticket } => return self.tell(Message::Entered { ticket, lease }),
            Origin::Program { caller, socket_watch, whereabouts } => {
                (caller, socket_watch, whereabouts)
            }
        };
        let local_end = |lease| {
            let endpoint =
                Endpoint::new(self.region.as_ref()?.1.clone(), lease, role, self.side())?;
            self.local_ends.add(lease, socket_watch, Tended::new(endpoint, whereabouts)).ok()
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

    fn leave(&mut self, lease: Lease, role: Role) {
        match &mut self.slot_table {
            Some(slot_table) => slot_table.leave(lease, role),
            None => self.tell(Message::Leave { lease, role }),
        }
    }

    /// An end here has rung for its peer on the other side.
    pub fn relay(&self, slot: u32) {
        self.tell(Message::Ring(slot));
    }

    fn tell(&self, message: Message) {
        self.partner.iter().for_each(|partner| partner.send(&message));
    }

    pub fn hear_partner(&mut self) -> Result<()> {
        while let Some(news) = self.partner.as_mut().and_then(Partner::news) {
            match news {
                News::Up => {
                    if let (Some((name, region)), Some(landmark)) = (&self.region, self.landmark) {
                        let layout = *region.layout();
                        self.tell(Message::Window { region: *name, layout, landmark });
                    }
                }
                News::Heard(message) => self.obey(message)?,
                News::Down => self.lose_partner(),
            }
        }
        Ok(())
    }

    fn obey(&mut self, message: Message) -> Result<()> {
        match message {
            Message::Window { region: name, layout, landmark } => {
                let cure =
                    "this window is not the memory that the host's broker has; check --window";
                let region = Region::map(&self.memory, layout).context(cure)?;
                ensure!(region.is_current(landmark), cure);
                self.region = Some((name, Arc::new(region)));
            }
            Message::Enter { ticket, name, role } => {
                self.match_up(Applicant {
                    name,
                    role,
                    origin: Origin::Partner { ticket },
                    peer: None,
                });
            }
            Message::Entered { ticket, lease } => {
                if let Some(applicant) = self.parked.try_remove(ticket) {
                    self.conclude(applicant, lease);
                }
            }
            Message::Probe { ticket, lease, role } => {
                self.tell(Message::Probed {
                    ticket,
                    is_open: self.local_ends.is_open(lease, role),
                });
            }
            Message::Probed { ticket, is_open } => {
                if let Some(applicant) = self.parked.try_remove(ticket) {
                    self.allot(Applicant { peer: applicant.peer.filter(|_| is_open), ..applicant });
                }
            }
            Message::Leave { lease, role } => self.leave(lease, role),
            Message::Ring(slot) => self.local_ends.ring(slot),
        }
        Ok(())
    }

    /// Nobody would wake the ends of a connection across the link, so they are reset. On the DPU
    /// that goes for all, as the host will give their slots to others.
    fn lose_partner(&mut self) {
        tracing::warn!("lost the other broker; new connections to its side use the kernel");
        self.parked.clear();
        if let Some(slot_table) = &mut self.slot_table {
            slot_table
                .lose_partner()
                .into_iter()
                .for_each(|lease| self.local_ends.ring(lease.slot));
        } else if let Some((_, region)) = self.region.take() {
            for lease in self.local_ends.leases() {
                if region.is_current(lease) {
                    region.revoke(lease.slot);
                }
                self.local_ends.ring(lease.slot);
            }
            self.local_ends.clear();
        }
    }
}
