//! A processing unit, from a kernel's first instruction to its last.

use offpath_riscv::{Access, Core, Stop};

use super::port::{Engine, Owner, Transfer};
use super::{Happening, Nic};
use crate::Cycle;
use crate::context::Context;
use crate::memory::{RETURN, Scratch, Shared};
use crate::summary::{Event, Fault};

/// A PU with this many transfers under way stalls at its next command.
const COMMANDS_IN_FLIGHT: u32 = 4;
/// An entry of an event queue is one cache line.
const EVENT_BYTES: u32 = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    Execute,
    Command,
    Stop(Fault, Option<u32>),
    Leave,
}

pub struct Pu {
    pub scratch: Scratch,
    pub core: Core,
    pub next: Next,
    pub tenant: usize,
    pub cluster: usize,
    /// Which of the tenant's packets it has, counted from 0.
    pub serial: u64,
    pub slot: usize,
    pub deadline: Cycle,
    pub was_stopped: bool,
    /// Until a transfer ends.
    pub is_stalled: bool,
}

impl Pu {
    pub fn new(cluster: usize) -> Self {
        Self {
            scratch: Scratch::new(),
            core: Core::new(0, 0),
            next: Next::Leave,
            tenant: 0,
            cluster,
            serial: 0,
            slot: 0,
            deadline: 0,
            was_stopped: false,
            is_stalled: false,
        }
    }

    fn execute(&mut self, context: &mut Context, shared: &mut Shared, now: Cycle) -> Next {
        let kernel = context.kernel.clone();
        let mut memory = context.view(&mut self.scratch, shared, self.cluster, now);
        match self.core.run(&kernel.program, &mut memory, self.deadline) {
            Stop::Early => Next::Execute,
            Stop::Call => {
                self.core.cycle += if self.core.x[17] == 0 { 0 } else { memory.nic.command_cycles };
                Next::Command
            }
            Stop::OutsideProgram if self.core.pc == RETURN => Next::Leave,
            Stop::OutsideProgram => Next::Stop(Fault::IllegalJump, Some(self.core.pc)),
            Stop::Deadline => Next::Stop(Fault::CycleLimit, None),
            Stop::IllegalInstruction => Next::Stop(Fault::IllegalInstruction, None),
            Stop::Forbidden(Access::Read, at) => Next::Stop(Fault::IllegalRead, Some(at)),
            Stop::Forbidden(_, at) => Next::Stop(Fault::IllegalWrite, Some(at)),
        }
    }

    /// Checks a command and moves its bytes at once. The engine then accounts for the time.
    fn move_bytes(
        &mut self,
        engine: Engine,
        context: &mut Context,
        shared: &mut Shared,
        buffer: &mut Vec<u8>,
    ) -> Result<(), (Fault, u32)> {
        let [to, from, size] = [10, 11, 12].map(|register| self.core.x[register]);
        let len = size as usize;
        buffer.clear();
        if engine == Engine::HostRead {
            context.may_reach_host(from, size).then_some(()).ok_or((Fault::HostPage, from))?;
        } else {
            let mut memory = context.view(&mut self.scratch, shared, self.cluster, 0);
            let source = memory.bytes(from, len, Access::Read);
            buffer.extend_from_slice(source.ok_or((Fault::IllegalRead, from))?);
        }
        match engine {
            Engine::Egress => context.sent.iter_mut().for_each(|file| file.write(buffer)),
            Engine::HostWrite => {
                context.may_reach_host(to, size).then_some(()).ok_or((Fault::HostPage, to))?;
                context.access_host(Access::Write, to, buffer);
            }
            Engine::HostRead | Engine::L2 => {
                let mut memory = context.view(&mut self.scratch, shared, self.cluster, 0);
                memory.bytes(to, len, Access::Write).ok_or((Fault::IllegalWrite, to))?;
                if engine == Engine::HostRead {
                    buffer.resize(len, 0);
                    context.access_host(Access::Read, from, buffer);
                }
                let mut memory = context.view(&mut self.scratch, shared, self.cluster, 0);
                if let Some(target) = memory.bytes(to, len, Access::Write) {
                    target.copy_from_slice(buffer);
                }
            }
        }
        Ok(())
    }
}

impl Nic<'_> {
    /// Takes a PU as far as it can go by itself.
    pub(super) fn resume(&mut self, index: usize) {
        loop {
            let pu = &mut self.pus[index];
            if pu.core.cycle > self.now {
                return self.calendar.push(pu.core.cycle, Happening::Resume(index as u16));
            }
            pu.core.cycle = self.now;
            let next = match pu.next {
                Next::Execute => {
                    Some(pu.execute(&mut self.contexts[pu.tenant], &mut self.shared, self.now))
                }
                Next::Command => self.command(index),
                Next::Stop(fault, address) => {
                    self.report(index, fault, address);
                    Some(Next::Leave)
                }
                Next::Leave => return self.vacate(index),
            };
            let pu = &mut self.pus[index];
            let Some(next) = next else { return pu.is_stalled = true };
            pu.next = next;
        }
    }

    /// None if the PU must wait for a transfer, and then try again.
    fn command(&mut self, index: usize) -> Option<Next> {
        let pu = &mut self.pus[index];
        let task = self.slots[pu.slot].as_mut().expect("it is running");
        let Some(command) = pu.core.x[17].checked_sub(1) else {
            return (task.in_flight == 0).then_some(Next::Execute);
        };
        let Some(&engine) = Engine::ALL.get(command as usize) else {
            return Some(Next::Stop(Fault::IllegalInstruction, None));
        };
        if task.in_flight == COMMANDS_IN_FLIGHT {
            return None;
        }
        let (tenant, bytes) = (pu.tenant, pu.core.x[12]);
        if bytes > 0 {
            let moved = pu.move_bytes(
                engine,
                &mut self.contexts[tenant],
                &mut self.shared,
                &mut self.buffer,
            );
            if let Err((fault, address)) = moved {
                return Some(Next::Stop(fault, Some(address)));
            }
            task.in_flight += 1;
            let transfer = Transfer::new(tenant, Owner::Kernel(pu.slot), bytes);
            self.submit(engine, transfer);
        }
        Some(Next::Execute)
    }

    pub(super) fn end_transfer(&mut self, slot: usize) {
        let task = self.slots[slot].as_mut().expect("its transfers keep it");
        task.in_flight -= 1;
        match task.pu {
            Some(pu) if std::mem::take(&mut self.pus[pu].is_stalled) => self.resume(pu),
            Some(_) => {}
            None => self.release_if_done(slot),
        }
    }

    fn report(&mut self, index: usize, kind: Fault, address: Option<u32>) {
        let pu = &mut self.pus[index];
        pu.was_stopped = true;
        let (tenant, packet, pc) = (pu.tenant, pu.serial, pu.core.pc);
        self.trace.fault(index, kind, self.now);
        let events = &mut self.meters[tenant].events;
        if (events.len() as u64) < self.scenario.tenants[tenant].event_queue {
            let owner = Owner::Event(events.len());
            events.push(Event { kind, packet, pc, address, raised: self.now, delivered: None });
            self.submit(Engine::HostWrite, Transfer::new(tenant, owner, EVENT_BYTES));
        }
    }
}
