"""One run: a client dispatches, faults strike, and the watch looks on, until nothing is left to do."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from random import Random

from queuety_celery import DatabaseUnavailable
from tests.chaos import cases, steps
from tests.chaos.faults import FAULTS, LEASE_SECONDS, Deployment
from tests.chaos.watch import Watch
from tests.support.cluster import Cluster
from tests.support.servers import MySQLServer

WAVE = 250  # Dispatched at once, so that a backlog and its bursts alternate with single hints.
MOST_UNFINISHED = 1000  # So that a recovery's time is not merely a backlog's.
STUCK_SECONDS = 30


def start_cluster(stack, directory):
    mysql = stack.enter_context(MySQLServer(durable=True))
    cluster = Cluster(directory, mysql=mysql, imports=[steps.__name__], lease_seconds=LEASE_SECONDS)
    stack.enter_context(cluster)
    cluster.sql(steps.CREATE_LEDGER)
    return cluster


class Run:
    """Each of `faults` strikes at least once, and they go on until the last workflow is dispatched."""

    def __init__(self, cluster, seed, workflows, faults=FAULTS, calm_seconds=(2, 4), say=print):
        self.cases = cases.draw(cluster.queuety, Random(seed), workflows)
        self.watch = Watch(cluster)
        self.deployment = Deployment(cluster, Random(seed))
        self._queuety = cluster.queuety
        self._seed, self._faults, self._calm_seconds, self._say = seed, faults, calm_seconds, say
        self._dispatched = 0
        self._struck = 0
        self._stop = threading.Event()

    def play(self):
        self._queuety.list_workflows()  # Creates the tables that the watch reads.
        with ThreadPoolExecutor() as pool:
            try:
                threads = [pool.submit(self._dispatch), pool.submit(self._strike)]
                while time.monotonic() - self.watch.moved_at < STUCK_SECONDS:
                    ended = [thread.result() for thread in threads if thread.done()]
                    self.watch.look()
                    if len(ended) == len(threads) and self.watch.idle:
                        break
                    time.sleep(0.25)
            finally:
                self._stop.set()

    @property
    def dispatched(self):
        return self.cases[: self._dispatched]

    def _dispatch(self):
        random, late = Random(self._seed), []
        size = min(WAVE, len(self.cases) // (len(self._faults) + 1) or 1)
        for start in range(0, len(self.cases), size):
            # However quick the machine, some of the work is kept for each kind of fault.
            faults_first = start * (len(self._faults) + 1) // len(self.cases)
            while self.watch.unfinished > MOST_UNFINISHED or self._struck < faults_first:
                if self._stop.wait(0.05):
                    return
            due, late = late, []
            for case in self.cases[start : start + size]:
                keyed = case.builder.idempotency_key(f"case {self._dispatched}")
                case.workflow_id = self._insist(partial(keyed.dispatch, case.payload))
                self._dispatched += 1
                if case.follow_up:
                    random.choice([due, late]).append(
                        partial(case.follow_up, self._queuety, case.workflow_id)
                    )
            for follow_up in due:
                self._insist(follow_up)
            self._stop.wait(0.3)
        for follow_up in late:
            self._insist(follow_up)

    def _insist(self, call):
        while True:
            try:
                return call()
            except DatabaseUnavailable:
                if self._stop.wait(0.1):
                    raise

    def _strike(self):
        random, began = Random(self._seed), time.monotonic()
        while True:
            for fault in random.sample(self._faults, len(self._faults)):
                if self._stop.wait(random.uniform(*self._calm_seconds)):
                    return
                if self._struck >= len(self._faults) and self._dispatched == len(self.cases):
                    return
                self._struck += 1
                time.sleep(0.1)  # A wave that waited for this fault is under way by then.
                struck_at = time.monotonic()
                self._say(
                    f"{struck_at - began:5.0f} s  {fault.replace('_', ' '):18}"
                    f"{self._dispatched:6} dispatched, {self.watch.unfinished} unfinished"
                )
                getattr(self.deployment, fault)()
                self.watch.follow(fault, struck_at)
