"""The release whose tables are version 0001, from this repository's history, in processes of its own."""

import contextlib
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from tests.support.cluster import ROOT
from tests.support.waiting import wait_until
from tests.upgrade import flows
from tests.upgrade.databases import query

COMMIT = "303dd8806a44d1270e17a9f638209bb2024a2579"
BUSY = ("hinted", "leased")


class OldRelease:
    def __init__(self, folder):
        archive = subprocess.run(["git", "archive", COMMIT, "queuety_celery"], cwd=ROOT, capture_output=True)
        assert archive.returncode == 0, f"These tests need a clone with its history: {archive.stderr}"
        subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
        self.folder = folder
        self.package = str(folder / "queuety_celery")

    def variables(self, journal, *first_on_path):
        path = os.pathsep.join(str(folder) for folder in (*first_on_path, self.folder, ROOT))
        return {"PYTHONPATH": path, flows.JOURNAL_VARIABLE: str(journal)}

    @contextlib.contextmanager
    def client(self):
        """Start `old_client`, and give a function that makes a call in it."""

        def answer():
            line = process.stdout.readline()
            assert line, "The old release's process has ended. See its stderr."
            return json.loads(line)

        def call(name, database_url, *arguments, broker_url="memory://"):
            print(json.dumps([name, database_url, broker_url, arguments]), file=process.stdin, flush=True)
            return answer()

        with subprocess.Popen(
            [sys.executable, "-m", "tests.upgrade.old_client"],
            cwd=self.folder,
            env=os.environ | self.variables(os.devnull),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as process:
            try:
                assert answer() == self.package
                yield call
            finally:
                process.kill()


@dataclass
class Remains:
    """What the old release left. Tests work on copies of it."""

    database_url: str
    journal: Path
    ids: dict  # By the case's name.
    exports: dict  # Of all workflows, by id.
    hints: list  # The messages that were still in the broker, on the queue `flows.LATER`.


def leave_in_flight(release, call, cluster, url):
    """Take every case as far as the old release's worker gets, then kill it, and let its leases expire."""
    journal, broker_url = cluster.directory / "journal", cluster.config["broker_url"]
    journal.touch()
    worker = cluster.start_worker(
        pool="threads",
        concurrency=len(flows.CASES),
        env={**release.variables(journal, cluster.directory), flows.OLD_WORKER_VARIABLE: "1"},
        database_url=url,
        burst_seconds=10,
        reconcile_seconds=600,
    )
    ids = {}
    soon = round((time.time() + 3_600) * 1e6)
    active = f"SELECT phase FROM queuety_jobs WHERE LENGTH(queue) = 0 AND phase IN {BUSY} AND due_at < {soon}"

    def only_hung_jobs_are_left():
        hung = sum(flows.CASES[name].hangs for name in ids)
        return query(url, active) == [("leased",)] * hung and len(flows.journal(journal, "hung")) == hung

    for name in flows.CASES:
        if name.startswith("behind"):  # The one before it must have taken the place.
            wait_until(only_hung_jobs_are_left, "the old worker to be idle")
        ids[name] = call("dispatch", url, name, broker_url=broker_url)
    wait_until(only_hung_jobs_are_left, "the old worker to be idle")
    call("steer", url, ids, broker_url=broker_url)
    wait_until(only_hung_jobs_are_left, "the old worker to be idle")
    worker.kill()

    exports = {each["workflow_id"]: each for each in call("export", url)}
    with cluster.redis.client() as redis:
        hints = redis.lrange(flows.LATER, 0, -1)
    [(expiry,)] = query(url, "SELECT MAX(lease_until) FROM queuety_jobs")
    wait_until(lambda: time.time() > expiry / 1e6 + 0.1, "the leases to expire")
    return Remains(url, journal, ids, exports, hints)
