"""The reconciler: frees expired leases, hints timers, and re-sends the hints that were lost."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ...engine import calls
from ...engine.core import Engine
from ...engine.limiter import Limiter
from ...store.db.sql import micros
from ...store.db.transaction import Transaction
from ...store.tables import due_jobs, jobs, limits, reconciler_runs
from ...store.tables.due_jobs import Lane
from ...store.tables.jobs import CALL, Job
from .retention import Retention

log = logging.getLogger("queuety_celery")

HORIZON_PERIODS = 2.5  # How far ahead a timer gets its hint ready. More than the gap between two passes.
_BATCH = 500
_TIMERS_PER_PASS = 5_000


class Reconciler:
    def __init__(self, engine: Engine, send_marker: Callable[[str, int], None]) -> None:
        self._engine = engine
        self._database = engine.database
        self._period = engine.settings.reconcile_seconds
        self._send_marker = send_marker
        self._retention = Retention(engine.database)

    def tick(self, *, by_beat: bool) -> bool:
        """Make a pass if one is due and nobody else takes it."""
        last = self._database.read(reconciler_runs.last)
        # Ticks that queued up behind a backlog come to nothing. A worker stands in once beat has missed
        # two, and from then on keeps the pace, until beat's next tick takes over again.
        after_beat = bool(last and last.by_beat)
        periods = (0.5 if after_beat else 0) if by_beat else (2 if after_beat else 1)
        if last and 0 <= last.age < periods * self._period:
            return False
        if not self._database.transact(partial(reconciler_runs.begin, after=last, by_beat=by_beat)):
            return False
        # After a long gap it was probably the database that was away. Give workers a period to renew.
        if last is None or last.age < 3 * self._period:
            self.free_leases()
        now, found = self._database.read(lambda tx: (tx.now, due_jobs.lanes(tx)))
        for lane in found:
            if lane.phase == "timed":
                self._hint_timers(lane, now)
        overdue = now - micros(self._grace)
        for queue in {lane.queue for lane in found if lane.phase == "hinted" and lane.first_due <= overdue}:
            self._send_marker(queue, now)
        self.tend_limits()  # These two come last, because they may wait for a lock.
        self._retention.purge_some(self._period / 4)
        return True

    @property
    def _grace(self) -> float:
        return self._period / 2

    def marker_arrived(self, queue: str, sent_at: int) -> int:
        """Late is not lost. But a queue keeps its order, so a hint that this marker overtook is lost."""

        def resend(tx: Transaction) -> list[Job]:
            lost: list[Job] = []
            found = [lane for lane in due_jobs.lanes(tx) if lane.phase == "hinted" and lane.queue == queue]
            for lane in sorted(found, key=lambda lane: -lane.priority):
                for job in due_jobs.lock_overtaken(tx, lane, sent_at, self._grace, _BATCH - len(lost)):
                    jobs.send_own_hint(tx, replace(job, resends=job.resends + 1))
                    lost.append(job)
            return lost

        resent = self._database.transact(resend)
        for job in resent:
            log.info("Workflow %d, %r: re-sending a lost hint", job.workflow_id, job.label)
        if len(resent) == _BATCH:  # There may be more. They follow as soon as the workers are through these.
            self._send_marker(queue, sent_at)
        return len(resent)

    def free_leases(self, dead_owner: int | None = None) -> bool:
        """Free the leases of a dead process, or else those that have run out. Returns whether all were."""
        freed = True
        for job in self._database.read(
            partial(due_jobs.abandoned, dead_owner=dead_owner, limit=_TIMERS_PER_PASS)
        ):
            if not self._database.transact(partial(calls.take_back, job=job, dead_owner=dead_owner)):
                freed = False
            elif job.slot >= CALL:
                log.warning(
                    "Workflow %d, %r: attempt %d lost its lease; its worker died or froze",
                    *(job.workflow_id, job.label, job.attempts),
                )
        return freed

    def tend_limits(self) -> None:
        """Call up the jobs that wait behind a dead worker's place, or behind a job that was cancelled."""
        for name in self._database.read(lambda tx: {*limits.with_waiters(tx), *limits.idle(tx, _BATCH)}):
            self._database.transact(partial(_tend, name=name))

    def _hint_timers(self, lane: Lane, now: int) -> None:
        def hint(tx: Transaction, count: int, within: int) -> int:
            for job in (found := due_jobs.lock_due(tx, lane, count, within=within)):
                jobs.send_own_hint(tx, job)
            return len(found)

        # A few hints are enough for the jobs that are due already: a late worker goes on to the others.
        overdue = int(min(self._database.own_hints, _TIMERS_PER_PASS))
        for most, within in ((overdue, 0), (_TIMERS_PER_PASS, micros(HORIZON_PERIODS * self._period))):
            batch = partial(hint, count=min(most, _BATCH), within=within)
            for _ in range(0, most, _BATCH):
                if lane.first_due > now + within or self._database.transact(batch) < _BATCH:
                    break


def _tend(tx: Transaction, name: str) -> None:
    Limiter(tx, name).tend()
