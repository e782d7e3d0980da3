"""Sending hints. The reconciler makes up for any that is not sent."""

from collections.abc import Sequence

from celery import Celery

from ..processes import PerProcess
from ..settings import Settings
from ..store.db.transaction import AnyHint, BacklogHint, Hint
from ..worker.upkeep.reconciler import HORIZON_PERIODS
from .delayed_hints import DelayedHints
from .publisher import Publisher, TaskMessage

RUN, MARKER, RECONCILE = "queuety.run", "queuety.marker", "queuety.reconcile"
_THREADS = 10  # As many as Celery's own pool has connections.


class HintSender:
    def __init__(self, app: Celery, settings: Settings) -> None:
        self.publisher = Publisher(
            app, "A hint was not sent, so the reconciler will send it", threads=_THREADS
        )
        self._horizon = HORIZON_PERIODS * settings.reconcile_seconds
        self._delayed = PerProcess(lambda: DelayedHints(self.send))

    def send(self, hints: Sequence[AnyHint]) -> None:
        messages = []
        for hint in hints:
            if isinstance(hint, BacklogHint):
                messages.append(TaskMessage(RUN, hint._asdict(), hint.queue))
            elif not hint.delay:
                kwargs = {"queue": hint.queue, "job": hint[:3]}
                shown = {"shadow": hint.label, "argsrepr": f"(workflow_id={hint.workflow_id})"}
                messages.append(TaskMessage(RUN, kwargs, hint.queue, headers=shown))
            elif hint.delay <= self._horizon:
                self._delayed.get().add(hint)
        self.publisher.send_tasks(messages)

    def send_marker(self, queue: str, sent_at: int, only_if_empty: bool) -> None:
        """A marker must travel the same way as the hints, so both are routed under one name."""
        kwargs = {"queue": queue, "sent_at": sent_at}
        self.publisher.send_tasks([TaskMessage(MARKER, kwargs, queue, RUN, only_if_empty=only_if_empty)])


def parse(queue: str, job: Sequence[int] | None, sent_at: int) -> AnyHint:
    return Hint(job[0], job[1], job[2], queue) if job else BacklogHint(queue, sent_at)
