"""A Celery app and its worker, as the executor sees them."""

import contextvars
import os
from operator import attrgetter
from typing import Any

import billiard.common
from celery import Celery
from celery.utils.nodenames import gethostname

from ..errors import Failure
from ..worker.attempt import Attempt
from ..worker.host import Host
from ..worker.sets import Claim
from ..worker.supervisor import Status, StatusFile
from .events import Events, attempt_id
from .facts import WorkerFacts
from .pool_process import stopping, this_process
from .tracing import Tracer

_LIMITS = ("time_limit", "soft_time_limit", "rate_limit")
_limits_of = attrgetter(*_LIMITS)


class CeleryHost(Host):
    def __init__(self, app: Celery) -> None:
        self.facts = WorkerFacts(gethostname())
        self._status_folder: str | None = None
        self.events = Events(app)
        self._app = app
        self._tracer = Tracer(app, self.events)
        self._status_file: StatusFile | None = None
        self._limits_at_start: dict[str, tuple[Any, ...]] = {}

    def stopping(self) -> bool:
        return bool(stopping[0])

    def room(self) -> int:
        return this_process.room()

    def interrupted(self, error: BaseException) -> bool:
        if type(error) is SystemExit:  # A handler's own sys.exit(), unless the pool has had a signal.
            return bool(billiard.common._should_have_exited[0])
        if isinstance(error, Exception):
            return False
        return isinstance(error, KeyboardInterrupt) or type(error).__module__.startswith(
            ("celery.", "greenlet")
        )

    def run(self, attempt: Attempt) -> None:
        status_file = self._status_file
        this_process.count_attempt()
        if status_file:
            status_file.show(attempt.claim)
        try:
            _new_context().run(self._tracer.trace, attempt, self.facts)
        finally:
            if status_file:
                status_file.show(None)

    def report(self, claim: Claim, failure: Failure) -> None:
        _new_context().run(self._tracer.report, claim, failure, self.facts)

    # In the worker's main process

    def worker_started(self, status_folder: str | None) -> None:
        this_process.started()
        self._status_folder = status_folder
        self._limits_at_start = {name: _limits_of(task) for name, task in self._app.tasks.items()}

    def facts_for_pool(self, consumer: Any) -> WorkerFacts:
        events, worker, tasks = consumer.event_dispatcher, consumer.controller, self._app.tasks
        changed = self.facts.task_limits or {}
        for name, at_start in self._limits_at_start.items():
            if name in tasks and (limits := _limits_of(tasks[name])) != changed.get(name, at_start):
                changed = changed | {name: limits}
        self.facts = WorkerFacts(
            consumer.hostname,
            os.getpid(),
            bool(events and events.enabled and (not events.groups or "task" in events.groups)),
            worker.time_limit,
            worker.soft_time_limit,
            changed,
            self._status_folder,
        )
        return self.facts

    def attempt_lost(self, status: Status) -> None:
        if self.facts.sends_events:
            lost = attempt_id(status.workflow_id, status.slot, status.token)
            why = "WorkerLost('Its process died, or was killed at its timeout.')"
            self.events.add("failed", self.facts.hostname, lost, exception=why, traceback=why)

    # In the pool

    def begin_message(self, facts: WorkerFacts) -> None:
        if facts.pid == os.getpid():  # Threads and greenlets share the main process's tasks and facts.
            return
        self.facts = facts
        for name, limits in (facts.task_limits or {}).items():
            vars(self._app.tasks[name]).update(zip(_LIMITS, limits, strict=True))
        if facts.status_folder and not self._status_file and os.getppid() == facts.pid:
            self._status_file = StatusFile(facts.status_folder)

    def end_message(self) -> None:
        this_process.end_message()
        if self.facts.sends_events:
            self.events.flush()


def _new_context() -> contextvars.Context:
    """Outside a worker, as in eager mode, an attempt starts from its caller's context."""
    return contextvars.copy_context() if this_process.context is None else this_process.context.copy()
