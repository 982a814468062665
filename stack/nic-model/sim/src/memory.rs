//! What a PU can reach, and how long that takes while others use it too.

use offpath_riscv::{Access, Denied, Memory};

use crate::Cycle;
use crate::scenario::Hardware;

// Every kernel sees the same addresses, as behind PsPIN's relocation registers.
pub const L1: u32 = 0x1000_0000;
pub const L2: u32 = 0x2000_0000;
pub const PACKET: u32 = 0x3000_0000;
pub const STACK: u32 = 0x4000_0000;
const OFFSET: u32 = 0x0fff_ffff;
/// A kernel has ended when it jumps here.
pub const RETURN: u32 = 0xffff_fff0;

pub const STACK_BYTES: usize = 16 << 10;
/// Of each cluster's L1, for packets.
pub const PACKET_RING: u64 = 64 << 10;
/// Successive words of L1 lie in successive banks.
const BANKS: usize = 64;
/// For how long a load or store keeps all others out of L2.
const L2_TURN: Cycle = 2;
/// Of the instruction cache, in bytes.
pub const LINE: usize = 32;
pub const UNCACHED: Cycle = Cycle::MAX;

/// The part of L1 that is one PU's own.
pub struct Scratch {
    pub packet: Vec<u8>,
    pub stack: Vec<u8>,
    /// Below this the stack is all zeros.
    pub dirty_from: usize,
}

impl Scratch {
    pub fn new() -> Self {
        Self { packet: Vec::new(), stack: vec![0; STACK_BYTES], dirty_from: STACK_BYTES }
    }
}

/// When the memories that all tenants share are next free.
pub struct Shared {
    banks: Vec<[Cycle; BANKS]>,
    l2: Cycle,
}

impl Shared {
    pub fn new(nic: &Hardware) -> Self {
        Self { banks: vec![[0; BANKS]; nic.clusters as usize], l2: 0 }
    }
}

/// Takes something for `cycles` as soon as it is free. Returns the wait.
#[inline]
fn take(free: &mut Cycle, now: Cycle, cycles: Cycle) -> Cycle {
    let wait = free.saturating_sub(now);
    *free = now + wait + cycles;
    wait
}

/// Memory behind the PU's protection unit.
pub struct View<'a> {
    pub nic: &'a Hardware,
    pub scratch: &'a mut Scratch,
    pub l1: &'a mut [u8],
    pub l2: &'a mut [u8],
    pub lines: &'a mut [Cycle],
    pub shared: &'a mut Shared,
    pub cluster: usize,
    pub code_size: usize,
    pub now: Cycle,
}

impl View<'_> {
    #[inline(always)]
    pub fn bytes(&mut self, address: u32, len: usize, access: Access) -> Option<&mut [u8]> {
        let offset = (address & OFFSET) as usize;
        let region = match address & !OFFSET {
            PACKET => &mut self.scratch.packet[..],
            STACK => {
                self.scratch.dirty_from = self.scratch.dirty_from.min(offset);
                &mut self.scratch.stack[..]
            }
            L1 => &mut *self.l1,
            L2 if access == Access::Read || offset >= self.code_size => &mut *self.l2,
            _ => return None,
        };
        region.get_mut(offset..offset + len)
    }
}

impl Memory for View<'_> {
    #[inline(always)]
    fn reach(
        &mut self,
        address: u32,
        len: usize,
        access: Access,
        cycle: Cycle,
    ) -> Result<(&mut [u8], Cycle), Denied> {
        let (is_atomic, nic) = (access == Access::Update, self.nic);
        let cycles = match address & !OFFSET {
            // A PU runs ahead of the others only for as long as they cannot tell.
            L1 | L2 if cycle > self.now => return Err(Denied::Early),
            // An atomic's write holds the bank, and not the PU.
            L1 => {
                let bank = &mut self.shared.banks[self.cluster][address as usize / 4 % BANKS];
                1 + take(bank, cycle, 1 + Cycle::from(is_atomic))
            }
            L2 => {
                let held = if is_atomic { nic.l2_atomic_cycles } else { L2_TURN };
                take(&mut self.shared.l2, cycle, held)
                    + nic.l2_cycles
                    + held.saturating_sub(L2_TURN)
            }
            _ => 1,
        };
        Ok((self.bytes(address, len, access).ok_or(Denied::Forbidden)?, cycles))
    }

    #[inline(always)]
    fn fetch(&mut self, pc: u32, cycle: Cycle) -> Cycle {
        let cached = &mut self.lines[(pc & OFFSET) as usize / LINE];
        *cached = (*cached).min(cycle + self.nic.miss_cycles);
        cycle.max(*cached)
    }
}
