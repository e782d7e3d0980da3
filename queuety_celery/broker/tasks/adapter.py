"""Finding an app's Celery task for a handler's name, with the options that the app gives it."""

import logging
from functools import lru_cache
from typing import Any, NamedTuple

from celery import Celery, Task
from celery.utils.time import rate

from ...definition.model import HandlerRef
from ...definition.options import parse_options
from ...definition.registry import Handler

log = logging.getLogger("queuety_celery")

RESERVED = ("celery.", "queuety.")


class TaskHandler(NamedTuple):
    task: Task
    ref: HandlerRef


def find(app: Celery, ref: HandlerRef, pool_time_limit: float | None) -> Handler | None:
    if (task := None if ref.name.startswith(RESERVED) else app.tasks.get(ref.name)) is None:
        return None
    return _adapt(task, ref, task.time_limit or pool_time_limit, task.rate_limit)


@lru_cache(maxsize=1024)
def _adapt(task: Task, ref: HandlerRef, time_limit: float | None, rate_limit: str | float | None) -> Handler:
    """The limits are arguments because remote control can change them."""
    conf = task.app.conf
    options = {
        "timeout": time_limit or conf.task_time_limit or None,
        "rate_limit": rate_limit if rate(rate_limit) and not conf.worker_disable_rate_limits else None,
        "queue": _queue(task),
    }
    return Handler(task.name, TaskHandler(task, ref), parse_options(options), retries_errors=False)


def _queue(task: Task) -> str | None:
    """The queue to which Celery would send the task, if that is not merely the default one."""
    route = getattr(task, "queue", None) or _route(task)
    if isinstance(route, dict):
        key, queues = route.get("routing_key"), task.app.amqp.queues.values()
        route = route.get("queue") or next((each for each in queues if key and each.routing_key == key), None)
    name: str | None = getattr(route, "name", route)
    return name


def _route(task: Task) -> Any:
    try:
        return task.app.amqp.router.lookup_route(task.name, (), {}, {}, task)
    except Exception as error:  # A job gets its queue before its arguments are known.
        log.warning(
            "The router of %s failed without arguments (%r). Give its step a queue.", task.name, error
        )
        return None
