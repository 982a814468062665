//! Devices, and the representors through which a DPU names its host's.

use std::ffi::{CStr, c_char};
use std::io;
use std::rc::Rc;

use crate::Pci;
use crate::call::{Failure, Owned};
use crate::choice::{Candidate, Job, Wanted, choose};
use crate::sys::{self, doca_dev, doca_dev_rep, doca_devinfo};

/// Clones share one open device.
#[derive(Clone)]
pub struct Device(Rc<Owned<doca_dev>>);

/// The entries of a list that DOCA made. They end with it.
struct List<T>(Owned<*mut T>, usize);

impl<T> List<T> {
    fn entries(&self) -> impl Iterator<Item = *mut T> {
        // SAFETY: DOCA reported this many entries.
        (0..self.1).map(|index| unsafe { *self.0.raw().add(index) })
    }
}

/// The string that `fill` writes, given a buffer and its size, or an empty one.
fn text(fill: impl FnOnce(*mut c_char, u32) -> Result<(), Failure>) -> String {
    // The longest of DOCA's names.
    let mut bytes = [0u8; sys::DOCA_DEVINFO_IFACE_NAME_SIZE as usize];
    let filled = fill(bytes.as_mut_ptr().cast(), bytes.len() as u32).ok();
    let text = filled.and_then(|()| CStr::from_bytes_until_nul(&bytes).ok());
    text.map(|text| text.to_string_lossy().into()).unwrap_or_default()
}

/// # Safety
/// `info` is live.
unsafe fn can(info: *const doca_devinfo, job: Job) -> bool {
    let is_set = |flag: Result<u8, Failure>| flag.is_ok_and(|flag| flag != 0);
    // SAFETY: these only query `info`.
    unsafe {
        match job {
            Job::Export => is_set(get!(doca_mmap_cap_is_export_pci_supported(info))),
            Job::Import => is_set(get!(doca_mmap_cap_is_create_from_export_pci_supported(info))),
            Job::Dma => call!(doca_dma_cap_task_memcpy_is_supported(info)).is_ok(),
            Job::ComchServer => {
                call!(doca_comch_cap_server_is_supported(info)).is_ok()
                    && is_set(get!(doca_devinfo_rep_cap_is_filter_net_supported(info)))
            }
            Job::ComchClient => call!(doca_comch_cap_client_is_supported(info)).is_ok(),
            Job::ComchPolled => call!(doca_comch_producer_cap_is_supported(info))
                .and(call!(doca_comch_consumer_cap_is_supported(info)))
                .is_ok(),
        }
    }
}

/// # Safety
/// `info` is live.
unsafe fn describe(info: *const doca_devinfo, jobs: &[Job]) -> Candidate {
    // SAFETY: these only query `info`, into buffers of at least the sizes that DOCA asks for.
    unsafe {
        Candidate {
            pci: text(|out, _| call!(doca_devinfo_get_pci_addr_str(info, out))),
            name: text(|out, size| call!(doca_devinfo_get_ibdev_name(info, out, size))),
            lacks: jobs.iter().copied().find(|job| !can(info, *job)),
        }
    }
}

impl Device {
    /// Opens the first device that is wanted and can do all of `jobs`.
    pub fn open(wanted: Wanted, jobs: &[Job]) -> io::Result<Self> {
        crate::load()?;
        let mut raw = std::ptr::null_mut();
        // SAFETY: the list outlives every use of its entries, and an open device needs no list.
        unsafe {
            let count = get!(doca_devinfo_create_list(&raw mut raw))
                .map_err(|failure| failure.with_cure("check that mlx5_ib is loaded"))?;
            let list = List(Owned::new(raw, sys::doca_devinfo_destroy_list), count as usize);
            let candidates: Vec<_> = list.entries().map(|info| describe(info, jobs)).collect();
            let index = choose(&candidates, wanted).map_err(io::Error::other)?;
            let device = get!(doca_dev_open(list.entries().nth(index).expect("it was chosen")))
                .map_err(|failure| {
                    failure.with_cure("check this user's access to /dev/infiniband")
                })?;
            Ok(Self(Rc::new(Owned::new(device, sys::doca_dev_close))))
        }
    }

    /// A subfunction has that of the function which it belongs to.
    pub fn address(&self) -> Option<Pci> {
        // SAFETY: the device is open.
        unsafe { describe(self.info(), &[]) }.pci.parse().ok()
    }

    pub(crate) fn raw(&self) -> *mut doca_dev {
        self.0.raw()
    }

    /// Lives as long as the device.
    pub(crate) fn info(&self) -> *const doca_devinfo {
        // SAFETY: the device is open.
        unsafe { sys::doca_dev_as_devinfo(self.raw()) }
    }

    /// Opens the representor of a device of the host. It must be closed before this device is.
    pub(crate) fn representor(&self, wanted: Wanted) -> io::Result<Owned<doca_dev_rep>> {
        let (mut raw, filter) = (std::ptr::null_mut(), sys::DOCA_DEVINFO_REP_FILTER_NET as i32);
        // SAFETY: as in `open`.
        unsafe {
            let count = get!(doca_devinfo_rep_create_list(self.raw(), filter, &raw mut raw))
                .map_err(|failure| failure.with_cure("run the engine as root on the DPU"))?;
            let list = List(Owned::new(raw, sys::doca_devinfo_rep_destroy_list), count as usize);
            // Unasked, a host's processes take its physical function, so its representor is first.
            let mut entries: Vec<_> = list.entries().collect();
            entries.sort_by_key(|info| {
                get!(doca_devinfo_rep_get_pci_func_type(*info)).ok()
                    != Some(sys::DOCA_PCI_FUNC_TYPE_PF)
            });
            let describe = |info: &*mut _| Candidate {
                pci: text(|out, _| call!(doca_devinfo_rep_get_pci_addr_str(*info, out))),
                name: text(|out, size| call!(doca_devinfo_rep_get_iface_name(*info, out, size))),
                ..Candidate::default()
            };
            let index = choose(&entries.iter().map(describe).collect::<Vec<_>>(), wanted)
                .map_err(|why| io::Error::other(format!("among the host's devices, {why}")))?;
            Ok(Owned::new(get!(doca_dev_rep_open(entries[index]))?, sys::doca_dev_rep_close))
        }
    }
}
