"""Taking a lease on a job: the hinted one, or one that is more urgent."""

import time
from typing import NamedTuple

from ..definition.options import RANKS, Priority
from ..engine.core import Engine
from ..engine.transition import Snapshot
from ..store.db.database import FOR_EVER
from ..store.db.transaction import Hint, Statement, Transaction
from ..store.tables import claiming, due_jobs
from ..store.tables.jobs import Job

_MAX_PASSES_FOR_PRIORITY = 3  # After giving way this often a job runs, so low priority cannot starve.
_PRIORITY_PROBE_SECONDS = 0.05


class Claim(NamedTuple):
    job: Job
    snapshot: Snapshot
    lateness: float


class Claims:
    def __init__(self, engine: Engine) -> None:
        self._database = engine.database
        self._definitions = engine.definitions
        self._lease_seconds = engine.settings.lease_seconds
        self._probed_at = 0.0

    def hinted(self, hint: Hint) -> Claim | None:
        """None if the job is gone, taken or not yet due."""
        token = claiming.new_token()
        rows = self._database.transact(
            lambda tx: claiming.claim(tx, hint, token, self._lease_seconds), patience=FOR_EVER
        ).rows
        return self._with_definition(claiming.claimed(hint, token, rows[0])) if rows else None

    def alike(self, like: Claim, workflow_ids: list[int]) -> list[Claim]:
        """The jobs of these workflows that are for the same step, and have not been tried yet."""
        job, definition, token = like.job, like.snapshot.workflow.definition, claiming.new_token()
        locked: list[int] = []

        def claim(tx: Transaction) -> Statement:
            # Chosen once: a repeat must wait for these rows, which a COMMIT that got no reply may still hold.
            locked[:] = locked or claiming.lock_unlocked(tx, workflow_ids)
            return claiming.claim_alike(tx, job, definition, locked, token, self._lease_seconds)

        rows = self._database.transact(claim, patience=FOR_EVER).rows
        return [self._with_definition(claiming.claimed_alike(job, token, row)) for row in rows]

    def more_urgent_than(self, job: Job) -> Claim | None:
        """The broker cannot put our hints ahead of others, so a late worker asks the database."""
        higher = range(RANKS[Priority.URGENT], job.priority, -1)
        recently = time.monotonic() - self._probed_at < _PRIORITY_PROBE_SECONDS
        if recently or not higher or job.passes >= _MAX_PASSES_FOR_PRIORITY:
            return None
        if hint := self._database.read(
            lambda tx: due_jobs.most_urgent(tx, job.queue, higher), patience=FOR_EVER
        ):
            return self.hinted(hint)
        self._probed_at = time.monotonic()
        return None

    def _with_definition(self, claimed: claiming.Claimed) -> Claim:
        job, lateness, loaded = claimed
        definition = self._definitions.cached(loaded.workflow) or self._database.read(
            lambda tx: self._definitions.of(tx, loaded.workflow), patience=FOR_EVER
        )
        return Claim(job, Snapshot(loaded.workflow, loaded.revision, definition, loaded.state), lateness)
