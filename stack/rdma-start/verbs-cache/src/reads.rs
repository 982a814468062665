//! Which reads of procfs and sysfs are kept, and when one is trusted.

use serde::{Deserialize, Serialize};

/// How many processes must have read the same before it is served.
pub const SIGHTINGS: u32 = 3;

/// mlx5 reads it whenever a device is opened, to learn the CPU's model.
const CPUINFO: &str = "/proc/cpuinfo";
const CLASSES: [&str; 3] =
    ["/sys/class/infiniband/", "/sys/class/infiniband_verbs/", "/sys/class/misc/rdma_cm/"];
/// A port's state, GIDs and counters may look constant for days, so watching is not enough: an
/// attribute must also be one that lasts as long as its device.
const ATTRIBUTES: [&str; 11] = [
    "abi_version",
    "board_id",
    "dev",
    "fw_ver",
    "hca_type",
    "hw_rev",
    "local_cpus",
    "modalias",
    "node_guid",
    "node_type",
    "sys_image_guid",
];

pub fn is_cacheable(path: &str) -> bool {
    let is_attribute = path.rsplit_once('/').is_some_and(|(_, name)| ATTRIBUTES.contains(&name));
    let is_device = CLASSES.iter().any(|class| path.starts_with(class)) && !path.contains("..");
    path == CPUINFO || is_attribute && is_device
}

/// A file's bytes, or `None` if there is no such file.
pub type Content = Option<Vec<u8>>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Read {
    Same { content: Content, sightings: u32 },
    Varies,
}

/// The CPUs' clock rates change all the time, and no provider looks at them.
fn lasting(content: &[u8]) -> impl Iterator<Item = &[u8]> {
    content.split(|byte| *byte == b'\n').filter(|line| !line.starts_with(b"cpu MHz"))
}

impl Read {
    pub fn trusted(&self) -> Option<&Content> {
        match self {
            Self::Same { content, sightings } if *sightings >= SIGHTINGS => Some(content),
            _ => None,
        }
    }

    /// Takes in one more reading, which counts if it is its process's first. Says whether that has
    /// changed anything.
    pub(crate) fn observe(&mut self, found: &Content, is_first: bool) -> bool {
        let Self::Same { content, sightings } = self else { return false };
        let is_same = match (&*content, found) {
            (Some(known), Some(found)) => lasting(known).eq(lasting(found)),
            (known, found) => known == found,
        };
        if is_same {
            *sightings += u32::from(is_first);
        } else {
            *self = Self::Varies;
        }
        is_first || !is_same
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_lasts_as_long_as_a_device_is_cacheable() {
        for path in ["/proc/cpuinfo", "/sys/class/infiniband/mlx5_0/device/local_cpus"] {
            assert!(is_cacheable(path), "{path}");
        }
        for name in ["ports/1/state", "ports/1/gids/1", "node_desc", "../../net/eth0/dev"] {
            assert!(!is_cacheable(&format!("/sys/class/infiniband/rxe0/{name}")), "{name}");
        }
        assert!(!is_cacheable("/proc/self/smaps") && !is_cacheable("/home/me/fw_ver"));
    }

    #[test]
    fn a_read_is_trusted_after_enough_processes_and_never_once_it_has_varied() {
        let cpu = |model, rate| Some(format!("model\t: {model}\ncpu MHz\t: {rate}\n").into_bytes());
        let mut read = Read::Same { content: cpu(85, 800), sightings: 0 };
        for rate in 0..SIGHTINGS {
            assert!(!read.observe(&cpu(85, rate), false));
            assert_eq!(read.trusted(), None);
            assert!(read.observe(&cpu(85, rate), true));
        }
        assert_eq!(read.trusted(), Some(&cpu(85, 800)));
        for other in [cpu(42, 800), None] {
            let mut read = read.clone();
            assert!(read.observe(&other, false));
            assert!(!read.observe(&cpu(85, 800), true));
            assert_eq!(read, Read::Varies);
        }
    }
}
