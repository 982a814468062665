//! Alias keys, by which one function of an mlx5 card reaches memory that another has registered:
//! here a BlueField's RDMA device, and its host's.
//!
//! The host wraps its registration in an indirect key, and allows whoever knows a secret to use
//! that. The DPU then makes an alias of it in its own protection domain. The commands, their order
//! and their fields are those that UCX uses for its exported keys.

use std::ffi::c_void;
use std::io;
use std::sync::Arc;

use offpath_os::shm::Mapping;
use serde::{Deserialize, Serialize};

use crate::library::Owned;
use crate::mlx5::{Field, Mailbox, Mlx5};
use crate::{Access, Device, Foreign, Registered, Sge};

const QUERY_HCA_CAP: u64 = 0x100;
const CREATE_MKEY: u64 = 0x200;
const CREATE_GENERAL_OBJECT: u64 = 0xa00;
const ALLOW_OTHER_VHCA_ACCESS: u64 = 0xb16;
const MKEY: u64 = 0xff01;
/// The bits of a command's or an answer's header.
const HEAD: usize = 0x80;
/// What each entry of an indirect key covers.
const ENTRY_BYTES: u64 = 1 << 31;

/// What a DPU needs to reach some of its host's memory, and as secret as that is.
#[derive(Clone, Serialize, Deserialize)]
pub struct Alias {
    function: u64,
    key_index: u64,
    secret: [u8; 32],
    address: u64,
    len: u64,
}

/// Keeps an [`Alias`] good. Fields drop in order.
pub struct Exported {
    _key: Owned<c_void>,
    _region: Registered,
}

fn mlx5(device: &Device) -> io::Result<&Mlx5> {
    let not_mlx5 = || {
        let name = &device.port().device;
        io::Error::other(format!(
            "{name} is no mlx5 device; put the fabric on the BlueField's port"
        ))
    };
    device.mlx5.as_ref().ok_or_else(not_mlx5)
}

fn capabilities(card: &Mlx5, page: u64) -> io::Result<Mailbox> {
    let current = Mailbox::command(QUERY_HCA_CAP, HEAD).with((0x30, 16), page << 1 | 1);
    card.ask("read the firmware's capabilities", current, HEAD + 0x8000)
}

/// Fails, with cause and cure, unless the device's firmware has alias keys.
pub fn check(device: &Device) -> io::Result<()> {
    const LOCAL_KEY_TO_REMOTE_KEY: Field = (HEAD + 0xf7, 1);
    const KEYS_MAY_BE_SHARED: Field = (HEAD + 0x13d, 1);
    let offered = capabilities(mlx5(device)?, 0x20);
    let cause = match offered {
        Ok(it) if it.get(LOCAL_KEY_TO_REMOTE_KEY) & it.get(KEYS_MAY_BE_SHARED) == 1 => {
            return Ok(());
        }
        Ok(_) => "its firmware has no alias keys".into(),
        Err(error) => error.to_string(),
    };
    Err(io::Error::other(format!("on {}, {cause}; update its firmware", device.port().device)))
}

/// An indirect key to the same bytes at the same addresses. The firmware shares no other kind.
fn indirect_key(domain: u64, region: Sge, len: u64) -> Mailbox {
    const FIXED_SIZE_ENTRIES: u64 = 3;
    const ENTRIES: usize = 0x880;
    let start = region.addr / ENTRY_BYTES * ENTRY_BYTES;
    let len = (region.addr - start + len).next_multiple_of(8);
    // The firmware's check of the range wants a page to spare.
    let entries = (len + rustix::param::page_size() as u64).div_ceil(ENTRY_BYTES);
    let command = Mailbox::command(CREATE_MKEY, ENTRIES + entries as usize * 0x80)
        .with((HEAD + 0x12, 4), 0b1111) // remote and local, write and read
        .with((HEAD + 0x16, 2), FIXED_SIZE_ENTRIES)
        .with((HEAD + 0x20, 24), 0xff_ffff) // for any queue pair
        .with((HEAD + 0x68, 24), domain)
        .with((HEAD + 0x80, 64), start)
        .with((HEAD + 0xc0, 64), len)
        .with((HEAD + 0x1a0, 32), entries)
        .with((HEAD + 0x1db, 5), ENTRY_BYTES.ilog2().into())
        .with((0x300, 32), entries);
    (0..entries).fold(command, |command, number| {
        let entry = ENTRIES + number as usize * 0x80;
        command
            .with((entry + 0x20, 32), region.lkey.into())
            .with((entry + 0x40, 64), start + number * ENTRY_BYTES)
    })
}

/// On a host, opens the first `len` bytes of `mapping` to its DPU.
pub fn export(device: &Arc<Device>, mapping: Mapping, len: usize) -> io::Result<(Exported, Alias)> {
    let card = mlx5(device)?;
    // No peer is told a key to it, and no queue pair of this protection domain would honour one.
    let region = Registered::new(device, mapping, len, Access::Remote)?;
    let (whole, len) = (region.range(0, 0), len as u64);
    let command = indirect_key(card.domain_number()?, whole, len);
    // SAFETY: the key drops before the region, which keeps the device.
    let (key, made) = unsafe { card.create("make an indirect key", command, HEAD)? };
    let (key_index, secret) = (made.get((0x48, 24)), offpath_os::random());
    let allow = Mailbox::command(ALLOW_OTHER_VHCA_ACCESS, 0x200)
        .with((0x90, 16), MKEY)
        .with((0xa0, 32), key_index)
        .with_bytes(0x100, &secret);
    card.ask("share a key with the DPU", allow, HEAD)?;
    let function = capabilities(card, 0)?.get((HEAD + 0x30, 16));
    let alias = Alias { function, key_index, secret, address: whole.addr, len };
    Ok((Exported { _key: key, _region: region }, alias))
}

/// On a DPU, takes up what its host exported, which must be at least `needed` bytes.
pub fn import(device: &Arc<Device>, alias: &Alias, needed: usize) -> io::Result<Foreign> {
    crate::check_exported(alias.len as usize, needed)?;
    let card = mlx5(device)?;
    let command = Mailbox::command(CREATE_GENERAL_OBJECT, HEAD + 0x200)
        .with((0x30, 16), MKEY)
        .with((0x60, 1), 1) // an alias
        .with((HEAD, 16), alias.function)
        .with((HEAD + 0x20, 32), alias.key_index)
        .with_bytes(HEAD + 0x80, &alias.secret)
        .with((HEAD + 0x180, 32), card.domain_number()?);
    let what = "make an alias of the host's key (both must be on one BlueField)";
    // SAFETY: the tuple below drops the key before the device.
    let (key, made) = unsafe { card.create(what, command, HEAD + 0x200)? };
    if let status @ 1.. = made.get((HEAD + 0x1d, 3)) {
        return Err(io::Error::other(format!("the alias of the host's key has status {status}")));
    }
    let local_key = (made.get((0x40, 32)) << 8) as u32;
    Ok(Foreign::new(alias.address, local_key, (key, device.clone())))
}
