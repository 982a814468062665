//! Requests, and the duty to answer them.

use std::rc::Rc;
use std::time::Duration;

use offpath_control::trace::Step;
use offpath_os::clock::{self, Nanos};
use offpath_wire::{FunctionId, Mark};

use crate::endpoint::{Incoming, ReplyPath};
use crate::handling::without_deadline;
use crate::{Buffer, Error, Function, Result, Target};

/// A request or a message.
#[derive(Debug)]
pub struct Request {
    /// Yours to change, send on or reply with.
    pub payload: Buffer,
    pub caller: Target,
    pub(crate) deadline: Nanos,
}

impl Request {
    /// On the monotonic clock.
    pub fn deadline(&self) -> Nanos {
        self.deadline
    }

    /// How long the caller will still wait.
    pub fn time_left(&self) -> Duration {
        Duration::from_nanos(self.deadline.saturating_sub(clock::now()))
    }
}

/// Answers one request, once. Dropping it unused fails the call with [`Error::Failed`].
#[derive(Debug)]
pub struct Responder {
    function: Function,
    path: Option<ReplyPath>,
    pub(crate) mark: Option<Mark>,
    /// A replica is not retired while it holds one, even that of a message.
    _handling: Rc<()>,
}

impl Responder {
    /// False for a message, whose reply would be discarded.
    pub fn wants_reply(&self) -> bool {
        self.path.is_some()
    }

    #[inline]
    pub fn reply(mut self, result: Result<Buffer>) {
        self.answer(result, None);
    }

    /// Fails the call because one to `culprit` has failed, which the gateway's response then names.
    pub fn fail_because_of(mut self, error: Error, culprit: Target) {
        self.answer(Err(error), (culprit != Target::GATEWAY).then_some(culprit.0));
    }

    /// For [`Function::follow`], if the request is traced.
    pub fn mark(&self) -> Option<Mark> {
        self.mark
    }

    #[inline]
    fn answer(&mut self, result: Result<Buffer>, culprit: Option<FunctionId>) {
        if let Some(path) = self.path.take() {
            self.function.endpoint().reply(path, result, culprit);
        }
    }
}

impl Drop for Responder {
    #[inline]
    fn drop(&mut self) {
        self.answer(Err(Error::Failed), None);
    }
}

#[inline]
pub(crate) fn open(function: &Function, incoming: Incoming) -> (Request, Responder) {
    let Incoming { payload, caller, wants_reply, path } = incoming;
    let request = Request { payload, caller: Target(caller), deadline: path.deadline };
    let until = if wants_reply { path.deadline } else { without_deadline(path.deadline) };
    let mut endpoint = function.endpoint();
    match path.mark {
        Some(mark) => endpoint.record(mark, Step::Began),
        None => endpoint.traces.current = None,
    }
    let (mark, _handling) = (path.mark, endpoint.handling.begin(until));
    let path = wants_reply.then_some(path);
    (request, Responder { function: function.clone(), path, mark, _handling })
}

impl Function {
    /// Keeps this replica from being retired, for as long as the result lives.
    pub fn stay(&self) -> Responder {
        let _handling = self.endpoint().handling.begin(clock::now());
        Responder { function: self.clone(), path: None, mark: None, _handling }
    }
}
