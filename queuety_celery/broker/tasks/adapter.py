"""An app's own Celery tasks, as handlers."""

import logging
from functools import lru_cache
from typing import Any

from celery import Celery, Task
from celery.exceptions import Ignore
from celery.utils.time import rate

from ...definition.model import HandlerRef
from ...definition.options import Options, parse_options
from ...definition.registry import Handler
from ...worker.handlers.running import CURRENT
from . import canvas, values
from .request import TaskRequest
from .values import Bound

log = logging.getLogger("queuety_celery")

RESERVED = ("celery.", "queuety.")


def find(app: Celery, ref: HandlerRef) -> Handler | None:
    task = None if ref.name.startswith(RESERVED) else app.tasks.get(ref.name)
    return None if task is None else _adapt(task, ref)


@lru_cache(maxsize=1024)
def _adapt(task: Task, ref: HandlerRef) -> Handler:
    def handle(state: dict[str, Any], *given: Any) -> Any:
        running, bound = CURRENT.get(), Bound.parse(ref.bound)
        if ref.calling == "by_name":
            args, kwargs = values.arguments(task, ref, bound, state, given)
        else:
            args, kwargs = canvas.arguments(task, ref, bound, state, running)
        try:
            value = TaskRequest(task, ref, running, args, kwargs).run(bound.soft_time_limit)
        except Ignore:
            return values.ignored(ref, running)
        return values.output(ref, running, value)

    return Handler(task.name, handle, _options(task), retries_errors=False)


def _options(task: Task) -> Options:
    conf = task.app.conf
    limited = rate(task.rate_limit) and not conf.worker_disable_rate_limits
    return parse_options(
        {
            "timeout": task.time_limit or conf.task_time_limit or None,
            "rate_limit": task.rate_limit if limited else None,
            "queue": _queue(task),
        }
    )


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
