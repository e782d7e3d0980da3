"""What `Queuety(app)` adds to a Celery app: its tasks, a beat entry and two bootsteps."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cached_property
from typing import Any

from celery import Celery, schedules

from ..settings import Settings
from . import bootsteps, hints
from .hints import MARKER, RECONCILE, RUN
from .own_tasks import TASK_OPTIONS, OwnTask
from .publisher import Publisher
from .runtime import Runtime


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
    # `doctor`'s probe is dropped. So is a message in another release's form, and the reconciler makes up.
    def run(queue: str | None = None, job: Sequence[int] | None = None, sent_at: int = 0, **_: Any) -> None:
        if queue is not None:
            runtime().executor.run(hints.parse(queue, job, sent_at))

    def marker(queue: str | None = None, sent_at: int = 0, **_: Any) -> None:
        if queue is not None:
            runtime().reconciler.marker_arrived(queue, sent_at)

    def reconcile(**_: Any) -> None:
        runtime().reconciler.tick(by_beat=True)

    def schedule(**_: Any) -> None:
        # In place, as add_periodic_task does: Django's CELERY_BEAT_SCHEDULE would hide an assignment.
        app.conf.beat_schedule[RECONCILE] = {
            "task": RECONCILE,
            "schedule": _ReconcilePeriod(settings),
            "options": {"ignore_result": True},
        }

    parts = {
        "host": staticmethod(lambda: runtime().celery_host),
        "publisher": Publisher(app, "Beat's tick was not sent, so a worker will stand in"),
    }
    for name, function in {RUN: run, MARKER: marker, RECONCILE: reconcile}.items():
        app.task(name=name, base=OwnTask, **TASK_OPTIONS, **parts)(function)
    app.steps["worker"].add(bootsteps.upkeep(runtime))
    app.steps["consumer"].add(bootsteps.ForgetDeadChannel)
    # Again on finalising, in case the host has assigned its own schedule since.
    app.on_after_configure.connect(schedule, weak=False)
    app.on_after_finalize.connect(schedule, weak=False)
    if app.configured:
        schedule()
