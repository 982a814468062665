//! The part of DOCA 3's ABI that we use. `ci/check-doca` compares it with an SDK's headers.
#![allow(non_camel_case_types)]

use std::ffi::{c_char, c_int, c_void};

#[cfg(feature = "sdk")]
#[allow(dead_code, nonstandard_style, clippy::all, clippy::undocumented_unsafe_blocks)]
mod sdk {
    include!(concat!(env!("OUT_DIR"), "/sdk.rs"));
}

#[cfg(feature = "sdk")]
pub use self::sdk::doca_data;

#[cfg(not(feature = "sdk"))]
#[derive(Clone, Copy)]
#[repr(C)]
pub union doca_data {
    pub ptr: *mut c_void,
    pub u64_: u64,
}

const _: () = assert!(size_of::<doca_data>() == 8);

opaque! {
    doca_buf doca_buf_inventory doca_ctx doca_dev doca_dev_rep doca_devinfo doca_devinfo_rep
    doca_log_backend doca_mmap doca_pe doca_task ibv_pd
    doca_dma doca_dma_task_memcpy
    doca_comch_client doca_comch_connection doca_comch_server doca_comch_task_send
    doca_comch_consumer doca_comch_consumer_task_post_recv
    doca_comch_producer doca_comch_producer_task_send
    doca_comch_event_connection_status_changed doca_comch_event_consumer doca_comch_event_msg_recv
}

constants! {
    DOCA_SUCCESS = 0,
    DOCA_ERROR_IN_USE = 3,
    DOCA_ERROR_AGAIN = 5,
    DOCA_ERROR_NO_MEMORY = 7,
    DOCA_ERROR_FULL = 24,
    DOCA_ERROR_IN_PROGRESS = 26,
    DOCA_ACCESS_FLAG_LOCAL_READ_WRITE = 1,
    DOCA_ACCESS_FLAG_RDMA_READ = 2,
    DOCA_ACCESS_FLAG_RDMA_WRITE = 4,
    DOCA_ACCESS_FLAG_PCI_READ_WRITE = 32,
    DOCA_CTX_STATE_IDLE = 0,
    DOCA_CTX_STATE_RUNNING = 2,
    DOCA_CTX_STATE_STOPPING = 3,
    DOCA_DEVINFO_IFACE_NAME_SIZE = 256,
    DOCA_DEVINFO_REP_FILTER_NET = 2,
    DOCA_LOG_LEVEL_WARNING = 40,
    DOCA_PCI_FUNC_TYPE_PF = 0,
    DOCA_PE_EVENT_MODE_PROGRESS_ALL = 1,
    DOCA_TASK_SUBMIT_FLAG_NONE = 0,
}

/// `doca_error_t`.
pub type Code = u32;
type Info = *const doca_devinfo;
type RepInfo = *const doca_devinfo_rep;
type Connection = doca_comch_connection;
type Send = doca_comch_task_send;
type Produce = doca_comch_producer_task_send;
type Consume = doca_comch_consumer_task_post_recv;
type Copy = doca_dma_task_memcpy;
type OnTask<T> = Option<unsafe extern "C" fn(*mut T, doca_data, doca_data)>;
type OnMessage =
    Option<unsafe extern "C" fn(*mut doca_comch_event_msg_recv, *mut u8, u32, *mut Connection)>;
type OnConsumer =
    Option<unsafe extern "C" fn(*mut doca_comch_event_consumer, *mut Connection, u32)>;
type OnConnection = Option<
    unsafe extern "C" fn(*mut doca_comch_event_connection_status_changed, *mut Connection, u8),
>;

