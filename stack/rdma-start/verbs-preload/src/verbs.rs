//! Stand-ins for the control-plane verbs.
//!
//! Each of them takes at most six integers or pointers, and returns at most one. Both architectures
//! pass those in registers, so one signature serves for all.

use std::ffi::{c_int, c_void};

use offpath_verbs_cache::trace::Record;
use offpath_verbs_cache::{Session, digest};

use crate::real::{LIBIBVERBS, LIBRDMACM, Symbol, errno, set_errno};
use crate::trace::Stopwatch;
use crate::{call, devices, session};

type Word = *mut c_void;
type Arguments = [Word; 6];

/// The bytes of `struct ibv_device_attr` before its padding, and of the first `ibv_port_attr`.
const DEVICE_ATTRIBUTES: usize = 228;
const PORT_ATTRIBUTES: usize = 47;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// Returns null if it fails.
    Makes,
    /// Returns an `int` that is not zero if it fails.
    Acts,
    /// Returns nothing, or a count, or fails in the normal course of things.
    Tries,
    /// Like `Acts`, and fills this argument with so many bytes.
    Queries(usize, usize),
    /// Like `Makes`. These two depend on the choice of providers.
    Lists,
    Opens,
}

impl Kind {
    fn has_failed(self, result: Word) -> bool {
        match self {
            Self::Makes | Self::Lists | Self::Opens => result.is_null(),
            Self::Acts | Self::Queries(..) => result.addr() as c_int != 0,
            Self::Tries => false,
        }
    }

    /// What a verb returns when this rdma-core lacks it.
    fn failure(self) -> Word {
        let is_pointer = matches!(self, Self::Makes | Self::Lists | Self::Opens);
        std::ptr::without_provenance_mut(if is_pointer { 0 } else { usize::MAX })
    }
}

fn times_cached() -> usize {
    call::with(|call| call.record.cached.len()).unwrap_or(0)
}

/// Runs a verb with the cache, and again without it if the cache may be why it has failed. Returns
/// its result and `errno`.
///
/// # Safety
/// `original` is a verb of this `kind`, and the arguments keep its contract.
unsafe fn attempt(kind: Kind, original: Word, [a, b, c, d, e, f]: Arguments) -> (Word, c_int) {
    type Verb = unsafe extern "C-unwind" fn(Word, Word, Word, Word, Word, Word) -> Word;
    // SAFETY: see this module's description.
    let Some(verb) = (unsafe { std::mem::transmute::<Word, Option<Verb>>(original) }) else {
        return (kind.failure(), libc::ENOSYS);
    };
    let (before, earlier_errno) = (times_cached(), errno());
    let run = || {
        set_errno(earlier_errno);
        // SAFETY: by this function's contract. A verb that has failed has made nothing.
        (unsafe { verb(a, b, c, d, e, f) }, errno())
    };
    if kind == Kind::Lists {
        devices::load_providers();
    }
    let outcome = run();
    let is_suspect = kind.has_failed(outcome.0) && (kind == Kind::Opens || times_cached() > before);
    if is_suspect && session::abandon() { run() } else { outcome }
}

/// Holds nothing with a destructor while the verb runs, as its thread may be cancelled there.
///
/// # Safety
/// As for [`attempt`].
unsafe fn enter(name: &str, kind: Kind, original: &Symbol, arguments: Arguments) -> Word {
    let original = original.address();
    let is_outermost = call::begin();
    let stopwatch = is_outermost.then(Stopwatch::start).flatten();
    // SAFETY: by this function's contract.
    let (result, error) = unsafe { attempt(kind, original, arguments) };
    let ok = !kind.has_failed(result);
    // SAFETY: the verb has succeeded, so it has returned a list, or filled its argument.
    let value = unsafe {
        match kind {
            Kind::Lists if ok => Some(devices::examine(result.cast())),
            Kind::Queries(at, len) if ok && stopwatch.is_some() => {
                Some(digest(std::slice::from_raw_parts(arguments[at].cast(), len)))
            }
            _ => None,
        }
    };
    if is_outermost {
        let record = call::end().record;
        session::if_open(Session::save);
        if let Some(stopwatch) = stopwatch {
            stopwatch.report(name, Record { ok, value, ..record });
        }
    }
    set_errno(error);
    result
}

macro_rules! verbs {
    ($library:ident: $($kind:expr => $($name:ident)*;)*) => {$($(
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name(
            a: Word, b: Word, c: Word, d: Word, e: Word, f: Word,
        ) -> Word {
            static ORIGINAL: Symbol = Symbol::new(Some($library), concat!(stringify!($name), "\0"));
            // SAFETY: the table gives its kind, and the caller keeps its contract.
            unsafe { enter(stringify!($name), $kind, &ORIGINAL, [a, b, c, d, e, f]) }
        }
    )*)*};
}

verbs! {
    LIBIBVERBS:
    Kind::Lists => ibv_get_device_list;
    Kind::Opens => ibv_open_device;
    Kind::Queries(1, DEVICE_ATTRIBUTES) => ibv_query_device;
    Kind::Queries(2, PORT_ATTRIBUTES) => ibv_query_port;
    Kind::Makes => ibv_alloc_pd ibv_reg_mr ibv_reg_mr_iova ibv_reg_mr_iova2 ibv_reg_dmabuf_mr
        ibv_create_comp_channel ibv_create_cq ibv_create_srq ibv_create_qp ibv_create_ah;
    Kind::Acts => ibv_query_gid _ibv_query_gid_ex ibv_query_pkey ibv_query_qp ibv_query_srq
        ibv_modify_qp ibv_modify_srq ibv_resize_cq ibv_rereg_mr ibv_destroy_ah ibv_destroy_qp
        ibv_destroy_srq ibv_destroy_cq ibv_destroy_comp_channel ibv_dereg_mr ibv_dealloc_pd
        ibv_close_device;
    Kind::Tries => ibv_get_device_guid ibv_read_sysfs_file;
}

verbs! {
    LIBRDMACM:
    Kind::Makes => rdma_create_event_channel rdma_get_devices;
    Kind::Acts => rdma_create_id rdma_create_ep rdma_bind_addr rdma_listen rdma_resolve_addr
        rdma_resolve_route rdma_create_qp rdma_create_qp_ex rdma_init_qp_attr rdma_connect
        rdma_establish rdma_accept rdma_reject rdma_get_cm_event rdma_disconnect rdma_destroy_id;
    Kind::Tries => rdma_destroy_qp rdma_destroy_ep rdma_destroy_event_channel;
}

/// What takes the place of `ibv_create_qp` on mlx5, and so goes by that name.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn mlx5dv_create_qp(context: Word, plain: Word, own: Word) -> Word {
    static ORIGINAL: Symbol = Symbol::new(Some(c"libmlx5.so.1"), "mlx5dv_create_qp\0");
    // SAFETY: the caller keeps its contract, and it ignores further arguments.
    unsafe { enter("ibv_create_qp", Kind::Makes, &ORIGINAL, [context, plain, own, own, own, own]) }
}
