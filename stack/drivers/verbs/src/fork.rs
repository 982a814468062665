//! Finds out whether a forked child can use the queue pairs that it inherits.
//!
//! Soft-RoCE refuses a child's doorbell, and the refused request stays queued and leaves with the
//! parent's next. A driver whose queues are private pages gives the child copies that the NIC never
//! reads. So the question is put to the driver itself, on a pair that is then thrown away.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::process::{Pid, WaitOptions, waitpid};

use crate::sys::{self, QpAttr};
use crate::{CompletionQueue, Device, Operation, QueuePair, Send, Sge};

const TIME_LIMIT: Duration = Duration::from_millis(50);
const ID: u64 = 0x5717f7;

/// A pair in the error state, which hands back every request that reaches it, and needs no peer.
struct Trial(QueuePair);

impl Trial {
    fn new(device: &Arc<Device>) -> io::Result<Self> {
        let mut pair = QueuePair::with_own_receives(&CompletionQueue::new(device, 2)?, 1)?;
        // Linux refuses to go from reset straight to error.
        let (qp_state, port_num) = (sys::IBV_QPS_INIT, device.port().number);
        let given = sys::IBV_QP_ACCESS_FLAGS | sys::IBV_QP_PKEY_INDEX | sys::IBV_QP_PORT;
        pair.modify(
            QpAttr { qp_state, port_num, ..Default::default() },
            sys::IBV_QP_STATE | given,
        )?;
        pair.fail();
        Ok(Self(pair))
    }

    /// Whether the driver takes a request from this process, and this process sees it complete.
    fn succeeds(&mut self, time_limit: Duration) -> bool {
        let (operation, parts) = (Operation::Send(0), [Sge::default(); 2]);
        if self.0.post(&[Send { id: ID, operation, parts, signalled: true }]).is_err() {
            return false;
        }
        let (give_up, mut seen) = (Instant::now() + time_limit, Vec::new());
        while self.0.completions.poll(&mut seen).is_ok() && seen.is_empty() {
            if Instant::now() > give_up {
                break;
            }
            std::thread::yield_now();
        }
        seen.iter().any(|completion| completion.id == ID)
    }
}

impl Device {
    /// Whether a child of this process could post to the pairs that it inherits, and poll them.
    pub fn serves_forked_children(self: &Arc<Self>) -> io::Result<bool> {
        let mut trial = Trial::new(self)?;
        // SAFETY: of what other threads may have locked, the child uses only malloc, which libc
        // makes ready for it. It leaves without running a destructor.
        let child = match unsafe { libc::fork() } {
            -1 => return Err(io::Error::last_os_error()),
            // SAFETY: as above. The alarm ends a child that waits for one of the driver's locks.
            0 => unsafe {
                libc::signal(libc::SIGALRM, libc::SIG_DFL);
                libc::alarm(2);
                libc::_exit((!trial.succeeds(TIME_LIMIT)).into())
            },
            child => Pid::from_raw(child),
        };
        let ended = rustix::io::retry_on_intr(|| waitpid(child, WaitOptions::empty()))?;
        Ok(ended.is_some_and(|(_, status)| status.exit_status() == Some(0)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Port;

    #[test]
    #[ignore = "needs Soft-RoCE"]
    fn soft_roce_passes_the_trial_in_the_parent_and_not_in_a_child() {
        let device = Device::open(Port::find(None, None).unwrap()).unwrap();
        assert!(Trial::new(&device).unwrap().succeeds(Duration::from_secs(10)));
        assert!(!device.serves_forked_children().unwrap());
    }
}
