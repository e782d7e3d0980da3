"""From a hint to a committed boundary."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from ..definition.model import HandlerRef
from ..definition.options import RANKS, Priority
from ..engine import calls, gates
from ..engine.core import Engine
from ..engine.turn import Snapshot, Turn
from ..errors import Failure, StepError, WorkerLost, WorkflowNotFound
from ..processes import PerProcess
from ..store import jobs, lanes
from ..store.database import FOR_EVER
from ..store.faults import Conflict
from ..store.jobs import CALL, Job, Reason
from ..store.transaction import Hint, Transaction
from .attempt import Attempt
from .burst import Burst
from .host import Host
from .leases import Lease, LeaseKeeper

log = logging.getLogger("queuety_celery")

_MAX_PASSES_FOR_PRIORITY = 3  # After giving way this often a job runs, so low priority cannot starve.
_PRIORITY_PROBE_SECONDS = 0.05


@dataclass
class Report:
    """What one hint led to."""

    ran: list[tuple[int, str]] = field(default_factory=list)
    failure: Failure | None = None


class Claim(NamedTuple):
    job: Job
    snapshot: Snapshot
    lateness: float


class Runner:
    def __init__(self, engine: Engine, host: Host) -> None:
        self.engine = engine
        self.host = host
        self._database = engine.database
        self._settings = engine.settings
        self._keeper = PerProcess(lambda: LeaseKeeper(engine.database))
        self._quick_handlers: set[str] = set()
        self._probed_at = 0.0
        self.skips_backoff = False

    def run(self, hints: Sequence[Hint], *, backlog_aware: bool = True) -> Report:
        """Run each hinted job that is still there, due and unclaimed.

        Many hints in one message are a backlog. They are run as one burst, and what is left is sent on.
        """
        report, waiting = Report(), deque(hints)
        burst = self._burst() if len(hints) > 1 else None
        try:
            while waiting:
                if (hint := waiting.popleft()).slot < CALL:
                    self._wake(hint, report)
                elif claim := self._claim(hint):
                    self._take_up(claim, waiting, burst, backlog_aware, report)
                if burst and not burst.open:
                    break
        finally:
            self._send_on(waiting, singly=False)
        return report

    def _take_up(
        self, claim: Claim, waiting: deque[Hint], burst: Burst | None, backlog_aware: bool, report: Report
    ) -> None:
        if burst or (backlog_aware and claim.lateness > self._settings.burst_seconds):
            burst = burst or self._burst()
            if urgent := self._claim_more_urgent(claim.job):
                self._pass_on(claim.job, claim.snapshot)
                claim = urgent
            burst.queue, burst.token = claim.job.queue, claim.job.token
        if (
            waiting
            and calls.handler_of(claim.snapshot.definition, claim.job).name not in self._quick_handlers
        ):
            self._send_on(waiting, singly=True)  # They must not wait behind what may be slow.
        keeper = self._keeper.get()
        lease = keeper.hold(claim.job)
        try:
            turn = self._attempt(lease, claim.snapshot, burst, report, hinted=True)
            while turn and turn.taken:
                lease.job = turn.taken
                turn = self._attempt(lease, turn.snapshot, burst, report, hinted=False)
        finally:
            keeper.drop(lease)
            if lease.limit and (token := lease.job.token):
                self._database.transact(
                    partial(gates.leave, name=lease.limit, token=token), patience=FOR_EVER
                )

    def _attempt(
        self, lease: Lease, snapshot: Snapshot, burst: Burst | None, report: Report, *, hinted: bool
    ) -> Turn | None:
        job = lease.job
        if not (attempt := self._prepare(job, snapshot, report)):
            return None
        if hinted and calls.in_window(snapshot.definition, job) and not self._move_window(job, snapshot):
            return None
        if (arguments := self._arguments(job, snapshot)) is None:
            return None
        try:
            admitted = not attempt.options.limited or self._admit(lease, attempt, arguments)
        except StepError as error:
            turn = attempt.fail(error)
        else:
            if not admitted:
                return None
            turn = attempt.run(arguments, None if lease.limit else burst)
        report.ran.append((job.workflow_id, job.label))
        report.failure = attempt.failure or report.failure
        return turn

    def _admit(self, lease: Lease, attempt: Attempt, arguments: list[str]) -> bool:
        limit = gates.limit_of(attempt.handler.name, attempt.options, arguments)
        verdicts: list[bool] = []
        turn = self.commit(lease.job, None, lambda turn: verdicts.append(gates.admit(turn, lease.job, limit)))
        if (admitted := turn is not None and verdicts[-1]) and limit.concurrency:
            lease.limit, lease.until = limit.name, time.monotonic() + (attempt.options.timeout or math.inf)
        return admitted

    def _send_on(self, waiting: deque[Hint], *, singly: bool) -> None:
        if waiting:
            # Marked afresh, or the reconciler would take them for lost at the back of the queue.
            hints = self._database.transact(
                partial(lanes.mark_hinted, hints=waiting, resent=False), patience=FOR_EVER
            )
            waiting.clear()
            for message in [[hint] for hint in hints] if singly else [hints]:
                self._database.send_hints(message)

    def _claim(self, hint: Hint) -> Claim | None:
        token = jobs.new_token()
        rows = self._database.transact(
            lambda tx: jobs.claim(tx, hint, token, self._settings.lease_seconds), patience=FOR_EVER
        ).rows
        if not rows:
            return None
        job, lateness, loaded = jobs.claimed(hint, token, rows[0])
        definitions = self.engine.definitions
        definition = definitions.cached(loaded.workflow) or self._database.read(
            lambda tx: definitions.of(tx, loaded.workflow), patience=FOR_EVER
        )
        return Claim(job, Snapshot(loaded.workflow, loaded.revision, definition, loaded.state), lateness)

    def _prepare(self, job: Job, snapshot: Snapshot, report: Report) -> Attempt | None:
        """The attempt to make, or None after handing back a job that must not run here and now."""
        ref = calls.handler_of(snapshot.definition, job)
        options = self.engine.options(ref, snapshot.definition)
        if not calls.may_start(snapshot, job, self._now):
            self.commit(job, None, lambda turn: calls.withhold(turn, job))
        elif not (handler := self.engine.find_handler(ref)):
            self._leave_for_another_worker(job, snapshot, ref)
        elif (options.queue or "") != job.queue:  # Its sender did not know the decorator's options.
            self._pass_on(replace(job, queue=options.queue or "", priority=RANKS[options.priority]), snapshot)
        elif job.attempts > options.attempts:
            spent = replace(job, attempts=job.attempts - 1)
            lost = WorkerLost("The last attempt's worker died or froze. Check its log, and its memory.")
            (last := Attempt(self, spent, snapshot, handler, options)).fail(lost)
            report.failure = last.failure
        else:
            return Attempt(self, job, snapshot, handler, options)
        return None

    def _now(self) -> int:
        return self._database.read(lambda tx: tx.now, patience=FOR_EVER)

    def _move_window(self, job: Job, snapshot: Snapshot) -> bool:
        quick = calls.handler_of(snapshot.definition, job).name in self._quick_handlers
        return self.commit(job, None, lambda turn: calls.claimed(turn, job, quick)) is not None

    def _arguments(self, job: Job, snapshot: Snapshot) -> list[str] | None:
        if job.role is jobs.Role.STEP and snapshot.state_text:
            return [snapshot.state_text]

        def read(tx: Transaction) -> list[str] | None:
            arguments = calls.arguments(snapshot, job, tx)
            # If the job is still ours afterwards, what was read belongs to its step and to no later one.
            return arguments if jobs.holder_status(tx, job) else None

        return self._database.read(read, patience=FOR_EVER)

    def commit(
        self, job: Job, snapshot: Snapshot | None, change: Callable[[Turn], None], burst: Burst | None = None
    ) -> Turn | None:
        """Commit a fenced change, however long the database is away. None means the lease was lost."""
        unused = [snapshot] if snapshot else []
        locked = False

        def boundary(tx: Transaction) -> Turn:
            nonlocal locked
            locked = not unused
            turn = (
                Turn.lock(self.engine, tx, job.workflow_id)
                if locked
                else Turn.resume(self.engine, tx, unused.pop())
            )
            turn.taker = burst
            change(turn)
            return turn.close()

        while True:
            try:
                return self._database.transact(boundary, patience=FOR_EVER)
            except (Conflict, WorkflowNotFound):
                if locked:  # Otherwise the snapshot may merely have been stale.
                    log.warning(
                        "Workflow %d, %r: the lease was lost; nothing was committed",
                        job.workflow_id,
                        job.label,
                    )
                    return None

    def _wake(self, hint: Hint, report: Report) -> None:
        def wake(tx: Transaction) -> Job | None:
            try:
                turn = Turn.lock(self.engine, tx, hint.workflow_id)
            except WorkflowNotFound:
                jobs.delete(tx, hint.workflow_id, hint.slot)
                return None
            job = calls.wake(turn, hint)
            turn.close()
            return job

        if job := self._database.transact(wake, patience=FOR_EVER):
            report.ran.append((job.workflow_id, job.label))

    def _claim_more_urgent(self, job: Job) -> Claim | None:
        """The broker cannot put our hints ahead of others, so a late worker asks the database."""
        higher = range(RANKS[Priority.URGENT], job.priority, -1)
        recently = time.monotonic() - self._probed_at < _PRIORITY_PROBE_SECONDS
        if recently or not higher or job.passes >= _MAX_PASSES_FOR_PRIORITY:
            return None
        if hint := self._database.read(
            lambda tx: lanes.most_urgent(tx, job.queue, higher), patience=FOR_EVER
        ):
            return self._claim(hint)
        self._probed_at = time.monotonic()
        return None

    def _leave_for_another_worker(self, job: Job, snapshot: Snapshot, ref: HandlerRef) -> None:
        log.warning(
            "Workflow %d, %r: this worker does not know the handler %r, and leaves the job "
            "for one that does. Is its module in Celery's `imports`?",
            *(job.workflow_id, job.label, ref.name),
        )
        delay = min(0.05 * 2 ** min(job.passes, 16), 2 * self._settings.reconcile_seconds)
        self._pass_on(job, snapshot, delay, "handler")

    def _pass_on(self, job: Job, snapshot: Snapshot, delay: float = 0, reason: Reason | None = None) -> None:
        passed = replace(job, passes=job.passes + 1)
        self.commit(job, snapshot, lambda turn: calls.hand_back(turn, passed, delay=delay, reason=reason))

    def _burst(self) -> Burst:
        until = time.monotonic() + self._settings.burst_seconds
        return Burst(until, self._quick_handlers, self.host.stopping)

    def note_duration(self, ref: HandlerRef, seconds: float) -> None:
        if seconds < self._settings.burst_seconds:
            self._quick_handlers.add(ref.name)
        else:
            self._quick_handlers.discard(ref.name)
