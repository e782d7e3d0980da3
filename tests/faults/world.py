"""An installation in which one process runs at a time, so that its transactions come in a fixed order.

The test's process is the broker and the clock. A forked child is the caller, the worker and the
reconciler, and is replaced when it dies. It learns of work by hints alone.
"""

import gc
import logging
import multiprocessing
import signal
import time
from collections import deque

from queuety_celery.store.db.sql import micros
from queuety_celery.store.db.transaction import BacklogHint
from queuety_celery.worker.upkeep.reconciler import HORIZON_PERIODS, Reconciler
from tests.faults import injection

SETTINGS = {"lease_seconds": 12, "reconcile_seconds": 5, "burst_seconds": 3}
_PERIOD = SETTINGS["reconcile_seconds"]
_MAX_PASSES = 40
_DIED = object()


class World:
    """`fault` strikes at the transaction numbered `at`. With a `backlog`, every message arrives late."""

    def __init__(self, queuety, sql, *, backlog, fault, at=None):
        self.queuety, self.sql = queuety, sql
        self.deadly = fault.kills
        self.transactions = []  # What each one changed.
        self.fired = self.deaths = self.resent = 0
        self._backlog, self._fault, self._at = backlog, fault, at
        self._clock = 0
        self._queue, self._countdowns = deque(), []
        self._child = self._pipe = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._child:
            self._child.kill()
            self._bury()

    def call(self, method, *arguments, **keywords):
        """Call the client, and again if the caller dies."""
        while (result := self._ask("call", method, arguments, keywords)) is _DIED:
            pass
        return result

    def run_until(self, condition):
        for _ in range(_MAX_PASSES):
            while self._queue:
                self._deliver(*self._queue.popleft())
            if condition():
                return
            self._clock += _PERIOD
            self._queue += [("run", hint) for due, hint in self._countdowns if due <= self._clock]
            self._countdowns = [(due, hint) for due, hint in self._countdowns if due > self._clock]
            self._ask("tick")
        raise AssertionError(f"Stuck after {_MAX_PASSES} passes: {self.queuety.list_workflows()}")

    def _deliver(self, kind, *arguments):
        """A message is acknowledged on receipt, so it dies with its worker."""
        if self._backlog and kind == "run":
            self._clock += SETTINGS["burst_seconds"] + 1
        result = self._ask(kind, *arguments)
        if kind == "marker_arrived" and result is not _DIED:
            self.resent += result

    def _ask(self, *request):
        if not self._child:
            self._pipe, theirs = multiprocessing.Pipe()
            self._child = multiprocessing.get_context("fork").Process(
                target=_serve, args=(self.queuety, theirs)
            )
            self._child.start()
            theirs.close()
        self._clock += 0.001
        strike_in = None if self._at is None else self._at - len(self.transactions)
        self._pipe.send((self._clock, self._fault, strike_in, request))
        try:
            while (message := self._pipe.recv())[0] != "result":
                self._hear(*message)
        except EOFError:
            assert self._bury() == -signal.SIGKILL, "The process raised: see its standard error"
            self.deaths += 1
            return _DIED
        return message[1]

    def _hear(self, kind, content):
        match kind:
            case "commit":
                self.transactions.append(content)
            case "fault":
                self.fired += 1
            case "marker":
                self._queue.append(("marker_arrived", *content))
            case "hints":
                for hint in content:
                    if isinstance(hint, BacklogHint) or not hint.delay:
                        self._queue.append(("run", hint))
                    elif hint.delay <= HORIZON_PERIODS * _PERIOD:
                        self._countdowns.append((self._clock + hint.delay, hint))

    def _bury(self):
        child, self._child = self._child, None
        child.join()
        self._pipe.close()
        return child.exitcode


def _serve(queuety, pipe):
    def fault_for(changes):
        nonlocal commits
        pipe.send(("commit", changes))
        commits += 1
        if commits - 1 != strike_in:
            return None
        pipe.send(("fault", None))
        return fault

    injection.install(fault_for)
    logging.disable()
    gc.disable()  # A collection would copy every page that the fork shares.
    # The length of a burst and the size of a set would otherwise depend on how busy the machine is.
    time.monotonic = time.perf_counter = lambda: 1.0
    engine = queuety._engine
    engine.database.send_hints = lambda hints: pipe.send(("hints", list(hints)))
    reconciler = Reconciler(engine, lambda *marker: pipe.send(("marker", marker[:2])))
    actions = {
        "call": lambda method, arguments, keywords: getattr(queuety, method)(*arguments, **keywords),
        "run": queuety._runtime.executor.run,
        "tick": lambda: reconciler.tick(by_beat=True),
        "marker_arrived": reconciler.marker_arrived,
    }
    while True:
        clock, fault, strike_in, (action, *arguments) = pipe.recv()
        engine.database.dialect.offset, commits = micros(clock), 0
        pipe.send(("result", actions[action](*arguments)))
