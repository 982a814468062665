//! The on-path mode's moves between host and DPU, by the BlueField's DMA engine.

use std::io;

use offpath_doca::choice::Job;
use offpath_doca::dma::Dma;
use offpath_doca::{Device, Progress, Range};
use offpath_manifest::Network;
use offpath_os::poll::{Event, Interest, Token, Watched};

use super::Export;
use super::import::offered;
use super::moves::{Moves, Way};
use crate::connector::ALARM;
use crate::on_path::Mover;
use crate::{Memory, Region, Setup, Span};
use offpath_os::shm::Mapping;

/// Its poller index, which the fabric that it wraps leaves free.
const COPIES: u32 = ALARM - 3;

/// The host's memory is out of reach, so only a successor that imports it afresh can go on.
fn survive<T>(outcome: io::Result<T>) -> T {
    outcome.unwrap_or_else(|error| panic!("DMA to the host has failed: {error}"))
}

/// Pools as DOCA sees them, by tenant.
struct Regions(Vec<Option<offpath_doca::Memory>>);

impl Regions {
    fn open(device: &Device, regions: &[Region]) -> io::Result<Self> {
        let mut opened = Vec::new();
        for Region { tenant, layout, memory } in regions {
            let (index, len) = (usize::from(*tenant), layout.total_bytes() as usize);
            opened.resize(opened.len().max(index + 1), None);
            opened[index] = Some(match memory {
                Memory::Exported(export) => {
                    let export = Export::decode(export)?;
                    offpath_doca::Memory::import(device, offered(&export.doca)?, len)?
                }
                Memory::Shared(fd) => {
                    offpath_doca::Memory::register(device, Mapping::new(fd, len)?, len)?
                }
            });
        }
        Ok(Self(opened))
    }

    fn range(&self, Span { region, offset, len, .. }: Span) -> Range<'_> {
        let memory = self.0[usize::from(region)].as_ref();
        memory.expect("spans lie in registered regions").range(offset, len as usize)
    }
}

pub(crate) struct DmaMover {
    dma: Dma,
    progress: Watched<Progress>,
    host: Regions,
    mirrors: Regions,
    moves: Moves,
}

impl DmaMover {
    /// Replaces each region of `setup` with its mirror.
    pub fn interpose(network: &Network, setup: &mut Setup) -> io::Result<Self> {
        let device = Device::open(network.dpu_pci.into(), &[Job::Dma, Job::Import])?;
        let host = Regions::open(&device, &setup.regions)?;
        for region in &mut setup.regions {
            *region = Region::private(region.tenant, region.layout)?;
        }
        let token = Token { class: setup.class, index: COPIES };
        let progress = setup.poller.watch(Progress::new()?, token, Interest::Input)?;
        let dma = Dma::start(&device, &progress)?;
        let (mirrors, moves) = (Regions::open(&device, &setup.regions)?, Moves::new(dma.longest()));
        Ok(Self { dma, progress, host, mirrors, moves })
    }

    /// Takes the copies that have finished, and starts those that wait.
    fn advance(&mut self) {
        while let Some((number, outcome)) = self.dma.next() {
            survive(outcome);
            self.moves.on_copied(number);
        }
        let mut has_started = false;
        self.moves.start(|number, way, span| {
            let (host, mirror) = (self.host.range(span), self.mirrors.range(span));
            let (from, to) = if way == Way::FromHost { (host, mirror) } else { (mirror, host) };
            let started = survive(self.dma.copy(from, to, number));
            has_started |= started;
            started
        });
        if has_started {
            self.dma.flush();
        }
    }
}

impl Mover for DmaMover {
    fn fetch(&mut self, span: Span) {
        self.moves.push(Way::FromHost, span);
    }

    fn store(&mut self, span: Span) {
        self.moves.push(Way::ToHost, span);
    }

    fn finished(&mut self) -> usize {
        self.progress.poll();
        self.advance();
        self.moves.take_finished()
    }

    fn arm(&mut self) -> bool {
        self.advance();
        !self.moves.has_finished() && self.progress.arm()
    }

    fn notify(&mut self, event: Event) -> bool {
        event.token.index == COPIES
    }
}
