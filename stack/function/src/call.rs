//! Calls in flight.

use std::pin::Pin;
use std::task::{Context, Poll};

use offpath_os::clock::NEVER;
use offpath_wire::CallId;

use crate::{Buffer, Error, Function, Result};

/// A call that is already under way. It ends, by its deadline, with one reply or one error.
///
/// Await it, [`wait`](Self::wait) for it or [`detach`](Self::detach) it. Dropping it discards the
/// reply but does not stop the callee.
#[derive(Debug)]
pub struct Call {
    function: Function,
    /// An error if it never started or has been answered.
    id: Result<CallId>,
}

impl Call {
    #[inline]
    pub(crate) fn new(function: Function, id: Result<CallId>) -> Self {
        Self { function, id }
    }

    /// Blocks this thread, and so any other handler, until the call ends.
    #[inline]
    pub fn wait(mut self) -> Result<Buffer> {
        let id = self.id?;
        let result = self.function.endpoint().block_until(NEVER, |it| it.take_result(id, None))?;
        self.id = Err(Error::Failed);
        result
    }

    /// Has the result come out of [`Function::next_event`], marked with `tag`.
    pub fn detach(mut self, tag: u64) {
        let id = std::mem::replace(&mut self.id, Err(Error::Failed));
        self.function.endpoint().detach(id, tag);
    }
}

impl Future for Call {
    type Output = Result<Buffer>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Result<Buffer>> {
        let result = self.function.endpoint().take_result(self.id?, Some(context.waker()));
        let Some(result) = result else { return Poll::Pending };
        self.id = Err(Error::Failed);
        Poll::Ready(result)
    }
}

impl Drop for Call {
    #[inline]
    fn drop(&mut self) {
        if let Ok(id) = self.id {
            self.function.endpoint().abandon(id);
        }
    }
}

/// Fans out, then joins: starts every call, and gives their results in the same order.
pub fn join(calls: impl IntoIterator<Item = Call>) -> impl Future<Output = Vec<Result<Buffer>>> {
    let calls = Vec::from_iter(calls);
    async {
        let mut results = Vec::with_capacity(calls.len());
        for call in calls {
            results.push(call.await);
        }
        results
    }
}
