//! Before an app stops, the requests that are under way get their answers.

use std::io::Read;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use offpath_control::control_socket::Directive;

use crate::Supervisor;
use crate::child::is_readable_by;
use crate::process::Role;

const POLL: Duration = Duration::from_millis(10);
/// A wrapper such as `timeout` signals both its child and its group, which is one request to stop.
const ECHO: Duration = Duration::from_millis(100);
/// A drain that is over sooner is not worth a line.
const NOTICEABLE: Duration = Duration::from_secs(1);

impl Supervisor<'_> {
    /// A worker that does not answer cannot finish its requests either.
    fn unanswered(&mut self) -> u32 {
        self.take_snapshot(Directive::Count)
            .iter()
            .flatten()
            .map(|snapshot| snapshot.unanswered)
            .sum()
    }

    /// Returns once no request is open, or `signals` has brought a second one. Functions are still
    /// started and restarted meanwhile, since a request may be waiting for one.
    pub(crate) fn drain(&mut self, mut signals: &UnixStream) {
        let workers = self.processes.iter().filter(|it| it.role == Role::Gateway);
        if !self.started || workers.filter(|it| it.directive(&Directive::Drain, &[])).count() == 0 {
            return;
        }
        // For a request to arrive, to be answered, and for the client to read the response.
        let time_limit = self.longest_deadline() + 2 * self.plan.gateway.client_timeout.0;
        let (began, mut has_told) = (Instant::now(), false);
        let mut is_signalled_within = |time| {
            is_readable_by(signals, Instant::now() + time) && signals.read(&mut [0; 64]).is_ok()
        };
        // The one that has brought us here.
        is_signalled_within(Duration::ZERO);
        while let open @ 1.. = self.unanswered() {
            if (is_signalled_within(POLL) && began.elapsed() > ECHO) || began.elapsed() > time_limit
            {
                tracing::warn!("stopping with requests unanswered: {open}");
                break;
            }
            if began.elapsed() > NOTICEABLE && !std::mem::replace(&mut has_told, true) {
                tracing::warn!(
                    "finishing the open requests; a second SIGINT or SIGTERM stops at once"
                );
            }
            self.supervise();
        }
    }
}
