"""Watching the database from outside: how much is left, and how long each recovery takes."""

import time
from dataclasses import dataclass

import pymysql

UNFINISHED = "finished_at IS NULL OR cleanup = 'running'"
# A due job that is still `timed` has no hint of its own, and waits for a worker all the same.
DUE_OR_RUNNING = "phase IN ('hinted', 'leased') OR phase = 'timed' AND due_at <= UNIX_TIMESTAMP(NOW(6)) * 1e6"


@dataclass
class Recovery:
    """From a fault until the end of every job that was due or running when its victim came back."""

    fault: str
    struck_at: float
    jobs: set
    seconds: float | None = None


class Watch:
    def __init__(self, cluster):
        self._cluster = cluster
        self.recoveries = []
        self.unfinished = 0
        self.moved_at = time.monotonic()
        self._jobs = set()

    def follow(self, fault, struck_at):
        self.recoveries.append(Recovery(fault, struck_at, self._read_jobs(DUE_OR_RUNNING)))

    def look(self):
        open_recoveries = [recovery for recovery in self.recoveries if recovery.seconds is None]
        try:
            jobs = self._read_jobs("TRUE")
            [(self.unfinished,)] = self._cluster.sql(
                f"SELECT COUNT(*) FROM queuety_workflows WHERE {UNFINISHED}"
            )
        except pymysql.OperationalError:  # The database is the victim.
            return
        if jobs != self._jobs:
            self._jobs, self.moved_at = jobs, time.monotonic()
        for recovery in open_recoveries:
            if recovery.jobs.isdisjoint(jobs):
                recovery.seconds = time.monotonic() - recovery.struck_at

    @property
    def idle(self):
        return not self.unfinished and not self._jobs

    def _read_jobs(self, condition):
        query = f"SELECT workflow_id, slot, step_seq FROM queuety_jobs WHERE {condition}"
        return set(self._cluster.sql(query))
