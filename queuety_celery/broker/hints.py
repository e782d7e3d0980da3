"""Sending hints. The reconciler makes up for any that is not sent."""

from collections.abc import Sequence

from celery import Celery

from ..processes import PerProcess
from ..settings import Settings
from ..store.db.transaction import AnyHint, BacklogHint, Hint
from ..worker.upkeep.reconciler import HORIZON_PERIODS
from .delayed_hints import DelayedHints
from .publisher import Publisher

RUN, MARKER, RECONCILE = "queuety.run", "queuety.marker", "queuety.reconcile"


class HintSender:
    def __init__(self, app: Celery, settings: Settings) -> None:
        self.publisher = Publisher(app, "A hint was not sent, so the reconciler will send it")
        self._horizon = HORIZON_PERIODS * settings.reconcile_seconds
        self._delayed = PerProcess(lambda: DelayedHints(self.send))

    def send(self, hints: Sequence[AnyHint]) -> None:
        for hint in hints:
            if isinstance(hint, BacklogHint):
                self.publisher.send_task(RUN, hint._asdict(), RUN, hint.queue)
            elif not hint.delay:
                kwargs, shown = {"queue": hint.queue, "job": hint[:3]}, f"(workflow_id={hint.workflow_id})"
                self.publisher.send_task(RUN, kwargs, RUN, hint.queue, shadow=hint.label, argsrepr=shown)
            elif hint.delay <= self._horizon:
                self._delayed.get().add(hint)

    def send_marker(self, queue: str, sent_at: int) -> None:
        """A marker must travel the same way as the hints, so both are routed under one name."""
        self.publisher.send_task(MARKER, {"queue": queue, "sent_at": sent_at}, RUN, queue)


def parse(queue: str, job: Sequence[int] | None, sent_at: int) -> AnyHint:
    return Hint(job[0], job[1], job[2], queue) if job else BacklogHint(queue, sent_at)
