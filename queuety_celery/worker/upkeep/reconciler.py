"""The reconciler: frees expired leases, hints timers, and re-sends the hints that were lost."""

import logging
import time
from collections.abc import Callable, Iterator
from functools import partial

from ...engine import calls
from ...engine.core import Engine
from ...engine.limiter import Limiter
from ...store.db.sql import micros
from ...store.db.transaction import Transaction
from ...store.tables import due_jobs, limits, reconciler_runs
from ...store.tables.due_jobs import Lane
from ...store.tables.jobs import CALL
from ...store.tables.reconciler_runs import LastPass
from .lost_hints import LostHints, SendMarker
from .phase import Phase
from .retention import Retention

log = logging.getLogger("queuety_celery")

HORIZON_PERIODS = 2.5  # How far ahead a timer gets its hint ready. More than the gap between two passes.
_BATCH = 500
_TIMERS_PER_PASS = 5_000
_LEASES, _LIMITS = "freeing leases", "tending limits"


class Reconciler:
    def __init__(self, engine: Engine, send_marker: SendMarker) -> None:
        self._database = engine.database
        self._period = engine.settings.reconcile_seconds
        self._lost_hints = LostHints(engine.database, send_marker)
        self._retention = Retention(engine.database)

    def tick(self, *, by_beat: bool) -> bool:
        """Make a pass if one is due and nobody else takes it."""
        last = self._database.read(reconciler_runs.last)
        if last and 0 <= last.age < _periods_after(last, by_beat) * self._period:
            return False
        if not self._database.transact(partial(reconciler_runs.begin, after=last, by_beat=by_beat)):
            return False
        errors = {}
        for name, work in self._phases(after_gap=bool(last and last.age >= 3 * self._period)):
            (phase := Phase(name, self._database)).run(work)
            if phase.error:
                errors[name] = phase.error
        self._database.transact(partial(reconciler_runs.end, errors=errors))
        return True

    def marker_arrived(self, queue: str, sent_at: int) -> int:
        return self._lost_hints.marker_arrived(queue, sent_at)

    def free_leases(self, dead_owner: int | None = None) -> bool:
        """Free the leases of a dead process, or else those that have run out. False if any was locked."""
        return self._free_leases(Phase(_LEASES, self._database), dead_owner)

    def tend_limits(self) -> None:
        """Call up the jobs that wait behind a dead worker's place, or behind a job that was cancelled."""
        self._tend_limits(Phase(_LIMITS, self._database))

    def _phases(self, after_gap: bool) -> Iterator[tuple[str, Callable[[Phase], object]]]:
        began = time.monotonic()
        # After a long gap it was probably the database that was away. Give workers a period to renew.
        if not after_gap:
            yield _LEASES, self._free_leases
        yield "hinting timers", self._hint_timers
        yield "sending markers", self._lost_hints.send_markers
        yield _LIMITS, self._tend_limits
        yield "purging", lambda _: self._retention.purge_some(self._period / 4)
        # If it is the passes themselves that are slow, each follows a gap.
        if after_gap and time.monotonic() - began > self._period:
            yield _LEASES, self._free_leases

    def _free_leases(self, phase: Phase, dead_owner: int | None = None) -> bool:
        freed = True
        for job in self._database.read(
            partial(due_jobs.abandoned, dead_owner=dead_owner, limit=_TIMERS_PER_PASS)
        ):
            with phase.isolating(f"workflow {job.workflow_id}"):
                if not phase.transact(partial(calls.take_back, job=job, dead_owner=dead_owner)):
                    freed = False
                elif job.slot >= CALL:
                    log.warning(
                        "Workflow %d, %r: attempt %d lost its lease; its worker died or froze",
                        *(job.workflow_id, job.label, job.attempts),
                    )
        return freed

    def _tend_limits(self, phase: Phase) -> None:
        for name in self._database.read(lambda tx: {*limits.with_waiters(tx), *limits.idle(tx, _BATCH)}):
            with phase.isolating(f"the limit {name}"):
                phase.transact(partial(_tend, name=name))

    def _hint_timers(self, phase: Phase) -> None:
        now, lanes = self._database.read(lambda tx: (tx.now, due_jobs.lanes(tx)))
        for lane in lanes:
            if lane.phase == "timed":
                with phase.isolating(f"the queue {lane.queue!r}"):
                    self._hint_lane(phase, lane, now)

    def _hint_lane(self, phase: Phase, lane: Lane, now: int) -> None:
        # A few hints are enough for the jobs that are due already: a late worker goes on to the others.
        overdue = int(min(self._database.own_hints, _TIMERS_PER_PASS))
        for most, within in ((overdue, 0), (_TIMERS_PER_PASS, micros(HORIZON_PERIODS * self._period))):
            batch = partial(due_jobs.lock_due, lane=lane, limit=min(most, _BATCH), within=within)
            for _ in range(0, most, _BATCH):
                if lane.first_due > now + within or len(phase.hint(batch)) < _BATCH:
                    break


def _periods_after(last: LastPass, by_beat: bool) -> float:
    """How long after the beginning of the last pass the next may begin."""
    if by_beat:  # Ticks that queued up come to nothing, but the first takes over from a stand-in.
        return 0.5 if last.by_beat else 0
    if not last.by_beat:
        return 1
    # A worker stands in once beat has missed two passes, or has begun two that did not end.
    return 2 if last.unended < 2 else 0.5


def _tend(tx: Transaction, name: str) -> None:
    if not limits.is_locked_by_another(tx, name):  # Its holder calls up the next jobs, or the next pass does.
        Limiter(tx, name).tend()
