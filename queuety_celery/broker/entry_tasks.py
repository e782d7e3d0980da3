"""The tasks `queuety.dispatch` and `queuety.signal`, for callers that have only Celery."""

import logging
import time
from collections.abc import Callable
from typing import Any, TypeVar

from celery import Celery

from ..errors import DatabaseUnavailable
from .headers import DISPATCH
from .own_tasks import TASK_OPTIONS, start_strategy_without_time_limits

T = TypeVar("T")
log = logging.getLogger("queuety_celery")

# Until one of these has run, the broker's message is the only record of the request.
_OPTIONS = TASK_OPTIONS | {
    "bind": True,
    "acks_late": True,
    "reject_on_worker_lost": True,
    "ignore_result": None,
    "start_strategy": start_strategy_without_time_limits,  # They wait for as long as the database is away.
}


def add_entry_tasks(app: Celery, dispatch: Callable[..., int], signal: Callable[..., None]) -> None:
    def dispatch_task(task: Any, name: Any, payload: Any = None, idempotency_key: str | None = None) -> int:
        if isinstance(payload, str) and not isinstance(name, str):  # A chain puts the last result first.
            name, payload = payload, name
        return _outlast(
            task, lambda: dispatch(name, payload, idempotency_key=idempotency_key or task.request.id)
        )

    def signal_task(
        task: Any,
        workflow_id: int | str,
        name: str,
        data: Any = None,
        idempotency_key: str | None = None,
        question: str | None = None,
    ) -> None:
        key = idempotency_key or task.request.id
        _outlast(task, lambda: signal(workflow_id, name, data, question=question, idempotency_key=key))

    app.task(name=DISPATCH, **_OPTIONS)(dispatch_task)
    app.task(name="queuety.signal", **_OPTIONS)(signal_task)


def _outlast(task: Any, call: Callable[[], T]) -> T:
    while True:
        try:
            return call()
        except DatabaseUnavailable as error:
            if task.request.is_eager or task.request.called_directly:  # The caller is there to be told.
                raise
            log.warning("%s Trying again.", error)
            time.sleep(1)
