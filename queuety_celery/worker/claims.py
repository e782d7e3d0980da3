"""Choosing the jobs that a hint leads to, and leasing them.

A claim locks jobs and no workflow. It waits only for the hinted job, and skips any other that is locked.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import NamedTuple

from ..definition.model import UnreadableDefinition
from ..definition.options import RANKS
from ..engine import calls
from ..engine.cancels import PendingCancels
from ..engine.core import Engine
from ..engine.snapshot import Snapshot
from ..store.db.database import FOR_EVER
from ..store.db.faults import classify
from ..store.db.sql import micros
from ..store.db.transaction import AnyHint, BacklogHint, Hint, Row, Statement, Transaction
from ..store.tables import due_jobs, jobs, purging, workflows
from ..store.tables.due_jobs import Lane
from ..store.tables.jobs import Job, Role
from ..store.tables.workflows import Workflow
from .sets import SET_SECONDS, Claim, JobSet

log = logging.getLogger("queuety_celery")

_MAX_OVERTAKEN = 3  # After giving way this often a job runs, so low priority cannot starve.
_HINTS_AT_A_TIME = 16


class Claimed(NamedTuple):
    claims: list[Claim]
    backlog: bool = False
    leaves_backlog: bool = False  # It took from the backlog, and will take no more.


class Claimer:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._late = engine.database.late

    def for_hint(self, hint: AnyHint, empty: JobSet, *, backlog_aware: bool) -> Claimed:
        if (claimed := self._transact(partial(self._for_hint, hint, empty, backlog_aware))).leaves_backlog:
            self.leave_backlog(hint.queue)
        return claimed

    def more(self, empty: JobSet) -> Claimed:
        """The next set of a burst."""

        def claim(tx: Transaction) -> Claimed:
            self._fill(tx, job_set := empty.emptied(), due_jobs.due_lanes(tx, empty.queue))
            return Claimed(job_set.claims, backlog=True)

        return self._transact(claim)

    def decline(self, hint: AnyHint) -> None:
        """Leave what the hint is for to another worker."""

        def send_again(tx: Transaction) -> None:
            if isinstance(hint, BacklogHint):
                tx.hints.append(hint)
                return
            found = due_jobs.lock_hinted(tx, hint)
            tx.read_clock()
            for row in found.rows:
                jobs.send_own_hint(tx, jobs.decode(row))

        self._engine.database.transact(send_again, patience=FOR_EVER)

    def leave_backlog(self, queue: str) -> None:
        """Hint the due jobs that have no hints of their own. A worker does this after its last claim.

        It reads after that claim has committed. So it sees each job whose dispatcher, after its own commit,
        saw an older one unclaimed, and therefore sent no hint.
        """

        def look(tx: Transaction) -> list[BacklogHint]:
            return [BacklogHint(queue, tx.now) for _ in _unhinted(due_jobs.due_lanes(tx, queue))[:1]]

        self._engine.database.send_hints(self._engine.database.read(look, patience=FOR_EVER))

    def find(self, workflow_id: int, slot: int, token: int) -> Claim | None:
        """Another process's claim, if it still stands."""

        def read(tx: Transaction) -> Claim | None:
            if not (job := due_jobs.leased(tx, workflow_id, slot, token)):
                return None
            return Claim(self._engine, job, Snapshot.load(self._engine, tx, workflow_id), None)

        return self._engine.database.read(read)

    def _transact(self, claim: Callable[[Transaction], Claimed]) -> Claimed:
        def work(tx: Transaction) -> Claimed:
            claimed = claim(tx)
            # A cancel cannot reach one of these workflows between our two reads: it would wait for our lock
            # on the job. So the snapshot shows it, or else it is still pending.
            calling = [each for each in claimed.claims if each.ref]
            covered = PendingCancels(tx, [each.snapshot.workflow for each in calling]).covered()
            for each in calling:
                each.cancel_pending = each.job.workflow_id in covered
            return claimed

        return self._engine.database.transact(work, patience=FOR_EVER)

    def _for_hint(self, hint: AnyHint, empty: JobSet, backlog_aware: bool, tx: Transaction) -> Claimed:
        job_set = empty.emptied()
        if isinstance(hint, Hint):
            found, rows = due_jobs.lock_hinted(tx, hint), workflows.read_with_headers(tx, hint[:1])
            now = tx.read_clock()
            # A stale hint claims no other job, or such hints would keep the app's own tasks waiting.
            if not found.rows or (job := jobs.decode(found.rows[0])).due_at > now:
                return Claimed([])
            if not backlog_aware or now - job.due_at <= self._late:
                self._lease(tx, job_set, [job], rows)
                return Claimed(job_set.claims)
            self._lease_or_give_way(tx, job_set, job, rows, lanes := due_jobs.due_lanes(tx, hint.queue))
        else:
            if not (unhinted := _unhinted(lanes := due_jobs.due_lanes(tx, hint.queue))):
                return Claimed([])
            # Just one, since how many more to lock depends on what it is. The hinted are left to their hints.
            ahead = [lane for lane in lanes if lane.priority > unhinted[0].priority]
            self._fill(tx, job_set, ahead + unhinted, most=1)
        if job_set.seconds > SET_SECONDS:  # Such jobs fill no set, and need a message each.
            bursts = job_set.seconds < math.inf
            if not bursts and job_set.claims[0].job.key == hint[:2]:
                return Claimed(job_set.claims)
            for lane in _unhinted(lanes)[:1]:
                for job in due_jobs.lock_due(tx, lane, _HINTS_AT_A_TIME):
                    jobs.send_own_hint(tx, job)
            return Claimed(job_set.claims, backlog=bursts, leaves_backlog=not bursts)
        self._fill(tx, job_set, lanes)
        if isinstance(hint, BacklogHint) and not job_set.room and tx.now - hint.sent_at <= self._late:
            tx.hints.append(BacklogHint(hint.queue, tx.now))  # It came promptly, so others may be idle.
        # A backlog hint whose jobs are all locked has nothing to follow up: whoever locked them does that.
        return Claimed(job_set.claims, backlog=bool(job_set.claims or tx.hints or isinstance(hint, Hint)))

    def _lease_or_give_way(
        self, tx: Transaction, job_set: JobSet, job: Job, rows: Statement, lanes: list[Lane]
    ) -> None:
        """The broker cannot put one hint ahead of another, so a late worker asks the database."""
        if job.overtaken < _MAX_OVERTAKEN:
            self._fill(tx, job_set, [lane for lane in lanes if lane.priority > job.priority], most=1)
        if job_set.claims:
            jobs.send_own_hint(tx, replace(job, overtaken=job.overtaken + 1))
        else:
            self._lease(tx, job_set, [job], rows)

    def _fill(self, tx: Transaction, job_set: JobSet, lanes: list[Lane], most: int | None = None) -> None:
        for lane in lanes:
            if not (room := job_set.room if most is None else most - len(job_set.claims)):
                return
            if locked := due_jobs.lock_due(tx, lane, room):
                rows = workflows.read_with_headers(tx, {job.workflow_id for job in locked})
                tx.flush()
                # A job that does not fit is not to be overtaken by those of the next lane.
                if not self._lease(tx, job_set, locked, rows):
                    return

    def _lease(self, tx: Transaction, job_set: JobSet, locked: list[Job], read: Statement) -> bool:
        """Add to the set those of these jobs that this worker can run. Returns whether all of them fitted."""
        rows = dict(zip(map(itemgetter(-1), read.rows), read.rows, strict=True))
        snapshots: dict[int, Snapshot] = {}
        fitted = True
        for job in locked:
            if job.workflow_id not in rows:  # A caller's transaction has committed a signal after the purge.
                purging.delete_remains(tx, [job.workflow_id])
            elif claim := self._prepare(tx, job, rows[job.workflow_id], snapshots):
                fitted &= job_set.add(tx, claim)
        return fitted

    def _prepare(self, tx: Transaction, job: Job, row: Row, snapshots: dict[int, Snapshot]) -> Claim | None:
        """None for a job that has been left for another worker."""
        if not isinstance(job.role, Role):
            return self._bounce(tx, job, f"does not know jobs of the kind {job.role!r}", "Upgrade it.")
        try:
            if job.workflow_id not in snapshots:
                loaded = workflows.decode_row(row)
                snapshots[job.workflow_id] = Snapshot.of(self._engine, tx, loaded, strict=False)
            definition = (snapshot := snapshots[job.workflow_id]).definition
            if isinstance(definition, UnreadableDefinition) and (
                definition.newer or job.role not in jobs.CANCELS
            ):
                return self._put_aside(tx, job, snapshot.workflow, definition)
            claim = Claim(self._engine, job, snapshot, headers=row[-2])
        except Exception as error:  # Raised from here, it would fail every claim that comes to this job.
            if classify(error):
                raise
            return self._bounce(tx, job, "cannot read the workflow or its handler's options", str(error))
        if claim.ref is None or calls.is_stopped(claim.snapshot.workflow, job, tx.now):
            return claim
        if claim.handler is None:
            advice = "Is its module in Celery's `imports`?"
            return self._bounce(tx, job, f"does not know the handler {claim.ref.name!r}", advice)
        # Its sender did not know the decorator's options. It moves only once, since workers may disagree.
        if (queue := claim.options.queue or "") != job.queue and not job.rerouted:
            jobs.schedule(
                tx, replace(job, queue=queue, priority=RANKS[claim.options.priority], rerouted=True)
            )
            return None
        return claim

    def _put_aside(
        self, tx: Transaction, job: Job, workflow: Workflow, definition: UnreadableDefinition
    ) -> Claim | None:
        if definition.newer or not workflow.half_undone or job.role is Role.RETRY:
            return self._bounce(tx, job, "cannot read the workflow's definition", definition.problem)
        jobs.delete(tx, *job.key)  # It has been cancelled, and a retry of its cleanup needs no earlier job.
        return None

    def _bounce(self, tx: Transaction, job: Job, why: str, advice: str) -> Claim | None:
        log.warning(
            "Workflow %d, %r: this worker %s, and leaves the job for one that does. %s",
            *(job.workflow_id, job.label, why, advice),
        )
        delay = min(0.05 * 2 ** min(job.bounces, 16), 2 * self._engine.settings.reconcile_seconds)
        jobs.schedule(tx, replace(job, bounces=job.bounces + 1, reason="handler"), at=tx.now + micros(delay))
        return None


def _unhinted(lanes: list[Lane]) -> list[Lane]:
    return [lane for lane in lanes if lane.phase == "timed"]
