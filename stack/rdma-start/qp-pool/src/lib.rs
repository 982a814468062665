//! The RDMA side of Swift's INIT process: queue pairs that wait, connected, for handlers.
//!
//! ```no_run
//! use offpath_qp_pool::{Pool, Settings, User};
//!
//! // This returns at once, and the runtime starts while other threads set RDMA up.
//! let peers = vec!["10.0.0.2:7471".into()];
//! let settings = Settings { peers, queue_pairs: 8, spare: 2, device: None };
//! let pool = Pool::open(settings, User::Children)?;
//! if let Some(lease) = pool.take(1)? {
//!     // Fork here. The child uses `lease`, and INIT drops it once the child has ended.
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A handler gets a *QP set*: a region, and one queue pair to each peer. Every QP set has a thread
//! of its own in INIT, which makes it, relays for its child where the driver will not serve one,
//! and then replaces it. So the thread that forks never calls a verb.
#![forbid(unsafe_code)]

mod greeting;
mod lease;
mod pool;
mod qp_set;
mod store;
mod tables;
mod worker;

use std::io;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

pub use greeting::{Greeting, Key, Welcome, store_key};
pub use lease::{Lease, Pair};
use offpath_verbs::{NoPort, Port};
pub use pool::{Pool, Settings, User};
pub use qp_set::{DEPTH, Done, Kind, REGION_BYTES, Region, Work};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
pub use store::Store;

/// The cures that [`NoPort`] names are the fabric's, and two of them would not help a handler.
fn find_port(device: Option<&str>) -> io::Result<Port> {
    Port::find(device, None).map_err(|problem| {
        io::Error::other(match problem {
            NoPort::NoDevice => "this machine has no RDMA device; load the NIC's driver, make one \
                with `rdma link add rxe0 type rxe netdev NIC`, or use `--target vm`"
                .into(),
            NoPort::Unknown { wanted, known } => {
                format!("there is no RDMA device `{wanted}`; this machine has {known}")
            }
            other => other.to_string(),
        })
    })
}

/// Which of `fds` are readable or closed, once any is or `timeout` has passed.
fn ready(fds: &[BorrowedFd], timeout: Option<Duration>) -> io::Result<Vec<bool>> {
    let mut polled: Vec<_> = fds.iter().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
    let began = Instant::now();
    // Signals may come more often than the timeout, as they do to an overdue handler.
    let left = || Timespec::try_from(timeout?.saturating_sub(began.elapsed())).ok();
    rustix::io::retry_on_intr(|| poll(&mut polled, left().as_ref()))?;
    Ok(polled.iter().map(|it| !it.revents().is_empty()).collect())
}
