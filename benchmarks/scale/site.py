"""One installation at its defaults: a durable database server, a broker, a warm worker and a client."""

import json
import os
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from celery import Celery

from benchmarks.figures import WORKERS
from benchmarks.scale import steps
from queuety_celery import Queuety
from tests.support.processes import Process
from tests.support.servers import MySQLServer, RedisServer
from tests.support.waiting import wait_until

ROOT = Path(__file__).parents[2]
DATABASE = "bench"
PATIENCE = 600


class Report(NamedTuple):
    at: float
    pid: int


@contextmanager
def open_site():
    with MySQLServer(durable=True) as mysql, RedisServer() as redis, ExitStack() as cleanup:
        broker, database = f"{redis.url}/0", mysql.url(mysql.create_database(DATABASE))
        addresses = {"BENCH_BROKER": broker, "BENCH_DATABASE": database, "BENCH_REPORTS": f"{redis.url}/1"}
        command = [sys.executable, "-m", "celery", "-A", "benchmarks.scale.worker", "worker", "-c", WORKERS]
        worker = Process(command, redis.directory / "worker.log", cwd=ROOT, env=os.environ | addresses)
        cleanup.callback(worker.kill)
        queuety = Queuety(Celery("scale", broker=broker), database_url=database)
        cleanup.callback(queuety.close)
        site = Site(mysql, redis, worker, queuety)
        try:
            site.warm_up()
            yield site
        except Exception as error:
            error.add_note(f"The end of the worker's log:\n{worker.log[-4000:]}")
            raise


class Site:
    def __init__(self, mysql, redis, worker, queuety):
        self.mysql, self.redis, self.worker, self.queuety = mysql, redis, worker, queuety

    def chain(self, length):
        builder = self.queuety.workflow(f"chain{length}")
        for _ in range(length - 1):
            builder = builder.then(steps.add_key)
        return builder.then(steps.report)

    def warm_up(self):
        """Run untimed workflows until every worker process has finished one."""
        chain, warm = self.chain(3), set()

        def all_are_warm():
            warm.update(self.wait_for(each, timeout=60).pid for each in [chain.dispatch() for _ in range(20)])
            return len(warm) >= WORKERS

        wait_until(all_are_warm, f"{WORKERS} worker processes to take work", timeout=60)

    def time(self, builder, count=1):
        """The seconds from the first of `count` dispatches until all have reached their last step."""
        start = time.time()
        ids = [builder.dispatch({"user": 1}) for _ in range(count)]
        return max(self.wait_for(each).at for each in ids) - start

    def wait_for(self, workflow_id, timeout=PATIENCE):
        return wait_until(lambda: self.report_of(workflow_id, 2), f"workflow {workflow_id}", timeout=timeout)

    def report_of(self, workflow_id, seconds):
        """What the workflow's last step reported, or None after `seconds`. Raises if any has failed."""
        if popped := self._reports.blpop(steps.report_key(workflow_id), seconds):
            return Report(*json.loads(popped[1]))
        if failed := self.queuety.list_workflows(status="failed", limit=1):
            self.queuety.result(failed[0].workflow_id)
        return None

    def value(self, query):
        """The one value that a query selects."""
        [(value,)] = self.mysql.execute(query, database=DATABASE)
        return value

    def memory(self, field):
        """Megabytes by worker process, the main one too: `VmRSS` is now, `VmHWM` the peak. Linux only."""
        sizes = {}
        for status in Path("/proc").glob("[0-9]*/status"):
            with suppress(ProcessLookupError):
                if os.getpgid(pid := int(status.parent.name)) == self.worker.pid:
                    fields = dict(line.split(":", 1) for line in status.read_text().splitlines())
                    sizes[pid] = int(fields[field].split()[0]) * 1024 / 1e6
        return sizes

    @cached_property
    def _reports(self):
        return self.redis.client(1)
