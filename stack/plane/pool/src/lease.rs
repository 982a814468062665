//! Until when an instance may stay silent. It writes that into the pool before it runs a handler,
//! since it can tell nobody once the handler blocks.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use offpath_os::clock::Nanos;
use offpath_wire::{InstanceId, Layout};

use crate::Pool;

pub struct Lease<'a>(&'a [AtomicU64]);

impl Lease<'_> {
    /// No two instances of a pool may have the same.
    #[inline]
    pub fn slot_of(instance: InstanceId) -> usize {
        instance as usize % Layout::INSTANCES
    }

    /// The latest deadline of its handlers, or `None` if it runs none.
    pub fn end(&self) -> Option<Nanos> {
        Some(self.0[0].load(Relaxed)).filter(|end| *end != 0)
    }

    #[inline]
    pub fn set_end(&self, end: Option<Nanos>) {
        self.0[0].store(end.unwrap_or(0), Relaxed);
    }

    /// Which of its function's processes the instance is in.
    pub fn replica(&self) -> u32 {
        self.0[1].load(Relaxed) as u32
    }

    pub fn set_replica(&self, replica: u32) {
        self.0[1].store(replica.into(), Relaxed);
    }
}

impl Pool {
    #[inline]
    pub fn lease(&self, instance: InstanceId) -> Lease<'_> {
        Lease(&self.0.mapping[(1 + Lease::slot_of(instance)) * Layout::LINE_WORDS..][..2])
    }
}
