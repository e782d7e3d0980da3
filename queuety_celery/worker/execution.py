"""One job's path from its claim to its attempt. Any check on the way may hand the job back."""

from __future__ import annotations

import logging
import math
import time
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from ..definition.options import RANKS
from ..engine import calls, limiter
from ..engine.transition import Snapshot, Transition
from ..errors import Failure, StepError, WorkerLost
from ..store.db.database import FOR_EVER
from ..store.tables import jobs
from .attempt import Attempt
from .burst import Burst
from .commits import pass_on
from .leases import Lease

if TYPE_CHECKING:
    from .runner import Runner

log = logging.getLogger("queuety_celery")


class Execution:
    def __init__(self, runner: Runner, lease: Lease, snapshot: Snapshot) -> None:
        self._runner = runner
        self._engine = runner.engine
        self._lease = lease
        self._job = lease.job
        self._snapshot = snapshot
        self._ref = calls.handler_of(snapshot.definition, lease.job)
        self._attempt: Attempt | None = None
        self.ran = False

    def run(self, burst: Burst | None, *, hinted: bool) -> Transition | None:
        """Returns the committed transition, which may hold the next job of a burst."""
        if not (attempt := self._prepare()):
            return None
        if hinted and not self._move_window():
            return None
        if (arguments := self._arguments()) is None:
            return None
        if not self._admit(attempt, arguments):
            return None
        self.ran = True
        return attempt.conclude(attempt.call(arguments), None if self._lease.limit else burst)

    @property
    def failure(self) -> Failure | None:
        return self._attempt.failure if self._attempt else None

    def _prepare(self) -> Attempt | None:
        """The attempt to make, or None after handing back a job that must not run here and now."""
        engine, job, snapshot = self._engine, self._job, self._snapshot
        options = engine.options(self._ref, snapshot.definition)
        if not calls.may_start(snapshot, job, self._now):
            self._runner.commit(job, None, lambda transition: limiter.withhold(transition, job))
        elif not (handler := engine.find_handler(self._ref)):
            self._leave_for_another_worker()
        elif (options.queue or "") != job.queue:  # Its sender did not know the decorator's options.
            pass_on(
                engine, replace(job, queue=options.queue or "", priority=RANKS[options.priority]), snapshot
            )
        elif job.attempts - job.retries > options.attempts:
            spent = replace(job, attempts=job.attempts - 1)
            self._attempt = Attempt(self._runner, spent, snapshot, handler, options)
            self._attempt.fail(
                WorkerLost("The last attempt's worker died or froze. Check its log, and its memory.")
            )
        else:
            self._attempt = Attempt(self._runner, job, snapshot, handler, options)
            return self._attempt
        return None

    def _now(self) -> int:
        return self._engine.database.read(lambda tx: tx.now, patience=FOR_EVER)

    def _leave_for_another_worker(self) -> None:
        job = self._job
        log.warning(
            "Workflow %d, %r: this worker does not know the handler %r, and leaves the job "
            "for one that does. Is its module in Celery's `imports`?",
            *(job.workflow_id, job.label, self._ref.name),
        )
        delay = min(0.05 * 2 ** min(job.passes, 16), 2 * self._engine.settings.reconcile_seconds)
        pass_on(self._engine, job, self._snapshot, delay, "handler")

    def _move_window(self) -> bool:
        """The first claim of a fan-out's item makes the next ones due."""
        job = self._job
        if job.was_held or not calls.in_window(self._snapshot.definition, job):
            return True
        quick = self._runner.paces.is_quick(self._ref)
        return (
            self._runner.commit(job, None, lambda transition: calls.claimed(transition, job, quick))
            is not None
        )

    def _arguments(self) -> list[str] | None:
        job, snapshot = self._job, self._snapshot
        if job.role is jobs.Role.STEP and snapshot.state_text:
            return [snapshot.state_text]
        found = self._engine.database.read(partial(calls.arguments, snapshot, [job]), patience=FOR_EVER)
        return found[0] if found else None

    def _admit(self, attempt: Attempt, arguments: list[str]) -> bool:
        """Pass the handler's rate and concurrency limits, or leave the job in their line."""
        job, lease, options = self._job, self._lease, attempt.options
        if not options.limited:
            if job.was_held:
                self._engine.database.transact(lambda tx: limiter.lift(tx, job), patience=FOR_EVER)
            return True
        try:
            limit = limiter.limit_of(attempt.handler.name, options, arguments)
        except StepError as error:
            self.ran = True
            attempt.fail(error)
            return False
        admission = limiter.Admission(job, limit)
        if not (self._runner.commit(job, None, admission.ask) and admission.granted):
            return False
        if limit.concurrency:
            lease.limit, lease.until = limit.name, time.monotonic() + (options.timeout or math.inf)
        if admission.overdue:
            self._engine.database.transact(admission.restamp, patience=FOR_EVER)
        return True
