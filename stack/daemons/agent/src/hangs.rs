//! Tells an instance that hangs from one that is slow, when a caller reports it silent.

use offpath_control::control_socket::{Hang, Report};
use offpath_os::clock::{self, Nanos, SECOND};
use offpath_wire::{InstanceId, TenantId};

use crate::Agent;

/// How long a handler may block its process beyond the deadline.
const GRACE: Nanos = 2 * SECOND;
/// How long a process that runs no handler may leave its calls unread.
const ABSENCE: Nanos = 10 * SECOND;

fn judge(lease_end: Option<Nanos>, silence: Nanos, now: Nanos) -> Option<Hang> {
    match lease_end {
        Some(end) => (silence.min(now.saturating_sub(end)) >= GRACE).then_some(Hang::InHandler),
        None => (silence >= ABSENCE).then_some(Hang::OutsideHandlers),
    }
}

impl Agent {
    pub(crate) fn hear_silence(&self, tenant: TenantId, instance: InstanceId, seconds: Nanos) {
        let Some(member) = self.members_of(tenant).find(|it| it.instance == instance) else {
            return;
        };
        let lease = self.pool(tenant).lease(instance);
        if let Some(hang) = judge(lease.end(), seconds * SECOND, clock::now()) {
            // If the supervisor is gone, so shall we be.
            let _ =
                self.control_socket.report(&Report::Hung(member.function, lease.replica(), hang));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn silence_is_a_hang_only_once_every_deadline_has_passed() {
        let now = 100 * SECOND;
        for (end, silence, verdict) in [
            (Some(160), 50, None),
            (Some(99), 50, None),
            (Some(90), 1, None),
            (Some(98), 2, Some(Hang::InHandler)),
            (None, 9, None),
            (None, 10, Some(Hang::OutsideHandlers)),
        ] {
            let found = judge(end.map(|end| end * SECOND), silence * SECOND, now);
            assert_eq!(found, verdict, "{end:?}, {silence}");
        }
    }
}
