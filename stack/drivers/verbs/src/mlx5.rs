//! What only NVIDIA's NICs have, through upstream's libmlx5.

use std::ffi::{c_int, c_void};
use std::io;
use std::sync::OnceLock;

use crate::library::{self, Owned, done, functions};
use crate::sys::{self, Context, Mlx5Objects, Mlx5Pd, Mlx5QpInitAttr, Opaque, Qp};
use crate::sys::{QpInitAttr, QpInitAttrEx};

functions! {
    Library:
    mlx5dv_is_supported(Opaque) -> bool;
    mlx5dv_init_obj(*mut Mlx5Objects, u64) -> c_int;
    mlx5dv_create_qp(*mut Context, *mut QpInitAttrEx, *mut Mlx5QpInitAttr) -> *mut Qp;
    mlx5dv_devx_general_cmd(*mut Context, *const u8, usize, *mut u8, usize) -> c_int;
    mlx5dv_devx_obj_create(*mut Context, *const u8, usize, *mut u8, usize) -> Opaque;
    mlx5dv_devx_obj_destroy(Opaque) -> c_int;
}

/// A command to the firmware, or its answer.
pub(crate) struct Mailbox(Vec<u8>);

/// The first bit and the width of a field, which is big-endian.
pub(crate) type Field = (usize, usize);

const OPCODE: Field = (0, 16);
const STATUS: Field = (0, 8);
const SYNDROME: Field = (0x20, 32);

impl Mailbox {
    pub fn command(opcode: u64, bits: usize) -> Self {
        Self(vec![0; bits / 8]).with(OPCODE, opcode)
    }

    pub fn with(mut self, (first, width): Field, value: u64) -> Self {
        for (bit, at) in (first..first + width).rev().enumerate() {
            self.0[at / 8] |= u8::from(value >> bit & 1 == 1) << (7 - at % 8);
        }
        self
    }

    pub fn with_bytes(mut self, first: usize, bytes: &[u8]) -> Self {
        self.0[first / 8..][..bytes.len()].copy_from_slice(bytes);
        self
    }

    pub fn get(&self, (first, width): Field) -> u64 {
        let bit = |at: usize| u64::from(self.0[at / 8] >> (7 - at % 8) & 1);
        (first..first + width).fold(0, |value, at| value << 1 | bit(at))
    }

    /// Adds what NVIDIA's support asks for.
    fn explain(&self, error: io::Error) -> io::Error {
        let (status, syndrome) = (self.get(STATUS), self.get(SYNDROME));
        io::Error::other(format!("{error} (status {status:#x}, syndrome {syndrome:#x})"))
    }
}

/// An open mlx5 device and its protection domain. libmlx5 opens each with access to the firmware,
/// where the kernel allows that.
pub(crate) struct Mlx5 {
    library: &'static Library,
    context: Owned<Context>,
    domain: Owned<c_void>,
}

impl Mlx5 {
    /// # Safety
    /// Both outlive the result.
    pub unsafe fn of(context: *mut Context, domain: Opaque) -> Option<Self> {
        static LIBRARY: OnceLock<Option<Library>> = OnceLock::new();
        let load = || library::open(c"libmlx5.so.1").and_then(|()| bind()).ok();
        let library = LIBRARY.get_or_init(load).as_ref()?;
        // SAFETY: the context is open.
        let is_mlx5 = unsafe { (library.mlx5dv_is_supported)((*context).device) };
        let (context, domain) = (Owned::borrowed(context), Owned::borrowed(domain));
        is_mlx5.then_some(Self { library, context, domain })
    }

    /// By default libmlx5 copies a short message from its completion with `memcpy`. It checks no
    /// key, and the address may be a host's or one that a forked child gave. So that is turned off.
    ///
    /// # Safety
    /// As for `ibv_create_qp`.
    pub unsafe fn create_queue_pair(&self, domain: Opaque, plain: &QpInitAttr) -> *mut Qp {
        let mut wanted = QpInitAttrEx::default();
        // SAFETY: the extended attributes begin as the plain ones do, and end those in padding.
        unsafe { (&raw mut wanted).cast::<QpInitAttr>().write(*plain) };
        (wanted.comp_mask, wanted.pd) = (sys::IBV_QP_INIT_ATTR_PD, domain);
        let mut own = Mlx5QpInitAttr {
            comp_mask: sys::MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS.into(),
            create_flags: sys::MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE,
            ..Default::default()
        };
        // SAFETY: by this function's contract.
        unsafe { (self.library.mlx5dv_create_qp)(self.context.raw, &mut wanted, &mut own) }
    }

    /// The firmware's name for the protection domain.
    pub fn domain_number(&self) -> io::Result<u64> {
        let mut found = Mlx5Pd::default();
        let mut asked =
            Mlx5Objects { pd: self.domain.raw, found: &raw mut found, ..Default::default() };
        // SAFETY: it reads and fills only the part for a protection domain.
        let code = unsafe { (self.library.mlx5dv_init_obj)(&mut asked, sys::MLX5DV_OBJ_PD.into()) };
        done("look at a protection domain", code).map(|()| found.pdn.into())
    }

    pub fn ask(&self, what: &str, Mailbox(command): Mailbox, bits: usize) -> io::Result<Mailbox> {
        let (ask, mut answer) = (self.library.mlx5dv_devx_general_cmd, Mailbox(vec![0; bits / 8]));
        let (from, to) = (command.as_ptr(), answer.0.as_mut_ptr());
        // SAFETY: the buffers have these lengths.
        let code = unsafe { ask(self.context.raw, from, command.len(), to, bits / 8) };
        done(what, code).map_err(|error| answer.explain(error))?;
        Ok(answer)
    }

    /// # Safety
    /// The object is dropped before the device.
    pub unsafe fn create(
        &self,
        what: &str,
        Mailbox(command): Mailbox,
        bits: usize,
    ) -> io::Result<(Owned<c_void>, Mailbox)> {
        let (library, mut answer) = (self.library, Mailbox(vec![0; bits / 8]));
        let (from, to) = (command.as_ptr(), answer.0.as_mut_ptr());
        // SAFETY: the buffers have these lengths, and the rest is this function's contract.
        let object = unsafe {
            let create = library.mlx5dv_devx_obj_create;
            let raw = create(self.context.raw, from, command.len(), to, bits / 8);
            Owned::new(what, raw, library.mlx5dv_devx_obj_destroy)
        };
        Ok((object.map_err(|error| answer.explain(error))?, answer))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_are_big_endian_and_may_start_within_a_byte() {
        let mailbox = Mailbox::command(0xb16, 64).with((0x16, 2), 3).with((0x28, 24), 0x010203);
        assert_eq!(mailbox.0, [0x0b, 0x16, 0x03, 0, 0, 1, 2, 3]);
        assert_eq!((mailbox.get((0x28, 24)), mailbox.get((0x04, 8))), (0x010203, 0xb1));
    }
}
