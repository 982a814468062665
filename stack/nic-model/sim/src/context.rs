//! A tenant's execution context: its kernel, its static memory and its host pages.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::rc::Rc;

use offpath_manifest::Bytes;
use offpath_riscv::{Access, Core, Stop};

use crate::Cycle;
use crate::error::Error;
use crate::kernel::Kernel;
use crate::memory::{
    L1, L2, LINE, PACKET, PACKET_RING, RETURN, STACK, STACK_BYTES, Scratch, Shared, UNCACHED, View,
};
use crate::nic::Engine;
use crate::output::Output;
use crate::scenario::{Hardware, PAGE, Scenario, Source, Tenant};

/// `struct task`, which lies at the top of the stack.
const TASK_BYTES: usize = 64;
const SETUP_CYCLES: Cycle = 100_000_000;
/// Host memory starts with each byte at its address modulo this prime, so that reads can be
/// checked.
const HOST_PATTERN: u64 = 251;

pub struct Context<'a> {
    pub tenant: &'a Tenant,
    nic: &'a Hardware,
    pub kernel: Rc<Kernel>,
    /// One for each cluster.
    l1: Vec<Vec<u8>>,
    l2: Vec<u8>,
    /// For each cluster, since when its instruction cache has each line of the code.
    lines: Vec<Vec<Cycle>>,
    /// The pages that have been touched.
    host: BTreeMap<u64, Vec<u8>>,
    /// Where to keep what goes to the egress link.
    pub sent: Option<Output>,
}

/// Loads every tenant, or refuses the first that asks for more than is left.
pub fn admit<'a>(scenario: &'a Scenario, source: &Source) -> Result<Vec<Context<'a>>, Error> {
    let nic = &scenario.nic;
    let (pus, largest) = (u64::from(nic.pus_per_cluster), u64::from(scenario.largest_packet()));
    let reserved = pus * STACK_BYTES as u64 + (pus * largest).min(largest.max(PACKET_RING));
    let Some(l1) = nic.l1_memory.0.checked_sub(reserved) else {
        let cause = format!("a cluster's stacks and packets need {}", Bytes(reserved));
        return Err(source.blame("nic.l1_memory", format!("{cause}; raise `l1_memory`")));
    };
    let mut left = [l1, nic.l2_memory.0, nic.packet_buffer.0];
    let mut kernels: HashMap<&str, Rc<Kernel>> = HashMap::new();
    let mut contexts = Vec::new();
    for (index, tenant) in scenario.tenants.iter().enumerate() {
        let blame = |key: &str, cause: String| {
            let cause = format!("tenant {:?} is refused: {cause}", tenant.name);
            source.blame(&format!("tenants.{index}.{key}"), cause)
        };
        let asked = [
            ("l1_memory", tenant.l1_memory),
            ("l2_memory", tenant.l2_memory),
            ("packet_buffer", tenant.packet_buffer.unwrap_or(Bytes(0))),
        ];
        for ((key, asked), left) in asked.into_iter().zip(&mut left) {
            *left = left.checked_sub(asked.0).ok_or_else(|| {
                let cause = format!("it asks for {asked} of `{key}` and {} is left", Bytes(*left));
                blame(key, format!("{cause}; ask for less, or raise `{key}` under [nic]"))
            })?;
        }
        if !kernels.contains_key(tenant.kernel.as_str()) {
            let kernel = Kernel::load(&tenant.kernel, source.folder()).map_err(|it| match it {
                Error::Input(cause) => blame("kernel", cause),
                other => other,
            })?;
            kernels.insert(&tenant.kernel, Rc::new(kernel));
        }
        let kernel = Rc::clone(&kernels[tenant.kernel.as_str()]);
        if kernel.size as u64 > tenant.l2_memory.0 {
            let (needed, asked) = (Bytes(kernel.size as u64), tenant.l2_memory);
            let cause = format!("its code and globals take {needed} and it has {asked}");
            return Err(blame("l2_memory", format!("{cause}; raise its `l2_memory`")));
        }
        let mut l2 = vec![0; tenant.l2_memory.0 as usize];
        l2[..kernel.image.len()].copy_from_slice(&kernel.image);
        let l1 = vec![vec![0; tenant.l1_memory.0 as usize]; nic.clusters as usize];
        let lines = vec![vec![UNCACHED; kernel.code_size.div_ceil(LINE)]; nic.clusters as usize];
        let mut context =
            Context { tenant, nic, kernel, l1, l2, lines, host: BTreeMap::new(), sent: None };
        context.set_up().map_err(|cause| blame("kernel", format!("its `setup` {cause}")))?;
        context.lines[0].fill(UNCACHED);
        contexts.push(context);
    }
    Ok(contexts)
}

