"""One attempt at a claimed job: call its handler, and decide what came of it."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from .. import codec
from ..engine import cleanup
from ..engine.core import Engine
from ..engine.outcomes import HandedBack, Raised, Returned
from ..engine.steps import kind_of
from ..errors import QueuetyError, StepError, StepTimeout, UnstorableValue, leaves
from ..store.db import sessions
from ..store.db.database import FOR_EVER
from ..store.db.step_connection import StepTransaction, WritesLost
from .boundary import Boundary, Change
from .handlers import call, raised
from .handlers.call import Overran, OwnRetry
from .handlers.running import Running
from .sets import Claim

log = logging.getLogger("queuety_celery")

# A fault that comes back every time is the handler's own, such as a write to a read-only table.
_MAX_FREE_RERUNS = 8


class Attempt:
    def __init__(
        self,
        engine: Engine,
        boundary: Boundary,
        claim: Claim,
        interrupted: Callable[[BaseException], bool],
        skips_backoff: bool,
    ) -> None:
        assert claim.handler
        self.claim = claim
        self.running = Running(engine, claim.snapshot, claim.job, claim.handler, claim.options)
        self.event: Returned | Raised | HandedBack | None = None
        self.committed = False  # Its timeout has been recorded while the handler was still running.
        self._engine = engine
        self._boundary = boundary
        self._interrupted = interrupted
        self._skips_backoff = skips_backoff
        self._began = time.monotonic()

    def run(self, as_a_task: Callable[[Attempt], None]) -> Returned | Raised | HandedBack | None:
        """`as_a_task` must lead to `guard`. Returns what is left to commit."""
        try:
            as_a_task(self)
            if (writes := self.running.transaction) and isinstance(self.event, Returned):
                return self._commit_with(writes, self.event)
            return None if self.committed else self.event
        finally:
            if self.running.transaction:
                self.running.transaction.discard()

    def revive(self, text: str) -> Any:
        """The handler's own copy of a stored value."""
        try:
            return codec.revive(text)
        except UnstorableValue as error:  # Another worker, or the next release, may know the type.
            raise QueuetyError(str(error)) from error

    def call_handler(self) -> Any:
        return call.call(self.running, list(map(self.revive, self.claim.arguments or ())))

    def guard(self, handler: Callable[[], Any]) -> BaseException | None:
        """Call `handler` within the timeout, check its output, and set `event`. Returns why it failed."""
        job, timeout = self.claim.job, self.claim.options.timeout
        self._began = time.monotonic()
        try:
            value = self._within(timeout, handler) if timeout else handler()
            seconds = time.monotonic() - self._began
            if job.role in cleanup.ROLES:
                self.event = Returned(job, None, None, seconds)
                return None
            step = self.claim.snapshot.definition.steps[job.position]
            output, goto = kind_of(step).accept(step, job, value, self._engine.settings.max_state_bytes)
            if isinstance(output, str):  # An item's, which is stored by itself.
                self._engine.database.check_fits(len(output))
        except Overran:
            if not self.committed:
                self._time_out()
            return self._timeout_error()
        except BaseException as error:
            if interrupt := next(filter(self._interrupted, leaves(error)), None):
                self._log(logging.WARNING, "was interrupted by a shutdown, and is handed back")
                raise interrupt from None
            self.failed(error)
            return error.cause if isinstance(error, OwnRetry) else error
        self.event = Returned(job, output, goto, seconds)
        return None

    def failed(self, error: BaseException) -> Raised | HandedBack:
        """Set `event` for an attempt that has ended in `error`."""
        job, writes = self.claim.job, self.running.transaction
        writes_lost = isinstance(error, WritesLost) or bool(writes and writes.faulted)
        if raised.only_postpones(error):
            self._log(logging.INFO, "postponed by %g s", delay := raised.delay(error))
            self.event = HandedBack(replace(job, reason="retry"), delay, postponed=True)
        elif writes_lost and job.reruns < _MAX_FREE_RERUNS and not self.running.expired:
            self._log(logging.WARNING, "lost its writes to a database fault, and runs again")
            self.event = HandedBack(replace(job, reruns=job.reruns + 1), 0.02 * 2**job.reruns)
        else:
            self.event = self._raised(error)
        return self.event

    def expire(self) -> None:
        """Record the timeout from outside the handler, which may be stuck for good."""
        self._boundary.commit_apart([Change(self.claim, self._time_out())])
        self.committed = True

    def _raised(self, error: BaseException) -> Raised:
        job, retry_in = self.claim.job, None
        if isinstance(error, OwnRetry):
            job, retry_in, error = replace(job, retries=job.retries + 1), error.seconds, error.cause
        elif self.running.will_retry(error):
            retry_in = self.claim.options.pause_after(job.attempts)
        if retry_in and self._skips_backoff:
            retry_in = 0
        if retry_in is not None:
            retry_in = max(retry_in, raised.delay(error))
        failure = raised.failure(error)
        plan = "giving up" if retry_in is None else f"retrying in {retry_in:.3g} s"
        self._log(logging.WARNING, "failed with %.300r; %s", str(failure), plan)
        return Raised(job, failure, time.monotonic() - self._began, retry_in)

    def _within(self, timeout: float, handler: Callable[[], Any]) -> Any:
        ending = threading.Lock()  # Taken by whichever comes first: the handler's end, or the watchdog.

        def expire() -> None:
            if ending.acquire(blocking=False):
                self.expire()

        watchdog = threading.Timer(timeout, expire)
        watchdog.daemon = True
        watchdog.start()
        self.running.deadline = self._began + timeout
        try:
            with call.alarm(timeout, Overran):
                return handler()
        finally:
            watchdog.cancel()
            if not ending.acquire(blocking=False):
                if self.running.transaction:  # On SQLite, the watchdog's commit waits for its lock.
                    self.running.transaction.discard()
                watchdog.join()
                raise Overran
            if time.monotonic() > self.running.deadline:
                raise Overran

    def _time_out(self) -> Raised:
        self.running.expired = True
        if self.running.transaction:
            self._engine.database.read(lambda tx: sessions.kill(tx, self.claim.job), patience=FOR_EVER)
        self.event = self._raised(self._timeout_error())
        self.event.seconds = self.claim.options.timeout or 0.0
        return self.event

    def _timeout_error(self) -> StepTimeout:
        return StepTimeout(
            f"The attempt ran past its timeout of {self.claim.options.timeout or 0:g} seconds."
        )

    def _commit_with(self, writes: StepTransaction, event: Returned) -> Raised | HandedBack | None:
        try:
            self._boundary.commit_with_writes(Change(self.claim, event), writes)
        except (StepError, UnstorableValue, WritesLost) as error:  # No other is the handler's doing.
            return self.failed(error)
        return None

    def _log(self, level: int, message: str, *values: object) -> None:
        job = self.claim.job
        log.log(
            level, "Workflow %d, %r: attempt %d " + message, job.workflow_id, job.label, job.attempts, *values
        )
