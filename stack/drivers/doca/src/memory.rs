//! Memory that a device may reach, here or on the host, and the buffers that name parts of it.

use std::ffi::c_void;
use std::io;
use std::ptr::{self, null, null_mut};
use std::rc::Rc;

use offpath_os::shm::{self, Mapping};

use crate::Device;
use crate::call::{Failure, Owned};
use crate::sys::{self, doca_buf, doca_buf_inventory, doca_mmap};

const LOCAL: u32 = sys::DOCA_ACCESS_FLAG_LOCAL_READ_WRITE;
const OVER_PCI: u32 = LOCAL | sys::DOCA_ACCESS_FLAG_PCI_READ_WRITE;

/// Fields drop in order, and the map must go first.
struct Registration {
    map: Owned<doca_mmap>,
    /// For imported memory, an address of the host's. Never dereferenced.
    base: *mut c_void,
    len: usize,
    device: Device,
    _mapping: Option<Rc<Mapping>>,
}

/// Clones share one registration. It gives the device access, and the processor none.
#[derive(Clone)]
pub struct Memory(Rc<Registration>);

/// Bytes of a [`Memory`].
#[derive(Clone, Copy)]
pub struct Range<'a> {
    memory: &'a Memory,
    offset: usize,
    len: usize,
}

impl Memory {
    fn new(device: &Device, mapping: Rc<Mapping>, len: usize, access: u32) -> io::Result<Self> {
        let base = mapping.pointer(0, len).cast();
        // SAFETY: the map is configured before it starts, and the registration keeps the device
        // and the mapping until the map is destroyed.
        let map = unsafe {
            let map = Owned::new(get!(doca_mmap_create())?, sys::doca_mmap_destroy);
            call!(doca_mmap_add_dev(map.raw(), device.raw()))?;
            call!(doca_mmap_set_memrange(map.raw(), base, len))?;
            call!(doca_mmap_set_permissions(map.raw(), access))?;
            call!(doca_mmap_start(map.raw())).map_err(|failure| {
                let needed = len.div_ceil(1024);
                failure.with_cure(&format!("it must lock {needed} KiB more; raise `ulimit -l`"))
            })?;
            map
        };
        let (device, _mapping) = (device.clone(), Some(mapping));
        Ok(Self(Rc::new(Registration { map, base, len, device, _mapping })))
    }

    /// Registers the first `len` bytes of `mapping` for this machine's use.
    pub fn register(device: &Device, mapping: Mapping, len: usize) -> io::Result<Self> {
        Self::new(device, Rc::new(mapping), len, LOCAL)
    }

    /// Opens the first `len` bytes of `mapping` to the DPU, until the result is dropped. The bytes
    /// returned are for [`import`](Self::import), and as secret as the memory is.
    pub fn export(device: &Device, mapping: Mapping, len: usize) -> io::Result<(Self, Vec<u8>)> {
        // NVIDIA's storage applications add these for memory that the DPU's RNIC is to reach.
        // No peer is given a key to it, and our queue pairs would honour none.
        let by_rdma = sys::DOCA_ACCESS_FLAG_RDMA_READ | sys::DOCA_ACCESS_FLAG_RDMA_WRITE;
        let memory = Self::new(device, Rc::new(mapping), len, OVER_PCI | by_rdma)?;
        let mut bytes = null();
        // SAFETY: the map has started on this device, and owns `bytes` for as long as it lives.
        let export = unsafe {
            let len = get!(doca_mmap_export_pci(memory.raw(), device.raw(), &raw mut bytes))?;
            std::slice::from_raw_parts(bytes.cast::<u8>(), len).to_vec()
        };
        Ok((memory, export))
    }

    /// On a DPU, takes up what its host exported, which must be at least `needed` bytes.
    pub fn import(device: &Device, export: &[u8], needed: usize) -> io::Result<Self> {
        let (bytes, mut base) = (export.as_ptr().cast(), null_mut());
        // SAFETY: DOCA reads `export` only during the call, and returns a map that has started.
        let (len, map) = unsafe {
            let map = get!(doca_mmap_create_from_export(null(), bytes, export.len(), device.raw()))
                .map_err(|failure| {
                    failure.with_cure("host and DPU must use the same BlueField and DOCA version")
                })?;
            let map = Owned::new(map, sys::doca_mmap_destroy);
            (get!(doca_mmap_get_memrange(map.raw(), &raw mut base))?, map)
        };
        offpath_verbs::check_exported(len, needed)?;
        Ok(Self(Rc::new(Registration { map, base, len, device: device.clone(), _mapping: None })))
    }

