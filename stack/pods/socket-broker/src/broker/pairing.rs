//! What a pod's broker does for its partner, on the other side of the pod.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use offpath_os::poll::{Interest, Poller, Token};
use offpath_socket_memory::Region;

use super::RDMA;
use super::pod::{Applicant, Origin, Pod};
use crate::mirror::Mirror;
use crate::partner::{Message, News, Partner};

impl Pod<'_> {
    /// Returns whether the broker may sleep.
    pub fn run_mirror(&mut self) -> bool {
        let Some(mirror) = &mut self.mirror else { return true };
        let closed = std::mem::take(&mut mirror.closed);
        if let Some(table) = &mut self.slot_table {
            closed.into_iter().for_each(|lease| table.free(lease));
            for lease in std::mem::take(&mut table.ended) {
                if !mirror.close(lease) {
                    table.free(lease);
                }
            }
        } else {
            for lease in closed {
                mirror.close(lease);
                if let Some((_, region)) = &self.region
                    && lease.slot < region.layout().slots
                {
                    self.moved += u64::from(region.is_current(lease)) * region.moved(lease.slot);
                    region.reclaim(lease.slot);
                }
            }
        }
        mirror.run(&mut self.local_ends).unwrap_or_else(|error| {
            tracing::warn!("RDMA to the other broker has failed: {error}");
            self.end_mirroring();
            self.partner.iter().for_each(Partner::close);
            true
        })
    }

    pub fn acknowledge(&self) {
        self.mirror.iter().for_each(Mirror::acknowledge);
    }

    pub(super) fn moved_in_copy(&self) -> Option<u64> {
        let (slots, region) = (self.mirror.as_ref()?.slots(), &self.region.as_ref()?.1);
        Some(slots.map(|slot| region.moved(slot)).fold(self.moved, u64::wrapping_add))
    }

    /// Some of their bytes may never have arrived, so even those whose far end has left are reset.
    fn end_mirroring(&mut self) {
        for lease in self.mirror.iter_mut().flat_map(Mirror::disconnect) {
            self.region.iter().for_each(|(_, region)| region.revoke(lease.slot));
            self.local_ends.ring(lease.slot);
        }
    }

    /// An end here has rung for its peer on the other side.
    pub fn relay(&mut self, slot: u32) {
        match &mut self.mirror {
            Some(mirror) => mirror.wake(slot),
            None => self.tell(Message::Ring(slot)),
        }
    }

    pub(super) fn tell(&self, message: Message) {
        self.partner.iter().for_each(|partner| partner.send(&message));
    }

    pub fn hear_partner(&mut self, poller: &Poller) -> Result<()> {
        while let Some(news) = self.partner.as_mut().and_then(Partner::news) {
            match news {
                News::Up(rdma) => {
                    if let Some((rdma, mirror)) = rdma.zip(self.mirror.as_mut()) {
                        poller.add(&rdma, Token::new(RDMA, 0), Interest::Input)?;
                        self.memory = rdma.memory.try_clone()?;
                        mirror.connect(rdma);
                    }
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
                ensure!(layout.is_mirrored || region.is_current(landmark), cure);
                // Programs know a region by its name, and each copy on the DPU is a new one.
                let name = if layout.is_mirrored {
                    u64::from_ne_bytes(offpath_os::random())
                } else {
                    name
                };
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
        self.end_mirroring();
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
