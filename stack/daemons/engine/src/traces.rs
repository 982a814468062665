//! The traced calls that are passing through, kept beside the rest so that those pay nothing.

use offpath_control::trace::{self, Step};
use offpath_os::clock::{self, Nanos, SECOND};
use offpath_wire::{Address, CallId, Mark};

const MOST: usize = 256;
/// A call that has expired is never seen again.
const OLDEST: Nanos = 60 * SECOND;

/// Each by its caller, and that one's id for it.
#[derive(Default)]
pub(crate) struct Traces(Vec<((Address, CallId), Mark, Nanos)>);

impl Traces {
    #[cold]
    pub fn follow(&mut self, caller: Address, id: CallId, mark: Mark) {
        if self.0.len() < MOST && self.0.iter().all(|it| it.0 != (caller, id)) {
            self.0.push(((caller, id), mark, clock::now()));
        }
    }

    /// Records the step, if the call is traced.
    #[inline]
    pub fn pass(
        &mut self,
        caller: Address,
        id: CallId,
        step: impl FnOnce() -> Step,
        is_last: bool,
    ) -> Option<Mark> {
        if self.0.is_empty() { None } else { self.record((caller, id), step(), is_last) }
    }

    #[cold]
    fn record(&mut self, call: (Address, CallId), step: Step, is_last: bool) -> Option<Mark> {
        let (now, found) = (clock::now(), self.0.iter().find(|it| it.0 == call).map(|it| it.1));
        self.0.retain(|it| now - it.2 < OLDEST && !(is_last && it.0 == call));
        found.inspect(|mark| trace::record_at(*mark, step, now))
    }
}
