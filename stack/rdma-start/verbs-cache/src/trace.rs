//! The trace: a line of JSON for each control-plane verb that a program calls.

use serde::{Deserialize, Serialize};

/// Names the file to append to.
pub const VARIABLE: &str = "OFFPATH_VERBS_TRACE";

/// A verb that another calls is part of that one.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Record {
    pub verb: String,
    pub pid: i32,
    pub tid: i32,
    pub ok: bool,
    /// On `CLOCK_MONOTONIC`.
    pub start_ns: u64,
    pub wall_ns: u64,
    /// The part of `wall_ns` spent in commands to the kernel's RDMA drivers.
    pub driver_ns: u64,
    /// CPU time in each mode. The kernel samples it at each tick, so only a mean of many is exact.
    pub user_ns: u64,
    pub kernel_ns: u64,
    /// A digest of what a query has found.
    pub value: Option<u64>,
    /// The files of procfs and sysfs that it has read from the kernel.
    pub read: Vec<String>,
    /// The files and providers that it has had from the cache.
    pub cached: Vec<String>,
}
