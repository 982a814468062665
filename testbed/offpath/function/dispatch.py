"""INIT's loop: a request waits for its queue pairs, runs, and is answered, whatever happens."""

import heapq
import itertools
import math
import os
import select
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from offpath.function.errors import CallError, Status
from offpath.function.handlers import Context, Event, Handler, Outcome
from offpath.function.http import Response
from offpath.function.invocations import Child, call_here
from offpath.function.native import Endpoint, Request
from offpath.function.pool import Lease, Pool
from offpath.function.rdma import RdmaError

MOST_CHILDREN = 64
#: A handler is stopped this much early, so that the reason reaches a caller who is still waiting.
_MARGIN, _LONGEST_MARGIN_S = 0.1, 1.0
#: A message's deadline is only for its delivery. Its handler has at least this long.
_MESSAGE_S = 5.0
#: Requests taken in one turn, before the children get theirs.
_BATCH = 256


@dataclass
class _Job:
    request: Request
    deadline: float
    is_http: bool
    lease: Lease | None = None
    is_answered: bool = False


class Dispatcher:
    def __init__(
        self, handler: Handler, start: str, pool: Pool | None, in_child: Callable[[], None] | None
    ) -> None:
        """With `in_child`, which a child calls first, each request gets a child."""
        self._endpoint = Endpoint()
        self._handler, self._start, self._pool = handler, start, pool
        self._in_child = in_child
        self._serials = itertools.count()
        #: A heap, with the nearest deadline first.
        self._waiting: list[tuple[float, int, _Job]] = []
        self._running: dict[Child, _Job] = {}
        self._by_fd: dict[int, Child] = {}
        self._fd = self._endpoint.fileno()
        self._poller = select.poll()
        for fd in [self._fd, pool.fileno()] if pool else [self._fd]:
            self._poller.register(fd, select.POLLIN)

    def serve(self) -> NoReturn:
        """Ends with `CallError` once detached."""
        while True:
            self._take_requests()
            for child in [it for it in self._running if it.is_overdue()]:
                child.kill()
                self._answer(self._running[child], self._handler.overdue())
            self._wait(may_sleep=not self._start_next())

    def _take_requests(self) -> None:
        for _ in range(_BATCH):
            if not isinstance(request := self._endpoint.next(0), Request):
                return
            left = request.time_left
            left -= min(left * _MARGIN, _LONGEST_MARGIN_S)
            left = left if request.wants_reply else max(left, _MESSAGE_S)
            job = _Job(request, time.monotonic() + left, request.caller == "gateway")
            heapq.heappush(self._waiting, (job.deadline, next(self._serials), job))

    def _start_next(self) -> bool:
        """Starts or refuses the first request that waits. Returns whether it could do either."""
        if not self._waiting:
            return False
        job, handler = self._waiting[0][2], self._handler
        refusal, room = handler.fault, MOST_CHILDREN - len(self._running)
        if refusal is None and time.monotonic() >= job.deadline:
            why = "INIT was busy with other requests; add replicas"
            why = self._pool.shortage() if self._pool and room else why
            refusal = handler.failure(f"did not start by its deadline: {why}", Status.EXHAUSTED)
        elif refusal is None:
            if not room:
                return False
            wanted = min(len(self._waiting), room) if self._in_child else 1
            try:
                if self._pool and not (lease := self._pool.take(wanted)):
                    return False
                job.lease = lease if self._pool else None
            except RdmaError as error:
                refusal = handler.failure(f"has no RDMA: {error}")
        heapq.heappop(self._waiting)
        if refusal:
            self._answer(job, refusal)
        else:
            self._run(job)
        return True

    def _run(self, job: _Job) -> None:
        event: Event = job.request.http() if job.is_http else bytes(job.request.payload)
        context = Context(self._start, job.deadline, job.lease)
        if not self._in_child:
            if job.lease:
                job.lease.assign(os.getpid())
            self._finish(job, call_here(self._handler, event, context))
            return
        try:
            child = Child(self._handler, event, context, self._in_child)
        except OSError as error:
            self._finish(job, self._handler.failure(f"cannot fork: {error}", Status.EXHAUSTED))
            return
        if job.lease:
            job.lease.assign(child.pid)
        self._running[child] = job
        for fd in (child.pipe, child.pidfd):
            self._by_fd[fd] = child
            self._poller.register(fd, select.POLLIN)

    def _wait(self, may_sleep: bool) -> None:
        limits = [0.0]
        if may_sleep:
            deadlines = [it.deadline for it in self._running] + [it[0] for it in self._waiting[:1]]
            limits = [(it - time.monotonic()) * 1000 for it in deadlines if it < math.inf]
            if (own := self._endpoint.arm()) is not None:
                limits.append(own * 1000)
        for fd, _ in self._poller.poll(max(math.ceil(min(limits)), 0) if limits else None):
            if fd == self._fd:
                self._endpoint.notify()
            elif child := self._by_fd.get(fd):
                self._hear(child, fd)
            elif self._pool:
                self._pool.acknowledge()

    def _hear(self, child: Child, fd: int) -> None:
        if fd == child.pidfd:
            self._unwatch(child.pipe, child.pidfd)
            self._finish(self._running.pop(child), child.bury())
        elif not child.listen():
            self._unwatch(child.pipe)
            if outcome := child.outcome():
                self._answer(self._running[child], outcome)

    def _unwatch(self, *fds: int) -> None:
        for fd in fds:
            if self._by_fd.pop(fd, None):
                self._poller.unregister(fd)

    def _finish(self, job: _Job, outcome: Outcome) -> None:
        self._answer(job, outcome)
        if job.lease:
            job.lease.release()

    def _answer(self, job: _Job, outcome: Outcome) -> None:
        """Only the first counts."""
        if job.is_answered:
            return
        job.is_answered = True
        try:
            self._reply(job, outcome)
        except (CallError, ValueError) as error:
            what = f"returned {len(outcome.body)} bytes that cannot be sent: {error}"
            try:
                self._reply(job, self._handler.failure(what))
            except CallError as again:
                job.request.fail(again.status)
        job.request.payload.free()

    def _reply(self, job: _Job, outcome: Outcome) -> None:
        request, headers = job.request, outcome.headers
        if outcome.failure:
            print("offpath:", outcome.body.decode(), end="", file=sys.stderr, flush=True)
        if not request.wants_reply:
            request.reply()
        elif outcome.failure and not job.is_http:
            request.fail(Status(outcome.failure))
        else:
            # In the request's own buffer, so that an empty pool cannot hold a reply up.
            body = request.payload if request.payload.capacity else self._endpoint.alloc()
            body.resize(0)
            body.append(outcome.body)
            if job.lease:
                headers = [
                    *headers,
                    ("Offpath-Rdma", "relayed" if job.lease.is_relayed else "direct"),
                ]
            is_response = job.is_http or outcome.http_status is not None
            status = 200 if outcome.http_status is None else outcome.http_status
            request.reply(Response(body, status, headers) if is_response else body)
