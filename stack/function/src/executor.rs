//! Runs many handlers on one thread. After warming up it neither allocates nor locks.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::task::{Context, Poll, Wake, Waker};

use offpath_os::clock::{self, NEVER, Nanos};
use offpath_os::poll::Alarm;
use offpath_wire::MAX_CALLS;

use crate::{Buffer, Error, Function, Request, Responder, Result, links, request};

/// How long finished replies wait for others to share their doorbell.
const LONGEST_BATCH: Nanos = 100_000;

/// Which tasks have been woken. Any thread may wake one.
struct Ready {
    bits: Box<[AtomicU64]>,
    asleep: AtomicBool,
    alarm: Alarm,
}

struct Bit(Arc<Ready>, usize);

impl Wake for Bit {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let Self(ready, task) = &**self;
        ready.bits[task / 64].fetch_or(1 << (task % 64), SeqCst);
        if ready.asleep.load(SeqCst) {
            ready.alarm.ring();
        }
    }
}

impl Ready {
    fn new(function: &Function, tasks: usize) -> Result<Arc<Self>> {
        let alarm = Alarm::new(&function.0.poller, links::ALARM).map_err(|_| Error::Exhausted)?;
        let bits = (0..tasks.div_ceil(64)).map(|_| AtomicU64::new(0)).collect();
        Ok(Arc::new(Self { bits, asleep: AtomicBool::new(false), alarm }))
    }

    fn waker(self: &Arc<Self>, task: usize) -> Waker {
        Arc::new(Bit(self.clone(), task)).into()
    }

    /// Clears and returns the woken among the first `tasks`.
    fn take(&self, tasks: usize) -> impl Iterator<Item = usize> {
        self.bits[..tasks.div_ceil(64)].iter().enumerate().flat_map(|(index, word)| {
            let mut bits = if word.load(Relaxed) == 0 { 0 } else { word.swap(0, SeqCst) };
            std::iter::from_fn(move || {
                let bit = (bits != 0).then_some(bits.trailing_zeros() as usize)?;
                bits &= bits - 1;
                Some(64 * index + bit)
            })
        })
    }

    /// Ends a pass, without sleeping through a wake-up.
    fn rest(&self, function: &Function, tasks: usize, worked: bool) {
        self.asleep.store(!worked, SeqCst);
        let woken = self.bits[..tasks.div_ceil(64)].iter().any(|word| word.load(SeqCst) != 0);
        function.endpoint().rest(worked || woken, NEVER);
        self.asleep.store(false, Relaxed);
    }
}

struct Task<F> {
    /// All handlers' futures have one type, so the allocation serves request after request.
    future: Pin<Box<Option<F>>>,
    waker: Waker,
    responder: Option<Responder>,
    deadline: Option<Nanos>,
}

struct Tasks<'a, F> {
    function: &'a Function,
    all: Vec<Task<F>>,
    idle: Vec<usize>,
    ready: Arc<Ready>,
}

impl<F: Future<Output = Result<Buffer>>> Tasks<'_, F> {
    fn spawn(&mut self, future: F, responder: Responder, deadline: Nanos) -> usize {
        let index = self.idle.pop().unwrap_or_else(|| {
            let (future, waker) = (Box::pin(None), self.ready.waker(self.all.len()));
            self.all.push(Task { future, waker, responder: None, deadline: None });
            self.all.len() - 1
        });
        let task = &mut self.all[index];
        task.future.set(Some(future));
        // Nobody waits for a message's handler, so it passes no deadline on.
        task.deadline = responder.wants_reply().then_some(deadline);
        task.responder = Some(responder);
        index
    }

    fn poll(&mut self, index: usize) {
        let task = &mut self.all[index];
        let Some(future) = task.future.as_mut().as_pin_mut() else { return };
        {
            let (endpoint, mark) =
                (&mut *self.function.endpoint(), task.responder.as_ref().and_then(|it| it.mark));
            (endpoint.inherited, endpoint.traces.current, endpoint.failure) =
                (task.deadline, mark, None);
        }
        let mut context = Context::from_waker(&task.waker);
        let polled = catch_unwind(AssertUnwindSafe(|| future.poll(&mut context)));
        self.function.endpoint().inherited = None;
        if let Poll::Ready(result) = polled.unwrap_or(Poll::Ready(Err(Error::Failed))) {
            task.future.set(None);
            let responder = task.responder.take().expect("set with the future");
            match result.map_err(|error| (error, self.function.culprit_of(error))) {
                Ok(reply) => responder.reply(Ok(reply)),
                Err((error, Some(culprit))) => responder.fail_because_of(error, culprit),
                Err((error, None)) => responder.reply(Err(error)),
            }
            self.idle.push(index);
        }
        // Slow handlers must not sit on each other's replies, or hide how long requests have
        // waited.
        let mut endpoint = self.function.endpoint();
        if clock::now() - endpoint.now > LONGEST_BATCH {
            endpoint.flush();
            endpoint.pump();
        }
    }

    fn run(&mut self, handler: impl Fn(Request) -> F) -> Result<()> {
        let (function, ready) = (self.function, self.ready.clone());
        function.endpoint().serve();
        loop {
            function.endpoint().check_attached()?;
            let mut worked = function.endpoint().pump();
            for index in ready.take(self.all.len()) {
                self.poll(index);
                worked = true;
            }
            let (running, queued) =
                (self.all.len() - self.idle.len(), function.endpoint().queued());
            for _ in 0..queued.min(MAX_CALLS - running) {
                let Some(incoming) = function.endpoint().next_request() else { break };
                let (request, responder) = request::open(function, incoming);
                let deadline = request.deadline;
                let index = self.spawn(handler(request), responder, deadline);
                self.poll(index);
                worked = true;
            }
            ready.rest(function, self.all.len(), worked);
        }
    }
}

impl Function {
    /// Runs `handler` for every request and message, many at a time, and replies with its result.
    /// A handler that panics fails its own request only.
    ///
    /// Returns why it stopped: the deployment has ended, or has turned this instance out.
    pub fn serve(&self, handler: impl AsyncFn(Request) -> Result<Buffer>) -> Error {
        let stopped = Ready::new(self, MAX_CALLS).and_then(|ready| {
            let mut tasks = Tasks { function: self, all: Vec::new(), idle: Vec::new(), ready };
            self.batch(|| tasks.run(|request| handler(request)))
        });
        stopped.err().unwrap_or(Error::Detached)
    }

    /// Runs one future to its end, for functions that call rather than serve.
    pub fn block_on<T>(&self, future: impl Future<Output = T>) -> Result<T> {
        let ready = Ready::new(self, 1)?;
        let (waker, mut future) = (ready.waker(0), pin!(future));
        waker.wake_by_ref();
        self.batch(|| {
            loop {
                self.endpoint().check_attached()?;
                let worked = self.endpoint().pump();
                if ready.take(1).next().is_some()
                    && let Poll::Ready(output) =
                        future.as_mut().poll(&mut Context::from_waker(&waker))
                {
                    return Ok(output);
                }
                ready.rest(self, 1, worked);
            }
        })
    }
}
