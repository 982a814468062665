//! A worker's useful CPU time, by which the master scales (NADINO §3.6).

use offpath_os::clock::{self, Nanos};
use offpath_os::pace::Pacer;

/// CPU time alone would count polling, and the length of the passes that found work would count
/// the time for which they were preempted. So each stretch counts for the lesser of the two.
#[derive(Default)]
pub(crate) struct Effort {
    cpu: Nanos,
    busy: Nanos,
    useful: Nanos,
}

impl Effort {
    /// Since the process began. This takes a system call, so it is not for every pass.
    pub fn useful(&mut self, pacer: &Pacer) -> Nanos {
        self.advance(clock::thread_cpu(), pacer.busy())
    }

    fn advance(&mut self, cpu: Nanos, busy: Nanos) -> Nanos {
        *self = Self { cpu, busy, useful: self.useful + (cpu - self.cpu).min(busy - self.busy) };
        self.useful
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neither_polling_nor_waiting_for_a_core_is_useful() {
        let mut effort = Effort::default();
        assert_eq!(effort.advance(100, 10), 10);
        assert_eq!(effort.advance(130, 110), 40);
    }
}
