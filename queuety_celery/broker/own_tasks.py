"""Our own tasks, which the app's signals, base class, annotations and time limits do not reach.

One of them may run the attempts of many workflows, each as a task of its own. Had the app seen it start,
its `task_prerun` would lend one tenant, session or trace to them all.
"""

import logging
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from billiard.pool import ApplyResult
from celery import Celery, Task
from celery.worker import state, strategy
from celery.worker.request import Request, create_request_cls

from .host import CeleryHost
from .publisher import Publisher, TaskMessage

log = logging.getLogger("queuety_celery")

# An option left unset would come from the app's settings. Leases do the recovering.
TASK_OPTIONS: dict[str, Any] = {
    "shared": False,
    "ignore_result": True,
    "store_errors_even_if_ignored": False,
    "track_started": False,
    "acks_late": False,
    "retry_on_worker_lost": False,
    "rate_limit": 0,
}


class OwnTask(Task):  # type: ignore[misc]
    send_events = False
    host: Callable[[], CeleryHost]
    publisher: Publisher

    @classmethod
    def annotate(cls) -> None:
        return

    def apply_async(self, args: Any = None, kwargs: Any = None, queue: str = "", **_: Any) -> None:
        """How beat sends its tick. One that had to queue would come too late: a worker stands in by then."""
        self.publisher.send_tasks([TaskMessage(self.name, kwargs or {}, queue, only_if_empty=True)])

    def start_strategy(self, app: Celery, consumer: Any, **_: Any) -> Callable[..., None]:
        """In the worker's main process: hand each message to the pool, with no signal or event."""
        request_class = create_request_cls(
            _Request, self, _NoTimeLimits(consumer.pool), consumer.hostname, None, app=app
        )
        about = {"app": app, "task": self, "hostname": consumer.hostname}

        def on_message(message: Any, body: Any, ack: Any, reject: Any, callbacks: Any, **_: Any) -> None:
            if body is None:
                content = {"body": message.body, "headers": message.headers}
            else:  # Sent by name, from an app with task_protocol=1.
                content = dict(
                    zip(
                        ("body", "headers", "decoded"), strategy.proto1_to_proto2(message, body), strict=False
                    )
                )
            request = request_class(
                message,
                on_ack=ack,
                on_reject=reject,
                connection_errors=consumer.connection_errors,
                **about,
                **content,
            )
            request.request_dict["queuety"] = self.host().facts_for_pool(consumer)
            state.task_reserved(request)
            for callback in callbacks or ():
                callback(request)
            consumer.on_task_request(request)

        return on_message

    def _untraced(
        self, _: str, args: Any, kwargs: dict[str, Any], request: dict[str, Any]
    ) -> tuple[Any, ...]:
        host = self.host()
        try:
            host.begin_message(request["queuety"])
            self.run(**kwargs)
        except Exception:
            log.exception("The task %s failed. The reconciler makes up for what it left undone.", self.name)
        finally:
            host.end_message()
        return None, None, 0.0, "None"

    # In the pool, Celery calls this to run a task. The tracer that the worker assigns to it is ignored.
    __trace__ = property(attrgetter("_untraced"), lambda *_: None)


class _Request(Request):  # type: ignore[misc]
    """A process that dies or is cancelled under one of our tasks is not reported to the app."""

    def on_failure(self, *_: Any, **__: Any) -> None:
        state.task_ready(self)

    _announce_cancelled = on_failure


class _NoTimeLimits:
    """A pool whose tasks get no time limit, not even its default. A long one would leave a timer behind."""

    def __init__(self, pool: Any) -> None:
        self._pool = pool

    def apply_async(self, *args: Any, **options: Any) -> Any:
        result = self._pool.apply_async(*args, **options | {"timeout": 0, "soft_timeout": 0})
        if isinstance(result, ApplyResult):  # Prefork has put its defaults in place of the zeros.
            result._timeout = result._soft_timeout = 0
        return result


def start_strategy_without_time_limits(task: Task, app: Celery, consumer: Any, **_: Any) -> Any:
    """`Task.start_strategy` for a task that is otherwise the app's like any other."""

    class Consumer:
        pool = _NoTimeLimits(consumer.pool)

        def __getattr__(self, name: str) -> Any:
            return getattr(consumer, name)

    return strategy.default(task, app, Consumer())
