//! Pools as the CPU sees them, for the fabrics and variants that copy.

use std::io;

use offpath_pool::{Dma, Pool};
use offpath_wire::{Header, Layout, TenantId};

use crate::{Memory, Region, Span};

impl Region {
    /// A region in the engine's own memory, which no function maps.
    pub(crate) fn private(tenant: TenantId, layout: Layout) -> io::Result<Self> {
        let memory = offpath_os::shm::create("offpath-engine", layout.total_bytes() as usize)?;
        Ok(Self { tenant, layout, memory: Memory::Shared(memory) })
    }
}

/// Mapped regions, by tenant.
#[derive(Default)]
pub(crate) struct Regions(Vec<Option<Dma>>);

impl Regions {
    pub fn map(regions: &[Region]) -> io::Result<Self> {
        let mut mapped = Self::default();
        for Region { tenant, layout, memory } in regions {
            let index = usize::from(*tenant);
            mapped.0.resize_with(mapped.0.len().max(index + 1), || None);
            let pool = Pool::open(memory.fd()?.try_clone_to_owned()?, *layout)?;
            mapped.0[index] = Some(Dma::new(pool));
        }
        Ok(mapped)
    }

    pub fn get(&self, tenant: TenantId) -> Option<&Dma> {
        self.0.get(usize::from(tenant))?.as_ref()
    }

    pub fn of(&self, span: Span) -> &Dma {
        self.get(span.region).expect("spans lie in registered regions")
    }

    pub fn of_mut(&mut self, span: Span) -> &mut Dma {
        self.0[usize::from(span.region)].as_mut().expect("spans lie in registered regions")
    }
}

/// Receive queues in software, one for each tenant. The newest buffer goes first: it is still warm.
pub(crate) struct Posted(Vec<Vec<Span>>);

impl Posted {
    pub fn new(regions: &[Region]) -> Self {
        let count = regions.iter().map(|region| usize::from(region.tenant) + 1).max();
        Self(vec![Vec::new(); count.unwrap_or(0)])
    }

    pub fn push(&mut self, span: Span) {
        self.0[usize::from(span.region)].push(span);
    }

    /// A buffer of the destination's tenant, if one has room for the header's length.
    pub fn take_for(&mut self, header: &Header) -> Option<Span> {
        let queue = self.0.get_mut(usize::from(header.destination.tenant))?;
        queue.pop_if(|span| header.len <= span.len)
    }

    /// The same, if the header has a payload.
    pub fn take(&mut self, header: &Header) -> Option<Span> {
        if header.kind.has_payload() { self.take_for(header) } else { None }
    }
}

/// This node's side of every link.
pub(crate) struct Pools {
    pub regions: Regions,
    pub posted: Posted,
}

impl Pools {
    pub fn map(regions: &[Region]) -> io::Result<Self> {
        Ok(Self { regions: Regions::map(regions)?, posted: Posted::new(regions) })
    }
}
