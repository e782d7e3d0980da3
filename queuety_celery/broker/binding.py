"""What `Queuety(app)` adds to a Celery app: its tasks, a beat entry and two bootsteps."""

import logging
import threading
from collections.abc import Callable
from datetime import timedelta
from functools import cached_property
from typing import Any

from celery import Celery, bootsteps, schedules

from ..errors import QueuetyError
from ..settings import Settings
from ..store.db.transaction import Hint
from .hints import MARKER, RECONCILE, RUN
from .reconnecting import ForgetDeadChannel
from .runtime import Runtime

log = logging.getLogger("queuety_celery")

_A_YEAR = 366 * 86_400
# An option left unset would come from the host's settings. Leases do the recovering, and a step's own
# `timeout` does the limiting.
TASK_OPTIONS: dict[str, Any] = {
    "shared": False,
    "ignore_result": True,
    "store_errors_even_if_ignored": False,
    "track_started": False,
    "acks_late": False,
    "retry_on_worker_lost": False,
    "rate_limit": 0,
    "soft_time_limit": _A_YEAR,
    "time_limit": _A_YEAR,
}


class AttemptFailed(QueuetyError):
    """Makes a failed attempt show as a failed task. The failure itself is already committed."""


class _ReconcilePeriod(schedules.schedule):  # type: ignore[misc]
    """An interval that is read from the settings only when beat asks for it."""

    def __init__(self, settings: Callable[[], Settings]) -> None:
        schedules.BaseSchedule.__init__(self)
        self._settings = settings

    @cached_property
    def run_every(self) -> timedelta:
        return timedelta(seconds=self._settings().reconcile_seconds)

    def __reduce__(self) -> tuple[Any, ...]:
        return schedules.schedule, (self.run_every,)


def bind(app: Celery, runtime: Callable[[], Runtime], settings: Callable[[], Settings]) -> None:
    def run(*hints: list[int]) -> str:
        runner, hinted = runtime().runner, [Hint(hint[0], hint[1], hint[2]) for hint in hints]
        if runner.host.stopping():  # A pool may still start what it had prefetched.
            runner.decline(hinted)
            return "left for another worker"
        report = runner.run(hinted)
        if report.failure:
            workflow_id, failure = report.failure
            raise AttemptFailed(f"Workflow {workflow_id}: {failure}\n\n{failure.traceback or ''}".rstrip())
        return ", ".join(f"{label} #{workflow_id}" for workflow_id, label in report.ran) or "nothing to do"

    def marker(queue: str, sent_at: int) -> str:
        return f"re-sent {runtime().reconciler.marker_arrived(queue, sent_at)} hints"

    def reconcile() -> str:
        return "made a pass" if runtime().reconciler.tick(by_beat=True) else "no pass was due"

    def schedule(**_: Any) -> None:
        # In place, as add_periodic_task does: Django's CELERY_BEAT_SCHEDULE would hide an assignment.
        app.conf.beat_schedule[RECONCILE] = {
            "task": RECONCILE,
            "schedule": _ReconcilePeriod(settings),
            "options": {"ignore_result": True},
        }

    for name, function in {RUN: run, MARKER: marker, RECONCILE: reconcile}.items():
        app.task(name=name, **TASK_OPTIONS)(function)
    app.steps["worker"].add(_stand_in(runtime))
    app.steps["consumer"].add(ForgetDeadChannel)
    # Again on finalising, in case the host has assigned its own schedule since.
    app.on_after_configure.connect(schedule, weak=False)
    app.on_after_finalize.connect(schedule, weak=False)
    if app.configured:
        schedule()


def _stand_in(runtime: Callable[[], Runtime]) -> type[Any]:
    class StandIn(bootsteps.StartStopStep):  # type: ignore[misc]
        """Reconciles when beat does not. In a thread, because the worker's timer must not block."""

        label = "Queuety"
        requires = ("celery.worker.components:Pool",)

        def __init__(self, worker: Any, **options: Any) -> None:
            super().__init__(worker, **options)
            self._stopped = threading.Event()

        def start(self, worker: Any) -> None:
            threading.Thread(
                target=self._reconcile, args=[runtime()], name="queuety-stand-in", daemon=True
            ).start()

        def stop(self, worker: Any) -> None:
            self._stopped.set()

        terminate = stop

        def _reconcile(self, parts: Runtime) -> None:
            period = pause = parts.engine.settings.reconcile_seconds
            while not self._stopped.is_set():
                try:
                    parts.reconciler.tick(by_beat=False)
                    pause = period / 5
                except Exception as error:
                    log.error(
                        "The reconciler could not make its pass: %s",
                        error,
                        exc_info=not isinstance(error, QueuetyError),
                    )
                    pause = period
                self._stopped.wait(pause)

    return StandIn