    /// Of its first byte, on the machine that has it.
    pub(crate) fn address(&self) -> u64 {
        self.0.base.addr() as u64
    }

    pub(crate) fn raw(&self) -> *mut doca_mmap {
        self.0.map.raw()
    }

    /// # Panics
    /// If the range is not inside the memory.
    #[inline]
    pub fn range(&self, offset: u64, len: usize) -> Range<'_> {
        let offset = offset as usize;
        assert!(offset <= self.0.len && len <= self.0.len - offset, "range outside DOCA memory");
        Range { memory: self, offset, len }
    }
}

/// Numbered slots of `N` bytes that both processor and device may use. They are only ever copied,
/// so touching one that the device has spoils nothing but its contents.
pub(crate) struct Slots<const N: usize> {
    mapping: Rc<Mapping>,
    count: usize,
}

impl<const N: usize> Slots<N> {
    pub fn new(count: usize) -> io::Result<Self> {
        let mapping = Mapping::new(shm::create("offpath-doca", count * N)?, count * N)?;
        Ok(Self { mapping: Rc::new(mapping), count })
    }

    /// With `over_pci`, the other side of the PCI bus may be let at them.
    pub fn register(&self, device: &Device, over_pci: bool) -> io::Result<Memory> {
        let access = if over_pci { OVER_PCI } else { LOCAL };
        Memory::new(device, self.mapping.clone(), self.count * N, access)
    }

    /// The first `len` bytes of a slot, in the memory that `register` returned.
    pub fn range(memory: &Memory, slot: usize, len: usize) -> Range<'_> {
        memory.range((slot * N) as u64, len.min(N))
    }

    pub fn pointer(&self, slot: usize) -> *mut u8 {
        self.mapping.pointer(slot * N, N)
    }

    pub fn write(&self, slot: usize, bytes: &[u8]) {
        // SAFETY: `pointer` is good for `N` bytes, and no reference points into the mapping.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), self.pointer(slot), bytes.len().min(N)) }
    }

    pub fn read(&self, slot: usize, bytes: &mut [u8]) {
        let len = bytes.len().min(N);
        // SAFETY: as in `write`.
        unsafe { ptr::copy_nonoverlapping(self.pointer(slot), bytes.as_mut_ptr(), len) }
    }
}

/// A stock of DOCA's buffer objects, for the tasks of one device.
pub(crate) struct Inventory {
    stock: Rc<Owned<doca_buf_inventory>>,
    device: Device,
}

/// A range, as DOCA names it. Whoever submits a task keeps it until the callback.
pub(crate) struct Buffer {
    raw: *mut doca_buf,
    _memory: Memory,
    _stock: Rc<Owned<doca_buf_inventory>>,
}

impl Inventory {
    pub fn new(device: &Device, buffers: usize) -> Result<Self, Failure> {
        // SAFETY: the second call gets the inventory that the first one made.
        unsafe {
            let raw = get!(doca_buf_inventory_create(buffers))?;
            let stock = Rc::new(Owned::new(raw, sys::doca_buf_inventory_destroy));
            call!(doca_buf_inventory_start(raw))?;
            Ok(Self { stock, device: device.clone() })
        }
    }

    /// Bytes for a task to read.
    pub fn full(&self, range: Range) -> Result<Buffer, Failure> {
        self.take(range, range.len)
    }

    /// Room for a task to fill. DOCA appends to a buffer's data, so it must have none.
    pub fn empty(&self, range: Range) -> Result<Buffer, Failure> {
        self.take(range, 0)
    }

    fn take(&self, Range { memory, offset, len }: Range, used: usize) -> Result<Buffer, Failure> {
        // Submitting a task validates nothing.
        assert_eq!(memory.0.device.raw(), self.device.raw(), "memory of another DOCA device");
        let (stock, at) = (self.stock.raw(), memory.0.base.wrapping_byte_add(offset));
        // SAFETY: inventory and map have started, and `Memory::range` checked the range.
        let raw = unsafe {
            get!(doca_buf_inventory_buf_get_by_args(stock, memory.raw(), at, len, at, used))?
        };
        Ok(Buffer { raw, _memory: memory.clone(), _stock: self.stock.clone() })
    }
}

impl Buffer {
    pub fn raw(&self) -> *mut doca_buf {
        self.raw
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: this is the only reference, and its inventory and map are still here.
        let _ = unsafe { call!(doca_buf_dec_refcount(self.raw, null_mut())) };
    }
}
