"""One installation at its defaults: a durable database server, a broker, a warm worker and a client."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from urllib.error import URLError
from urllib.request import urlopen

from celery import Celery

from benchmarks.figures import WORKERS
from benchmarks.scale import steps
from queuety_celery import Queuety
from tests.support.processes import Process
from tests.support.servers import HOST, MySQLServer, RedisServer, free_port
from tests.support.waiting import wait_until

ROOT = Path(__file__).parents[2]
DATABASE = "bench"
PATIENCE = 600


class Report(NamedTuple):
    at: float
    pid: int


@contextmanager
def open_site(slots=WORKERS, **variables):
    """`variables` are added to the worker's environment."""
    with MySQLServer(durable=True) as mysql, RedisServer() as redis, ExitStack() as cleanup:
        broker, database = f"{redis.url}/0", mysql.url(mysql.create_database(DATABASE))
        addresses = {"BENCH_BROKER": broker, "BENCH_DATABASE": database, "BENCH_REPORTS": f"{redis.url}/1"}
        worker = _celery(["worker", "-c", slots], redis.directory / "worker.log", addresses | variables)
        cleanup.callback(worker.kill)
        queuety = Queuety(Celery("scale", broker=broker), database_url=database)
        cleanup.callback(queuety.close)
        site = Site(mysql, redis, worker, queuety, addresses)
        try:
            site.warm_up()
            yield site
        except Exception as error:
            error.add_note(f"The end of the worker's log:\n{worker.log[-4000:]}")
            raise


def _celery(arguments, log_path, variables):
    command = [sys.executable, "-m", "celery", "-A", "benchmarks.scale.worker", *arguments]
    return Process(command, log_path, cwd=ROOT, env=os.environ | variables)


def megabytes(pid, field):
    """A process's resident memory: `VmRSS` is now, `VmHWM` the peak. Linux only."""
    fields = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(fields[field].split()[0]) * 1024 / 1e6


class Site:
    def __init__(self, mysql, redis, worker, queuety, addresses):
        self.mysql, self.redis, self.worker, self.queuety = mysql, redis, worker, queuety
        self.failures_expected_up_to = 0
        self._addresses = addresses

    @contextmanager
    def flower(self):
        """Yield the address of a Flower that has served nothing but its health check."""
        port = free_port()
        variables = self._addresses | {"FLOWER_UNAUTHENTICATED_API": "true"}
        arguments = ["flower", f"--address={HOST}", f"--port={port}"]
        flower = _celery(arguments, self.redis.directory / "flower.log", variables)
        address = f"http://{HOST}:{port}"

        def answers():
            with suppress(URLError), urlopen(f"{address}/healthcheck", timeout=10):
                return True

        try:
            flower.wait_until_ready(answers)
            yield address
        finally:
            flower.kill()

    @contextmanager
    def beat(self):
        arguments = ["beat", f"--schedule={self.redis.directory}/schedule"]
        beat = _celery(arguments, self.redis.directory / "beat.log", self._addresses)
        try:
            yield
        finally:
            beat.kill()

    @contextmanager
    def extra_worker(self, queue, slots=WORKERS):
        arguments = ["worker", "-c", slots, "-Q", queue, "-n", queue]
        worker = _celery(arguments, self.redis.directory / "extra.log", self._addresses)
        try:
            yield
        finally:
            worker.kill()

    def python(self, *arguments):
        """Run a new interpreter that knows this site's addresses, and return what it printed."""
        command = [sys.executable, *map(str, arguments)]
        return subprocess.check_output(command, cwd=ROOT, env=os.environ | self._addresses, timeout=60)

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
        failed = self.queuety.list_workflows(status="failed", limit=1)
        if failed and failed[0].workflow_id > self.failures_expected_up_to:
            self.queuety.result(failed[0].workflow_id)
        return None

    def value(self, query):
        """The one value that a query selects."""
        [(value,)] = self.mysql.execute(query, database=DATABASE)
        return value

    def memory(self, field):
        """Megabytes by worker process, the main one too."""
        sizes = {}
        for status in Path("/proc").glob("[0-9]*/status"):
            with suppress(ProcessLookupError):
                if os.getpgid(pid := int(status.parent.name)) == self.worker.pid:
                    sizes[pid] = megabytes(pid, field)
        return sizes

    @cached_property
    def _reports(self):
        return self.redis.client(1)
