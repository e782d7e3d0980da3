"""From a hint to a committed boundary."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from ..definition.model import HandlerRef
from ..definition.options import RANKS, Priority
from ..engine import calls
from ..engine.core import Engine
from ..engine.turn import Snapshot, Turn
from ..errors import Failure, WorkerLost, WorkflowNotFound
from ..processes import PerProcess
from ..store import jobs, lanes
from ..store.database import FOR_EVER
from ..store.faults import Conflict
from ..store.jobs import CALL, Job, Reason
from ..store.transaction import Hint, Transaction
from .attempt import Attempt
from .burst import Burst
from .host import Host
from .leases import LeaseKeeper

log = logging.getLogger("queuety_celery")

_MAX_PASSES_FOR_PRIORITY = 3  # After giving way this often a job runs, so low priority cannot starve.
_PRIORITY_PROBE_SECONDS = 0.05


@dataclass
class Report:
    """What one hint led to."""

    ran: list[tuple[int, str]] = field(default_factory=list)
    failure: Failure | None = None


class Runner:
    def __init__(self, engine: Engine, host: Host) -> None:
        self.engine = engine
        self.host = host
        self._database = engine.database
        self._settings = engine.settings
        self._keeper = PerProcess(lambda: LeaseKeeper(engine.database))
        self._quick_handlers: set[str] = set()
        self._probed_at = 0.0

    def run(self, hint: Hint, *, backlog_aware: bool = True) -> Report:
        """Run the hinted job, if it is still there, due and unclaimed."""
        report = Report()
        if hint.slot < CALL:
            self._wake(hint, report)
        elif claim := self._claim(hint):
            job, snapshot, lateness = claim
            late = backlog_aware and lateness > self._settings.burst_seconds
            if late and (urgent := self._claim_more_urgent(job)):
                self._pass_on(job, snapshot)
                job, snapshot, _ = urgent
            self._work(job, snapshot, self._burst(job) if late else None, report)
        return report

    def _work(self, job: Job, snapshot: Snapshot, burst: Burst | None, report: Report) -> None:
        keeper = self._keeper.get()
        lease = keeper.hold(job)
        try:
            hinted = True
            while attempt := self._prepare(job, snapshot, report):
                if (
                    hinted
                    and calls.in_window(snapshot.definition, job)
                    and not self._move_window(job, snapshot)
                ):
                    break
                if (arguments := self._arguments(job, snapshot)) is None:
                    break
                turn = attempt.run(arguments, burst)
                report.ran.append((job.workflow_id, job.label))
                report.failure = attempt.failure
                if not (turn and turn.taken):
                    break
                job, snapshot, hinted = turn.taken, turn.snapshot, False
                lease.job = job
        finally:
            keeper.drop(lease)

    def _claim(self, hint: Hint) -> tuple[Job, Snapshot, float] | None:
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
        return job, Snapshot(loaded.workflow, loaded.revision, definition, loaded.state), lateness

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

    def _claim_more_urgent(self, job: Job) -> tuple[Job, Snapshot, float] | None:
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

    def _burst(self, job: Job) -> Burst:
        until = time.monotonic() + self._settings.burst_seconds
        return Burst(until, job.queue, self._quick_handlers, self.host.stopping, job.token)

    def note_duration(self, ref: HandlerRef, seconds: float) -> None:
        if seconds < self._settings.burst_seconds:
            self._quick_handlers.add(ref.name)
        else:
            self._quick_handlers.discard(ref.name)
