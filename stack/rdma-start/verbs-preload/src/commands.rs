//! Times what a traced verb asks of the kernel's RDMA drivers: uverbs by `ioctl` or `write`, RDMA
//! CM by `write`, and the list of devices by netlink.

use std::ffi::{c_int, c_ulong, c_void};

use libc::msghdr;

use crate::real::stand_ins;
use crate::{call, trace};

stand_ins! {
    ioctl(fd: c_int, request: c_ulong, argument: *mut c_void) -> c_int = |real| timed(real);
    write(fd: c_int, from: *const c_void, len: usize) -> isize = |real| timed(real);
    sendmsg(fd: c_int, message: *const msghdr, flags: c_int) -> isize = |real| timed(real);
    recvmsg(fd: c_int, message: *mut msghdr, flags: c_int) -> isize = |real| timed(real);
}

#[inline]
fn timed<T>(command: impl FnOnce() -> T) -> T {
    if !trace::has_begun() || call::with(|_| ()).is_none() {
        return command();
    }
    let start = trace::now();
    let result = command();
    call::with(|call| call.record.driver_ns += trace::now() - start);
    result
}