impl<'a> Context<'a> {
    /// A core about to enter `function` for the packet in `scratch`.
    pub fn call(&self, function: u32, scratch: &mut Scratch, payload: u32, now: Cycle) -> Core {
        // Nothing of the last tenant's may be left.
        scratch.stack[scratch.dirty_from..].fill(0);
        scratch.dirty_from = STACK_BYTES - TASK_BYTES;
        let (size, image) = (scratch.packet.len() as u32, self.kernel.size as u32);
        let (host, host_size) = self.tenant.host_range();
        let task = [
            [PACKET, size],
            [PACKET + payload, size - payload],
            [L1, self.tenant.l1_memory.0 as u32],
            [L2 + image, self.l2.len() as u32 - image],
            [host as u32, host_size.min(u32::MAX.into()) as u32],
            [self.tenant.argument, self.nic.software_piece(Engine::HostWrite)],
            [self.nic.software_piece(Engine::Egress), 0],
        ];
        let slots = scratch.stack[scratch.dirty_from..].as_chunks_mut().0;
        for (slot, word) in slots.iter_mut().zip(task.as_flattened()) {
            *slot = word.to_le_bytes();
        }
        let (mut core, top) = (Core::new(function, now), STACK + scratch.dirty_from as u32);
        // ra, sp and a0.
        (core.x[1], core.x[2], core.x[10]) = (RETURN, top, top);
        core
    }

    /// What a PU of `cluster` can reach. The rest of the NIC has come as far as `now`.
    pub fn view<'v>(
        &'v mut self,
        scratch: &'v mut Scratch,
        shared: &'v mut Shared,
        cluster: usize,
        now: Cycle,
    ) -> View<'v> {
        let (nic, code_size) = (self.nic, self.kernel.code_size);
        let (l1, l2, lines) = (&mut self.l1[cluster], &mut self.l2, &mut self.lines[cluster]);
        View { nic, scratch, l1, l2, lines, shared, cluster, code_size, now }
    }

    fn set_up(&mut self) -> Result<(), String> {
        let (kernel, mut scratch) = (Rc::clone(&self.kernel), Scratch::new());
        let mut core = self.call(kernel.setup, &mut scratch, 0, 0);
        let mut shared = Shared::new(self.nic);
        let mut memory = self.view(&mut scratch, &mut shared, 0, Cycle::MAX);
        match core.run(&kernel.program, &mut memory, SETUP_CYCLES) {
            Stop::OutsideProgram if core.pc == RETURN => Ok(()),
            Stop::Deadline => Err(format!("has not returned after {SETUP_CYCLES} cycles")),
            Stop::Call => Err("starts IO, which only `kernel` may".into()),
            Stop::Forbidden(_, address) => {
                Err(format!("touches {address:#x}, which is not its own"))
            }
            _ => Err(format!("meets an illegal instruction at {:#x}", core.pc)),
        }
    }

    /// The IOMMU's check.
    pub fn may_reach_host(&self, address: u32, len: u32) -> bool {
        let (start, ranges) = (u64::from(address), &self.tenant.host_pages);
        let mut pages = start / PAGE..(start + u64::from(len)).div_ceil(PAGE);
        pages.all(|page| ranges.iter().any(|[first, last]| (*first..=*last).contains(&page)))
    }

    /// Moves bytes between `buffer` and host memory.
    pub fn access_host(&mut self, access: Access, address: u32, mut buffer: &mut [u8]) {
        let mut address = u64::from(address);
        while !buffer.is_empty() {
            let number = address / PAGE;
            let page = self.host.entry(number).or_insert_with(|| fresh_page(number));
            let page = &mut page[(address % PAGE) as usize..];
            let len = page.len().min(buffer.len());
            match access {
                Access::Read => buffer[..len].copy_from_slice(&page[..len]),
                _ => page[..len].copy_from_slice(&buffer[..len]),
            }
            (address, buffer) = (address + len as u64, &mut buffer[len..]);
        }
    }

    pub fn dump(mut self, folder: &Path, index: usize) -> Result<(), Error> {
        let create = |kind: &str| Output::create(&folder.join(format!("{index}.{kind}")));
        let (mut l1, mut l2, mut host) = (create("l1")?, create("l2")?, create("host")?);
        l1.write(&self.l1.concat());
        l2.write(&self.l2[self.kernel.size..]);
        for number in self.tenant.host_pages.iter().flat_map(|[first, last]| *first..=*last) {
            host.write(&self.host.get(&number).cloned().unwrap_or_else(|| fresh_page(number)));
        }
        [l1, l2, host].into_iter().chain(self.sent.take()).try_for_each(Output::close)
    }
}

fn fresh_page(number: u64) -> Vec<u8> {
    (number * PAGE..(number + 1) * PAGE).map(|address| (address % HOST_PATTERN) as u8).collect()
}
