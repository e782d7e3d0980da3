"""Renewing the leases that this process holds."""

import logging
import threading
import time
from collections.abc import Collection

from ..store.db.database import FOR_EVER, Database
from ..store.db.transaction import Transaction
from ..store.tables import jobs, limits
from .burst import Burst
from .sets import Claim

log = logging.getLogger("queuety_celery")


class LeaseKeeper:
    """One thread, started on first use, renews each lease before a third of it has gone by."""

    def __init__(self, database: Database) -> None:
        self.bursts: set[Burst] = set()
        self._database = database
        self._seconds = database.settings.lease_seconds
        self._lock = threading.Lock()
        self._running = False

    def add(self, burst: Burst) -> None:
        with self._lock:
            self.bursts.add(burst)
            if not self._running:
                self._running = True
                threading.Thread(target=self._keep, name="queuety-leases", daemon=True).start()

    def still_holds(self, claim: Claim) -> bool:
        """After a freeze, a job that has not started may be somebody else's."""
        if time.monotonic() - claim.renewed_at < self._seconds / 2:
            return True
        self._renew([claim])
        return bool(self._database.read(lambda tx: jobs.holder_status(tx, claim.job), patience=FOR_EVER))

    def _keep(self) -> None:
        while True:
            time.sleep(self._seconds / 12)
            with self._lock:
                if not (bursts := list(self.bursts)):
                    self._running = False
                    return
            overdue = time.monotonic() - self._seconds / 4
            due = [claim for burst in bursts for claim in list(burst.leased) if claim.renewed_at < overdue]
            try:
                for start in range(0, len(due), 500):
                    self._renew(due[start : start + 500])
            except Exception:
                log.exception("The leases of %d jobs were not renewed", len(due))

    def _renew(self, claims: Collection[Claim]) -> None:
        def renew(tx: Transaction) -> set[jobs.Key]:
            for claim in claims:
                if claim.limit and began < claim.limit_until:
                    limits.renew(tx, limits.Kind.RUNNING, claim.limit, claim.job.token, self._seconds)
            return jobs.renew(tx, [(*claim.job.key, claim.job.token) for claim in claims], self._seconds)

        began = time.monotonic()
        renewed = self._database.transact(renew, patience=FOR_EVER, renewal=True)
        for claim in claims:
            if claim.job.key in renewed:
                claim.renewed_at = began
