"""A set: the jobs that a worker leases together, runs one after another, and commits together."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass, field, replace

from ..definition.model import HandlerRef
from ..definition.options import Options
from ..definition.registry import Handler
from ..engine import calls
from ..engine.core import Engine
from ..engine.snapshot import Snapshot
from ..engine.steps import kind_of
from ..store.db.transaction import Transaction
from ..store.tables import jobs
from ..store.tables.jobs import CALL, Job, Role

MAX_JOBS = 100
SET_SECONDS = 0.01  # A set's handlers are expected to take no longer than this in all.
_ENGINE_JOB_SECONDS = 0.0002


class Claim:
    """A job, with all that is needed to run it."""

    def __init__(self, engine: Engine, job: Job, snapshot: Snapshot, headers: str | None) -> None:
        self.job = job
        self.snapshot = snapshot
        self.headers = headers
        self.ref: HandlerRef | None = calls.handler_of(snapshot.definition, job)
        self.handler: Handler | None = engine.find_handler(self.ref) if self.ref else None
        self.options = engine.options(self.ref, snapshot.definition) if self.ref else Options()
        self.arguments: list[str] | None = None  # As stored. An item's are read with those of its set.
        self.cancel_pending = False  # A cancel covers its workflow, and has not reached it yet.
        self.renewed_at = time.monotonic()
        self.limit: str | None = None  # The concurrency limit under which it holds a place.
        self.limit_until = math.inf  # That place is never renewed past the attempt's timeout.


class HandlerTimings:
    """How long this process has seen each handler take."""

    def __init__(self, burst_seconds: float) -> None:
        self._burst_seconds = burst_seconds
        self.seconds: dict[str, float] = {}  # Only of those that end within a burst.

    def note(self, name: str, seconds: float) -> None:
        if seconds >= self._burst_seconds:
            self.seconds.pop(name, None)
        else:  # A moving average, so that one pause of the process does not shrink the next sets.
            self.seconds[name] = 0.9 * self.seconds.get(name, seconds) + 0.1 * seconds


@dataclass(slots=True, eq=False)
class JobSet:
    """Fills up inside one transaction. If that is repeated, so is the filling, from `emptied()`."""

    engine: Engine
    timings: HandlerTimings
    queue: str
    claim_limit: int
    takes_any_first: bool = False  # Its first job may be one that has to run alone.
    claims: list[Claim] = field(default_factory=list)
    seconds: float = 0.0
    workflow_ids: set[int] = field(default_factory=set)

    def emptied(self) -> JobSet:
        return replace(self, claims=[], seconds=0.0, workflow_ids=set())

    @property
    def room(self) -> int:
        """How many more jobs would fit, if they were like those so far."""
        left = self.claim_limit - len(self.claims)
        if not self.seconds:
            return left
        return min(left, int(max(SET_SECONDS - self.seconds, 0) * len(self.claims) / self.seconds))

    def add(self, tx: Transaction, claim: Claim, *, shared: bool = False) -> bool:
        """Lease the job, if it fits. `shared` says that the worker holds other jobs already."""
        job, claims, seconds = claim.job, self.claims, self._expected_seconds(claim)
        if len(claims) >= self.claim_limit or job.queue != self.queue:
            return False
        if claims:
            if self.seconds + seconds > SET_SECONDS or not self._may_join_its_workflow(claim):
                return False
        elif seconds == math.inf and not self.takes_any_first:
            return False
        lease = self.engine.settings.lease_seconds
        if len(claims) == 1 and not claims[0].job.shared:
            claims[0].job.shared = True
            jobs.put(tx, claims[0].job, "leased", lease)
        job.attempts, job.shared = job.attempts + 1, shared or bool(claims)
        job.reason = "limit" if job.reason == "limit" else None
        jobs.put(tx, job, "leased", lease)
        claims.append(claim)
        self.seconds += seconds
        if job.slot >= CALL:
            self.workflow_ids.add(job.workflow_id)
        return True

    def add_successor(self, tx: Transaction, before: Claim, job: Job, snapshot: Snapshot) -> bool:
        job.due_at = before.job.due_at  # If it takes over that job's row, no index entry changes.
        claim = Claim(self.engine, job, snapshot, before.headers)
        if not (taken := self.add(tx, claim, shared=before.job.shared)):
            job.due_at = 0
        return taken

    def _expected_seconds(self, claim: Claim) -> float:
        """Infinite for a job that must run alone."""
        options, job = claim.options, claim.job
        if (
            job.alone
            or options.max_attempts == 1
            or options.timeout
            or options.limited
            or job.reason == "limit"
        ):
            return math.inf
        if claim.ref is None:
            return _ENGINE_JOB_SECONDS
        return self.timings.seconds.get(claim.ref.name, math.inf) if claim.handler else math.inf

    def _may_join_its_workflow(self, claim: Claim) -> bool:
        """Of one workflow's handlers, only items that must all run are taken together."""
        job = claim.job
        if job.slot < CALL or job.workflow_id not in self.workflow_ids:
            return True
        if job.role is not Role.ITEM:
            return False
        step = claim.snapshot.definition.steps[job.position]
        return kind_of(step).runs_every_item(step)
