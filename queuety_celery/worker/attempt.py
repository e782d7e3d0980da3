"""One attempt at a claimed job: call its handler, and commit what came of it."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from .. import codec
from ..definition.options import Options
from ..definition.registry import Handler
from ..engine import calls
from ..engine.outcomes import Returned
from ..engine.transition import Snapshot, Transition
from ..errors import Failure, QueuetyError, RetryLater, StepError, StepTimeout, UnstorableValue
from ..store.db import sessions
from ..store.db.database import FOR_EVER
from ..store.db.faults import Conflict
from ..store.db.step_connection import StepTransaction, WritesLost
from ..store.db.transaction import Transaction
from ..store.tables.jobs import Job
from .burst import Burst
from .handlers import call
from .handlers.running import CURRENT, Running

if TYPE_CHECKING:
    from .runner import Runner

log = logging.getLogger("queuety_celery")

# A fault that comes back every time is the handler's own, such as a write to a read-only table.
_MAX_FREE_RERUNS = 8


class Attempt:
    def __init__(
        self, runner: Runner, job: Job, snapshot: Snapshot, handler: Handler, options: Options
    ) -> None:
        self.runner = runner
        self.engine = runner.engine
        self.job = job
        self.snapshot = snapshot
        self.handler = handler
        self.options = options
        self.running = Running(self.engine, snapshot, job, handler, options)
        self.failure: Failure | None = None
        self.seconds = 0.0
        self._unchanged: Snapshot | None = snapshot  # The first commit uses it up, even if that fails.
        self._ending = threading.Lock()  # Taken by whichever comes first: the handler's end or its deadline.

    def call(self, arguments: list[str]) -> Returned | BaseException:
        try:
            return self._accept(self._call(arguments))
        except BaseException as error:
            return error

    def conclude(self, result: Returned | BaseException, burst: Burst | None) -> Transition | None:
        """Returns the committed transition, which may hold the next job; or None if the lease was lost."""
        try:
            return (
                self._succeed(result, burst) if isinstance(result, Returned) else self._did_not_return(result)
            )
        except (StepError, UnstorableValue, WritesLost) as error:  # No other is the handler's doing.
            return self._did_not_return(error)
        finally:
            self._discard_writes()

    def log_success(self) -> None:
        self._log(logging.INFO, "succeeded in %.3f s", self.seconds)

    def _did_not_return(self, error: BaseException) -> Transition | None:
        self._discard_writes()
        if isinstance(error, call.Overran):
            return self._time_out()
        if isinstance(error, RetryLater):
            self._log(logging.INFO, "postponed by %g s", error.seconds)
            return self._commit(partial(calls.postpone, job=self.job, delay=error.seconds))
        if self.runner.host.interrupted(error):
            self._log(logging.WARNING, "was interrupted by a shutdown, and is handed back")
            self._commit(partial(calls.hand_back, job=self.job))
            raise error
        if self._lost_its_writes(error) and self.job.passes < _MAX_FREE_RERUNS:
            self._log(logging.WARNING, "lost its writes to a database fault, and runs again")
            again = replace(self.job, passes=self.job.passes + 1)
            return self._commit(partial(calls.hand_back, job=again, delay=0.02 * 2**self.job.passes))
        return self.fail(error)

    def _discard_writes(self) -> None:
        if self.running.transaction:
            self.running.transaction.discard()

    def fail(self, error: BaseException) -> Transition | None:
        job, retry_in = self.job, None
        if isinstance(error, call.OwnRetry):
            job, retry_in, error = replace(job, retries=job.retries + 1), error.seconds, error.cause
        elif self.running.will_retry(error):
            retry_in = self.options.pause_after(job.attempts)
        if retry_in and self.runner.skips_backoff:
            retry_in = 0
        failure = self.failure = Failure.of(error)
        plan = "giving up" if retry_in is None else f"retrying in {retry_in:.3g} s"
        self._log(logging.WARNING, "failed with %.300r; %s", str(failure), plan)
        return self._commit(lambda transition: calls.raised(transition, job, failure, self.seconds, retry_in))

    def _call(self, arguments: list[str]) -> Any:
        try:
            values = [codec.revive(text) for text in arguments]
        except UnstorableValue as error:  # Another worker, or the next release, may know the type.
            raise QueuetyError(str(error)) from error
        timeout = self.options.timeout
        if watchdog := threading.Timer(timeout, self._expire) if timeout else None:
            watchdog.daemon = True
            watchdog.start()
        entered, began = CURRENT.set(self.running), time.monotonic()
        try:
            return call.call(self.handler, values, timeout)
        finally:
            self.seconds = time.monotonic() - began
            CURRENT.reset(entered)
            if watchdog:
                watchdog.cancel()
                if not self._ending.acquire(blocking=False):
                    watchdog.join()
                    raise call.Overran
                if timeout and self.seconds > timeout:
                    raise call.Overran

    def _accept(self, value: Any) -> Returned:
        definition = self.snapshot.definition
        self.runner.paces.note(calls.handler_of(definition, self.job), self.seconds)
        return Returned(self.job, *calls.accept(self.engine, definition, self.job, value), self.seconds)

    def _succeed(self, event: Returned, burst: Burst | None) -> Transition | None:
        if self.running.transaction:
            transition = self._commit_with_writes(self.running.transaction, event)
        else:
            transition = self._commit(lambda transition: calls.returned(transition, event), burst)
        if transition:
            self.log_success()
        return transition

    def _commit(self, change: Callable[[Transition], None], burst: Burst | None = None) -> Transition | None:
        snapshot, self._unchanged = self._unchanged, None
        return self.runner.commit(self.job, snapshot, change, burst)

    def _commit_with_writes(self, transaction: StepTransaction, event: Returned) -> Transition | None:
        def boundary(tx: Transaction) -> Transition:
            calls.returned(transition := Transition.lock(self.engine, tx, self.job.workflow_id), event)
            if transition.refused:
                raise StepError(transition.refused.message)
            return transition.close()

        try:
            return transaction.commit(boundary)
        except Conflict:
            self._log(logging.WARNING, "lost its lease; nothing was committed")
            return None

    def _lost_its_writes(self, error: BaseException) -> bool:
        transaction = self.running.transaction
        return isinstance(error, WritesLost) or bool(transaction and transaction.faulted)

    def _expire(self) -> None:
        """The deadline has come, and the handler's thread may be stuck for good."""
        if self._ending.acquire(blocking=False):
            self.seconds = self.options.timeout or 0.0
            self._time_out()

    def _time_out(self) -> Transition | None:
        if self.running.expired:
            return None
        self.running.expired = True
        if self.running.transaction:
            self.engine.database.read(lambda tx: sessions.kill(tx, self.job.token), patience=FOR_EVER)
        return self.fail(
            StepTimeout(f"The attempt ran past its timeout of {self.options.timeout:g} seconds.")
        )

    def _log(self, level: int, message: str, *values: object) -> None:
        job = self.job
        log.log(
            level, "Workflow %d, %r: attempt %d " + message, job.workflow_id, job.label, job.attempts, *values
        )
