//! Requests, and the duty to answer them.

use std::rc::Rc;
use std::time::Duration;

use offpath_os::clock::{self, Nanos};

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
        self.answer(result);
    }

    #[inline]
    fn answer(&mut self, result: Result<Buffer>) {
        if let Some(path) = self.path.take() {
            self.function.endpoint().reply(path, result);
        }
    }
}

impl Drop for Responder {
    #[inline]
    fn drop(&mut self) {
        self.answer(Err(Error::Failed));
    }
}

#[inline]
pub(crate) fn open(function: &Function, incoming: Incoming) -> (Request, Responder) {
    let Incoming { payload, caller, wants_reply, path } = incoming;
    let request = Request { payload, caller: Target(caller), deadline: path.deadline };
    let until = if wants_reply { path.deadline } else { without_deadline(path.deadline) };
    let (path, _handling) =
        (wants_reply.then_some(path), function.endpoint().handling.begin(until));
    (request, Responder { function: function.clone(), path, _handling })
}