functions! {
    "common" {
        doca_version_runtime() -> *const c_char;
        doca_error_get_descr(code: Code) -> *const c_char;
        doca_log_backend_create_with_fd_sdk(fd: c_int, out: *mut *mut doca_log_backend) -> Code;
        doca_log_backend_set_sdk_level(it: *mut doca_log_backend, level: u32) -> Code;

        doca_devinfo_create_list(out: *mut *mut *mut doca_devinfo, count: *mut u32) -> Code;
        doca_devinfo_destroy_list(list: *mut *mut doca_devinfo) -> Code;
        doca_devinfo_get_pci_addr_str(of: Info, out: *mut c_char) -> Code;
        doca_devinfo_get_ibdev_name(of: Info, out: *mut c_char, size: u32) -> Code;
        doca_dev_open(info: *mut doca_devinfo, out: *mut *mut doca_dev) -> Code;
        doca_dev_close(it: *mut doca_dev) -> Code;
        doca_dev_as_devinfo(it: *const doca_dev) -> *mut doca_devinfo;
        doca_rdma_bridge_get_dev_pd(of: *const doca_dev, out: *mut *mut ibv_pd) -> Code;

        doca_devinfo_rep_cap_is_filter_net_supported(of: Info, out: *mut u8) -> Code;
        doca_devinfo_rep_create_list(
            on: *mut doca_dev, filter: c_int, out: *mut *mut *mut doca_devinfo_rep,
            count: *mut u32) -> Code;
        doca_devinfo_rep_destroy_list(list: *mut *mut doca_devinfo_rep) -> Code;
        doca_devinfo_rep_get_pci_addr_str(of: RepInfo, out: *mut c_char) -> Code;
        doca_devinfo_rep_get_iface_name(of: RepInfo, out: *mut c_char, size: u32) -> Code;
        doca_devinfo_rep_get_pci_func_type(of: RepInfo, out: *mut u32) -> Code;
        doca_dev_rep_open(info: *mut doca_devinfo_rep, out: *mut *mut doca_dev_rep) -> Code;
        doca_dev_rep_close(it: *mut doca_dev_rep) -> Code;

        doca_mmap_cap_is_export_pci_supported(of: Info, out: *mut u8) -> Code;
        doca_mmap_cap_is_create_from_export_pci_supported(of: Info, out: *mut u8) -> Code;
        doca_mmap_create(out: *mut *mut doca_mmap) -> Code;
        doca_mmap_destroy(it: *mut doca_mmap) -> Code;
        doca_mmap_add_dev(it: *mut doca_mmap, device: *mut doca_dev) -> Code;
        doca_mmap_set_memrange(it: *mut doca_mmap, start: *mut c_void, len: usize) -> Code;
        doca_mmap_get_memrange(it: *const doca_mmap, out: *mut *mut c_void, len: *mut usize) -> Code;
        doca_mmap_set_permissions(it: *mut doca_mmap, access: u32) -> Code;
        doca_mmap_start(it: *mut doca_mmap) -> Code;
        doca_mmap_export_pci(
            it: *mut doca_mmap, on: *const doca_dev, out: *mut *const c_void,
            len: *mut usize) -> Code;
        doca_mmap_create_from_export(
            data: *const doca_data, export: *const c_void, len: usize, on: *mut doca_dev,
            out: *mut *mut doca_mmap) -> Code;
        doca_rdma_bridge_get_mmap_mkey_from_pd(
            it: *const doca_mmap, domain: *mut ibv_pd, out: *mut u32) -> Code;

        doca_buf_inventory_create(count: usize, out: *mut *mut doca_buf_inventory) -> Code;
        doca_buf_inventory_destroy(it: *mut doca_buf_inventory) -> Code;
        doca_buf_inventory_start(it: *mut doca_buf_inventory) -> Code;
        doca_buf_inventory_buf_get_by_args(
            it: *mut doca_buf_inventory, map: *mut doca_mmap, start: *mut c_void, len: usize,
            data: *mut c_void, used: usize, out: *mut *mut doca_buf) -> Code;
        doca_buf_get_data_len(it: *const doca_buf, out: *mut usize) -> Code;
        doca_buf_dec_refcount(it: *mut doca_buf, left: *mut u16) -> Code;

        doca_pe_create(out: *mut *mut doca_pe) -> Code;
        doca_pe_destroy(it: *mut doca_pe) -> Code;
        doca_pe_set_event_mode(it: *mut doca_pe, mode: u32) -> Code;
        doca_pe_get_notification_handle(it: *const doca_pe, out: *mut c_int) -> Code;
        doca_pe_request_notification(it: *mut doca_pe) -> Code;
        doca_pe_connect_ctx(it: *mut doca_pe, context: *mut doca_ctx) -> Code;
        doca_pe_progress(it: *mut doca_pe) -> u8;

        doca_ctx_start(it: *mut doca_ctx) -> Code;
        doca_ctx_stop(it: *mut doca_ctx) -> Code;
        doca_ctx_get_state(it: *const doca_ctx, out: *mut u32) -> Code;
        doca_ctx_set_user_data(it: *mut doca_ctx, data: doca_data) -> Code;
        doca_ctx_get_user_data(it: *const doca_ctx, out: *mut doca_data) -> Code;
        doca_ctx_flush_tasks(it: *mut doca_ctx);

        doca_task_submit(it: *mut doca_task) -> Code;
        doca_task_submit_ex(it: *mut doca_task, flags: u32) -> Code;
        doca_task_free(it: *mut doca_task);
        doca_task_get_status(it: *const doca_task) -> Code;
        doca_task_set_user_data(it: *mut doca_task, data: doca_data);
        doca_task_get_user_data(it: *const doca_task) -> doca_data;
    }
    "dma" {
        doca_dma_cap_task_memcpy_is_supported(of: Info) -> Code;
        doca_dma_cap_task_memcpy_get_max_buf_size(of: Info, out: *mut u64) -> Code;
        doca_dma_cap_get_max_num_tasks(it: *mut doca_dma, out: *mut u32) -> Code;
        doca_dma_create(on: *mut doca_dev, out: *mut *mut doca_dma) -> Code;
        doca_dma_destroy(it: *mut doca_dma) -> Code;
        doca_dma_as_ctx(it: *mut doca_dma) -> *mut doca_ctx;
        doca_dma_task_memcpy_set_conf(
            it: *mut doca_dma, done: OnTask<Copy>, failed: OnTask<Copy>, n: u32) -> Code;
        doca_dma_task_memcpy_alloc_init(
            it: *mut doca_dma, from: *const doca_buf, to: *mut doca_buf, data: doca_data,
            out: *mut *mut Copy) -> Code;
        doca_dma_task_memcpy_as_task(it: *mut Copy) -> *mut doca_task;
    }
    "comch" {
        doca_comch_cap_server_is_supported(of: Info) -> Code;
        doca_comch_cap_client_is_supported(of: Info) -> Code;
        doca_comch_cap_get_max_msg_size(of: Info, out: *mut u32) -> Code;
        doca_comch_cap_get_max_recv_queue_size(of: Info, out: *mut u32) -> Code;
        doca_comch_cap_get_max_send_tasks(of: Info, out: *mut u32) -> Code;
        doca_comch_task_send_as_task(it: *mut Send) -> *mut doca_task;

        doca_comch_server_create(
            on: *mut doca_dev, host: *mut doca_dev_rep, name: *const c_char,
            out: *mut *mut doca_comch_server) -> Code;
        doca_comch_server_destroy(it: *mut doca_comch_server) -> Code;
        doca_comch_server_as_ctx(it: *mut doca_comch_server) -> *mut doca_ctx;
        doca_comch_server_get_server_ctx(of: *const Connection) -> *mut doca_comch_server;
        doca_comch_server_set_max_msg_size(it: *mut doca_comch_server, size: u32) -> Code;
        doca_comch_server_set_recv_queue_size(it: *mut doca_comch_server, size: u32) -> Code;
        doca_comch_server_event_msg_recv_register(it: *mut doca_comch_server, on: OnMessage) -> Code;
        doca_comch_server_event_consumer_register(
            it: *mut doca_comch_server, new: OnConsumer, gone: OnConsumer) -> Code;
        doca_comch_server_task_send_set_conf(
            it: *mut doca_comch_server, done: OnTask<Send>, failed: OnTask<Send>, n: u32) -> Code;
        doca_comch_server_task_send_alloc_init(
            it: *mut doca_comch_server, to: *mut Connection, bytes: *const c_void, len: u32,
            out: *mut *mut Send) -> Code;
        doca_comch_server_event_connection_status_changed_register(
            it: *mut doca_comch_server, new: OnConnection, gone: OnConnection) -> Code;
        doca_comch_server_disconnect(it: *mut doca_comch_server, from: *mut Connection) -> Code;

        doca_comch_client_create(
            on: *mut doca_dev, name: *const c_char, out: *mut *mut doca_comch_client) -> Code;
        doca_comch_client_destroy(it: *mut doca_comch_client) -> Code;
        doca_comch_client_as_ctx(it: *mut doca_comch_client) -> *mut doca_ctx;
        doca_comch_client_get_client_ctx(of: *const Connection) -> *mut doca_comch_client;
        doca_comch_client_set_max_msg_size(it: *mut doca_comch_client, size: u32) -> Code;
        doca_comch_client_set_recv_queue_size(it: *mut doca_comch_client, size: u32) -> Code;
        doca_comch_client_event_msg_recv_register(it: *mut doca_comch_client, on: OnMessage) -> Code;
        doca_comch_client_event_consumer_register(
            it: *mut doca_comch_client, new: OnConsumer, gone: OnConsumer) -> Code;
        doca_comch_client_task_send_set_conf(
            it: *mut doca_comch_client, done: OnTask<Send>, failed: OnTask<Send>, n: u32) -> Code;
        doca_comch_client_task_send_alloc_init(
            it: *mut doca_comch_client, to: *mut Connection, bytes: *const c_void, len: u32,
            out: *mut *mut Send) -> Code;
        doca_comch_client_get_connection(
            it: *const doca_comch_client, out: *mut *mut Connection) -> Code;

        doca_comch_producer_cap_is_supported(of: Info) -> Code;
        doca_comch_producer_create(on: *mut Connection, out: *mut *mut doca_comch_producer) -> Code;
        doca_comch_producer_destroy(it: *mut doca_comch_producer) -> Code;
        doca_comch_producer_as_ctx(it: *mut doca_comch_producer) -> *mut doca_ctx;
        doca_comch_producer_task_send_set_conf(
            it: *mut doca_comch_producer, done: OnTask<Produce>, failed: OnTask<Produce>,
            n: u32) -> Code;
        doca_comch_producer_task_send_alloc_init(
            it: *mut doca_comch_producer, from: *const doca_buf, immediate: *mut u8, len: u32,
            consumer: u32, out: *mut *mut Produce) -> Code;
        doca_comch_producer_task_send_as_task(it: *mut Produce) -> *mut doca_task;

        doca_comch_consumer_cap_is_supported(of: Info) -> Code;
        doca_comch_consumer_create(
            on: *mut Connection, map: *mut doca_mmap, out: *mut *mut doca_comch_consumer) -> Code;
        doca_comch_consumer_destroy(it: *mut doca_comch_consumer) -> Code;
        doca_comch_consumer_as_ctx(it: *mut doca_comch_consumer) -> *mut doca_ctx;
        doca_comch_consumer_task_post_recv_set_conf(
            it: *mut doca_comch_consumer, done: OnTask<Consume>, failed: OnTask<Consume>,
            n: u32) -> Code;
        doca_comch_consumer_task_post_recv_alloc_init(
            it: *mut doca_comch_consumer, to: *mut doca_buf, out: *mut *mut Consume) -> Code;
        doca_comch_consumer_task_post_recv_as_task(it: *mut Consume) -> *mut doca_task;
    }
}
