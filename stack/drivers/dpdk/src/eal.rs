//! Starts DPDK's environment, and shares its time with the thread that handles its interrupts.

use std::cell::Cell;
use std::io;
use std::rc::Rc;

use offpath_os::clock::{self, MILLISECOND, Nanos};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::device::Device;
use crate::shim::Shim;

/// Enough for DPDK itself, and for the buffers of one core's two ports.
const MEBIBYTES: usize = 24;
const FREE_HUGEPAGES: &str = "/sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages";
/// A memif's handshake takes a dozen rounds, each of which costs a busy port two context switches.
const ROUND_WHILE_DOWN: Nanos = MILLISECOND;
const ROUND_WHILE_UP: Nanos = 20 * MILLISECOND;

pub struct Eal {
    pub shim: Shim,
    last_round: Cell<Nanos>,
}

fn has_hugepages(mebibytes: usize) -> bool {
    let free = std::fs::read_to_string(FREE_HUGEPAGES).unwrap_or_default();
    free.trim().parse().is_ok_and(|pages: usize| 2 * pages >= mebibytes)
}

fn arguments(devices: &[Device], cpu: usize, cores: usize) -> Vec<String> {
    let mebibytes = MEBIBYTES * (1 + cores);
    let has_nic = devices.iter().any(|device| matches!(device, Device::Mlx5(_)));
    // Allowing a device that is no NIC keeps DPDK from taking every one that it finds on that bus.
    let buses = if has_nic { "-a 0000:00:00.0 -a auxiliary:" } else { "--no-pci" };
    // Neither way makes a file, which would hold its pages after the process has gone.
    let memory = if has_hugepages(mebibytes) { "--in-memory" } else { "--no-huge --no-shconf" };
    let all = format!(
        "offpath --lcores 0@{cpu} {buses} {memory} -m {mebibytes} --iova-mode va --no-telemetry \
         --log-level *:error"
    );
    all.split(' ').map(String::from).collect()
}

impl Eal {
    pub fn start(devices: &[Device], cores: usize) -> io::Result<Rc<Self>> {
        let shim = Shim::load().map_err(|error| devices[0].blame(error))?;
        for device in devices {
            for library in device.libraries() {
                shim.load_library(library).map_err(|error| {
                    let package = library.replace('_', "-");
                    device.blame(io::Error::other(format!(
                        "DPDK's driver {library} is missing ({error}); install it (on Debian and \
                         Ubuntu, librte-{package}*)"
                    )))
                })?;
            }
        }
        // DPDK pins the thread that starts it, but where this one runs is for its user to say.
        let allowed = sched_getaffinity(None)?;
        let cpu = (0..CpuSet::MAX_CPU).find(|cpu| allowed.is_set(*cpu)).unwrap_or(0);
        let started = shim.start(&arguments(devices, cpu, cores));
        sched_setaffinity(None, &allowed)?;
        started.map_err(|error| devices[0].blame(error))?;
        Ok(Rc::new(Self { shim, last_round: Cell::new(0) }))
    }

    /// Called by a memif that has nothing to receive, as is so whenever its peer comes or goes.
    pub fn serve_interrupts(&self, is_up: impl FnOnce() -> bool) {
        let since = clock::now() - self.last_round.get();
        if since >= ROUND_WHILE_UP || (since >= ROUND_WHILE_DOWN && !is_up()) {
            self.shim.serve_interrupts();
            self.last_round.set(clock::now());
        }
    }
}
