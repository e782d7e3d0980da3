"""Several quick items of one fan-out, run one after another and committed together.

The batch breaks up as soon as an item fails, writes through its connection, or turns out to be slow:
what has finished is committed, and what has not started is handed back.
"""

from __future__ import annotations

import threading
from collections import deque
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from ..engine import calls
from ..engine.outcomes import Returned
from ..engine.transition import Transition
from ..store.db.database import FOR_EVER
from ..store.tables.jobs import Job
from .attempt import Attempt
from .burst import Burst

if TYPE_CHECKING:
    from .runner import Report, Runner


class Batch:
    def __init__(self, runner: Runner, transition: Transition) -> None:
        self._runner = runner
        self._snapshot = transition.snapshot
        self._waiting = deque(transition.taken)
        self._finished: list[Returned] = []
        self._lock = threading.Lock()  # Between this thread and the watchdog.

    def run(self, burst: Burst | None, report: Report) -> Transition | None:
        engine, snapshot, taken = self._runner.engine, self._snapshot, list(self._waiting)
        ref = calls.handler_of(snapshot.definition, taken[0])
        handler, options = engine.find_handler(ref), engine.options(ref, snapshot.definition)
        inputs = engine.database.read(lambda tx: calls.arguments(snapshot, taken, tx), patience=FOR_EVER)
        if not (handler and inputs):
            return None
        watchdog = threading.Timer(engine.settings.burst_seconds, self._break_up)
        watchdog.daemon = True
        watchdog.start()
        try:
            for arguments in inputs:
                if not (job := self._next()):
                    break
                attempt = Attempt(self._runner, job, snapshot, handler, options)
                result = attempt.call(arguments)
                if isinstance(result, Returned) and not attempt.running.transaction:
                    if self._put_by(result):
                        attempt.log_success()
                        report.note(job, None)
                        continue
                    result = replace(result, earlier=self._take_finished())
                transition = attempt.conclude(result, None if self._waiting else burst)
                report.note(job, attempt.failure)
                return transition
            return None
        finally:
            watchdog.cancel()
            self._break_up()

    def _next(self) -> Job | None:
        with self._lock:
            return self._waiting.popleft() if self._waiting else None

    def _put_by(self, result: Returned) -> bool:
        """Keep a result for the commit of a later item, if there is going to be one."""
        with self._lock:
            if more := bool(self._waiting):
                self._finished.append(result)
            return more

    def _take_finished(self) -> list[Returned]:
        with self._lock:
            finished, self._finished = self._finished, []
            return finished

    def _break_up(self) -> None:
        with self._lock:
            unstarted, self._waiting = self._waiting, deque()
        if finished := self._take_finished():
            last = replace(finished[-1], earlier=finished[:-1])
            self._runner.commit(last.job, None, lambda transition: calls.returned(transition, last))
        for job in unstarted:
            self._runner.commit(job, None, partial(calls.hand_back, job=job))
