//! Pools as a DOCA device sees them.

use std::io;

use offpath_doca::choice::{Job, Wanted};
use offpath_doca::{Device, Range};
use offpath_os::shm::Mapping;

use crate::{Memory, Region, Span};

/// Opens a device that can do `job` on `regions`.
pub(super) fn open_device(wanted: Wanted, job: Job, regions: &[Region]) -> io::Result<Device> {
    match regions.iter().any(|region| matches!(region.memory, Memory::Exported(_))) {
        true => Device::open(wanted, &[job, Job::Import]),
        false => Device::open(wanted, &[job]),
    }
}

/// By tenant.
pub(super) struct Regions(Vec<Option<offpath_doca::Memory>>);

impl Regions {
    pub fn open(device: &Device, regions: &[Region]) -> io::Result<Self> {
        let mut opened = Vec::new();
        for Region { tenant, layout, memory } in regions {
            let (index, len) = (usize::from(*tenant), layout.total_bytes() as usize);
            opened.resize(opened.len().max(index + 1), None);
            opened[index] = Some(match memory {
                Memory::Exported(export) => offpath_doca::Memory::import(device, export, len)?,
                Memory::Shared(fd) => {
                    offpath_doca::Memory::register(device, Mapping::new(fd, len)?, len)?
                }
            });
        }
        Ok(Self(opened))
    }

    pub fn range(&self, Span { region, offset, len, .. }: Span) -> Range<'_> {
        let memory = self.0[usize::from(region)].as_ref();
        memory.expect("spans lie in registered regions").range(offset, len as usize)
    }
}
