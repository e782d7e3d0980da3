"""Renewing the leases that this process holds."""

import logging
import math
import threading
import time
from dataclasses import dataclass, field

from ..store.db.database import FOR_EVER, Database
from ..store.db.transaction import Transaction
from ..store.tables import jobs, limits
from ..store.tables.jobs import Job

log = logging.getLogger("queuety_celery")


@dataclass(eq=False, slots=True)
class Lease:
    job: Job
    renewed_at: float
    others: list[Job] = field(default_factory=list)  # The rest of its batch.
    limit: str | None = None  # The concurrency limit under which it holds a place.
    until: float = math.inf  # That place is never renewed past the attempt's deadline.


class LeaseKeeper:
    """One thread, started on first use, renews each lease before a third of it has gone by."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._seconds = database.settings.lease_seconds
        self._held: set[Lease] = set()
        self._lock = threading.Lock()
        self._running = False

    def hold(self, job: Job) -> Lease:
        lease = Lease(job, time.monotonic())
        with self._lock:
            self._held.add(lease)
            if not self._running:
                self._running = True
                threading.Thread(target=self._keep, name="queuety-leases", daemon=True).start()
        return lease

    def drop(self, lease: Lease) -> None:
        with self._lock:
            self._held.discard(lease)

    def _keep(self) -> None:
        while True:
            time.sleep(self._seconds / 12)
            with self._lock:
                held = list(self._held)
                if not held:
                    self._running = False
                    return
            for lease in held:
                if lease in self._held and time.monotonic() - lease.renewed_at > self._seconds / 4:
                    self._renew(lease)

    def _renew(self, lease: Lease) -> None:
        def renew(tx: Transaction) -> bool:
            if lease.limit and began < lease.until:
                limits.renew(tx, limits.Kind.RUNNING, lease.limit, lease.job.token, self._seconds)
            for job in lease.others:
                jobs.renew(tx, job, self._seconds)
            return jobs.renew(tx, lease.job, self._seconds)

        began = time.monotonic()
        try:
            if self._database.transact(renew, patience=FOR_EVER, pool="leases"):
                lease.renewed_at = began
        except Exception:
            log.exception(
                "Workflow %d, %r: the lease was not renewed", lease.job.workflow_id, lease.job.label
            )
