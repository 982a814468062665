//! The part of rdma-core's stable ABI that we use. A test compares it with the real headers.

use std::ffi::{c_int, c_void};

/// Declares C structures, each field with its name in C. Those marked `..` go on in C, and are only
/// ever read through a pointer from the library.
macro_rules! structures {
    ($(
        $(#[$meta:meta])*
        $name:ident = $c_name:literal $(..$open:tt)? { $($field:ident: $type:ty $(= $c_field:literal)?,)* }
    )*) => {
        $(
            $(#[$meta])*
            #[derive(Clone, Copy, Debug)]
            #[repr(C)]
            pub struct $name { $(pub(crate) $field: $type,)* }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: every field is a number, a pointer or an optional function.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        /// Expressions in C, and the values that these declarations give them.
        #[cfg(test)]
        fn layouts() -> Vec<(String, usize)> {
            let mut facts = Vec::new();
            $(
                if stringify!($($open)?).is_empty() {
                    facts.push((format!("sizeof(struct {})", $c_name), size_of::<$name>()));
                }
                $(
                    let field = [$($c_field,)? stringify!($field)][0];
                    if !field.starts_with('_') {
                        let offset = std::mem::offset_of!($name, $field);
                        facts.push((format!("offsetof(struct {}, {field})", $c_name), offset));
                        let size = format!("sizeof(((struct {} *)0)->{field})", $c_name);
                        facts.push((size, size_of::<$type>()));
                    }
                )*
            )*
            facts
        }
    };
}

macro_rules! constants {
    ($($name:ident = $value:expr,)*) => {
        $(pub const $name: u32 = $value;)*

        #[cfg(test)]
        const CONSTANTS: &[(&str, u32)] = &[$((stringify!($name), $name)),*];
    };
}

/// The size of glibc's `pthread_mutex_t`.
const MUTEX_WORDS: usize = size_of::<libc::pthread_mutex_t>() / 8;

pub type Opaque = *mut c_void;
type Post<Queue, Request> =
    Option<unsafe extern "C" fn(*mut Queue, *mut Request, *mut *mut Request) -> c_int>;
type Make<Wanted> = Option<unsafe extern "C" fn(*mut Context, *mut Wanted) -> Opaque>;

structures! {
    Context = "ibv_context" .._ {
        device: Opaque,
        _before_poll: [usize; 11],
        poll_cq: Option<unsafe extern "C" fn(Opaque, c_int, *mut Wc) -> c_int> = "ops.poll_cq",
        req_notify_cq: Option<unsafe extern "C" fn(Opaque, c_int) -> c_int> = "ops.req_notify_cq",
        _before_receive: [usize; 7],
        post_srq_recv: Post<c_void, RecvWr> = "ops.post_srq_recv",
        _before_send: [usize; 4],
        post_send: Post<Qp, SendWr> = "ops.post_send",
        post_recv: Post<Qp, RecvWr> = "ops.post_recv",
        _after_receive: [usize; 5],
        cmd_fd: c_int,
        async_fd: c_int,
        _vectors_and_lock: [u64; MUTEX_WORDS + 1],
        abi_compat: usize,
    }
    /// The verbs of later versions, which lie before the context.
    Extensions = "verbs_context" .._ {
        _before_domain: [usize; 14],
        alloc_parent_domain: Make<ParentDomainInitAttr>,
        _before_queue: [usize; 10],
        create_cq_ex: Make<CqInitAttrEx>,
        _before_size: [usize; 13],
        sz: usize,
    }
    ParentDomainInitAttr = "ibv_parent_domain_init_attr" {
        pd: Opaque,
        td: Opaque,
        comp_mask: u32,
        alloc: Option<unsafe extern "C" fn(Opaque, Opaque, usize, usize, u64) -> Opaque>,
        free: Option<unsafe extern "C" fn(Opaque, Opaque, Opaque, u64)>,
        pd_context: Opaque,
    }
    CqInitAttrEx = "ibv_cq_init_attr_ex" {
        cqe: u32,
        cq_context: Opaque,
        channel: *mut CompChannel,
        comp_vector: u32,
        wc_flags: u64,
        comp_mask: u32,
        flags: u32,
        parent_domain: Opaque,
    }
    DeviceAttr = "ibv_device_attr" {
        _identity: [u64; 12],
        _vendor: [u32; 3],
        max_qp: c_int,
        _queue_pairs: [c_int; 5],
        max_cqe: c_int,
        _others: [c_int; 20],
        max_srq_wr: c_int,
        _rest: [c_int; 2],
    }
    PortAttr = "ibv_port_attr" .._ {
        state: u32,
        max_mtu: u32,
        active_mtu: u32,
        // We pass this one in, so it has room for all that a later version may write.
        _rest: [u32; 61],
    }
    Pd = "ibv_pd" .._ { context: *mut Context, }
    AsyncEvent = "ibv_async_event" { element: Opaque, event_type: u32, }
    Mr = "ibv_mr" {
        context: Opaque, pd: Opaque, addr: Opaque, length: usize, handle: u32, lkey: u32, rkey: u32,
    }
    CompChannel = "ibv_comp_channel" .._ { context: Opaque, fd: c_int, }
    Qp = "ibv_qp" .._ { _owners: [usize; 6], handle: u32, qp_num: u32, }
    SrqInitAttr = "ibv_srq_init_attr" {
        srq_context: Opaque,
        max_wr: u32 = "attr.max_wr",
        max_sge: u32 = "attr.max_sge",
        srq_limit: u32 = "attr.srq_limit",
    }
    QpInitAttr = "ibv_qp_init_attr" {
        qp_context: Opaque,
        send_cq: Opaque,
        recv_cq: Opaque,
        srq: Opaque,
        max_send_wr: u32 = "cap.max_send_wr",
        max_recv_wr: u32 = "cap.max_recv_wr",
        max_send_sge: u32 = "cap.max_send_sge",
        max_recv_sge: u32 = "cap.max_recv_sge",
        max_inline_data: u32 = "cap.max_inline_data",
        qp_type: u32,
        sq_sig_all: c_int,
    }
    QpInitAttrEx = "ibv_qp_init_attr_ex" {
        _plain: [u32; 15],
        comp_mask: u32,
        pd: Opaque,
        _rest: [u64; 8],
    }
    Mlx5QpInitAttr = "mlx5dv_qp_init_attr" { comp_mask: u64, create_flags: u32, _rest: [u64; 3], }
    Mlx5Pd = "mlx5dv_pd" { pdn: u32, comp_mask: u64, }
    Mlx5Objects = "mlx5dv_obj" .._ {
        _others: [usize; 12],
        pd: Opaque = "pd.in",
        found: *mut Mlx5Pd = "pd.out",
    }
    QpAttr = "ibv_qp_attr" {
        qp_state: u32,
        cur_qp_state: u32,
        path_mtu: u32,
        _numbers: [u32; 11],
        _addresses: [u64; 8],
        _keys_and_depths: [u8; 8],
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        _alternate: [u8; 2],
        rate_limit: u32,
    }
    /// A range of registered memory. The NIC checks it, so any value is sound.
    Sge = "ibv_sge" { addr: u64, length: u32, lkey: u32, }
    SendWr = "ibv_send_wr" {
        wr_id: u64,
        next: *mut SendWr,
        sg_list: *const Sge,
        num_sge: c_int,
        opcode: u32,
        send_flags: u32,
        imm_data: u32,
        remote_addr: u64 = "wr.rdma.remote_addr",
        rkey: u32 = "wr.rdma.rkey",
        _rest: [u64; 9],
    }
    RecvWr = "ibv_recv_wr" { wr_id: u64, next: *mut RecvWr, sg_list: *const Sge, num_sge: c_int, }
    Wc = "ibv_wc" {
        wr_id: u64,
        status: u32,
        opcode: u32,
        vendor_err: u32,
        byte_len: u32,
        imm_data: u32,
        qp_num: u32,
        _rest: [u32; 4],
    }
    EventChannel = "rdma_event_channel" { fd: c_int, }
    ConnParam = "rdma_conn_param" {
        private_data: *const u8,
        private_data_len: u8,
        responder_resources: u8,
        initiator_depth: u8,
        flow_control: u8,
        retry_count: u8,
        rnr_retry_count: u8,
        srq: u8,
        qp_num: u32,
    }
    CmEvent = "rdma_cm_event" .._ {
        id: Opaque, listen_id: Opaque, event: u32, status: c_int, conn: ConnParam = "param.conn",
    }
}

constants! {
    IBV_ACCESS_LOCAL_WRITE = 1,
    IBV_ACCESS_REMOTE_WRITE = 2,
    IBV_ACCESS_REMOTE_READ = 4,
    IBV_CQ_INIT_ATTR_MASK_PD = 2,
    IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS = 1,
    IBV_WC_STANDARD_FLAGS = 0x7f,
    IBV_QPT_RC = 2,
    IBV_QP_INIT_ATTR_PD = 1,
    IBV_QPS_INIT = 1,
    IBV_QPS_RTR = 2,
    IBV_QPS_RTS = 3,
    IBV_QPS_ERR = 6,
    IBV_QP_STATE = 1,
    IBV_QP_ACCESS_FLAGS = 8,
    IBV_QP_PKEY_INDEX = 16,
    IBV_QP_PORT = 32,
    IBV_MTU_256 = 1,
    IBV_WR_RDMA_WRITE = 0,
    IBV_WR_SEND_WITH_IMM = 3,
    IBV_WR_RDMA_READ = 4,
    IBV_SEND_SIGNALED = 2,
    IBV_SEND_INLINE = 8,
    IBV_WC_SUCCESS = 0,
    IBV_EVENT_CQ_ERR = 0,
    IBV_EVENT_QP_FATAL = 1,
    IBV_EVENT_QP_REQ_ERR = 2,
    IBV_EVENT_QP_ACCESS_ERR = 3,
    IBV_EVENT_DEVICE_FATAL = 8,
    IBV_EVENT_SRQ_ERR = 14,
    IBV_EVENT_QP_LAST_WQE_REACHED = 16,
    MLX5DV_OBJ_PD = 64,
    MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS = 1,
    MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE = 8,
    RDMA_MAX_RESP_RES = 0xff,
    RDMA_PS_TCP = 0x106,
    RDMA_CM_EVENT_ADDR_RESOLVED = 0,
    RDMA_CM_EVENT_ROUTE_RESOLVED = 2,
    RDMA_CM_EVENT_CONNECT_REQUEST = 4,
    RDMA_CM_EVENT_CONNECT_RESPONSE = 5,
    RDMA_CM_EVENT_ESTABLISHED = 9,
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::process::{Command, Stdio};

    #[test]
    fn the_declarations_agree_with_rdma_core_s_headers() {
        let constants = super::CONSTANTS.iter().map(|(name, it)| (name.to_string(), *it as usize));
        let mut source =
            String::from("#include <rdma/rdma_cma.h>\n#include <infiniband/mlx5dv.h>\n");
        let context =
            ("offsetof(struct verbs_context, context)".into(), size_of::<super::Extensions>());
        for (expression, value) in super::layouts().into_iter().chain(constants).chain([context]) {
            source += &format!("_Static_assert({expression} == {value}, \"{expression}\");\n");
        }
        let mut compiler = Command::new("cc");
        compiler.args(["-fsyntax-only", "-xc", "-"]).stdin(Stdio::piped());
        let mut compiler = compiler.spawn().unwrap();
        compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
        assert!(compiler.wait().unwrap().success(), "they differ, or librdmacm-dev is missing");
    }
}
