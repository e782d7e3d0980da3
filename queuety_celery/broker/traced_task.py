"""Celery's tracer around a task, with our code between the two.

Whether an error is retried is decided inside the traced call, and inside the wrapper by which Sentry sees
it. The task itself must stay as it is for its own messages, so the tracer is built on a proxy of it.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from itertools import repeat
from typing import Any

from celery import Task
from celery.app import trace
from celery.local import Proxy


def tracer_for(task: Task) -> Callable[..., Any]:
    """Its request must have `queuety`, whose `inside` is given the task's own call and its arguments."""
    return _build(task, trace.build_tracer)  # Looked up now, because Sentry replaces it.


@lru_cache(maxsize=1024)
def _build(task: Task, build_tracer: Callable[..., Any]) -> Callable[..., Any]:
    has_call = trace.task_has_custom(task, "__call__")

    def run(*args: Any, **kwargs: Any) -> Any:
        own: Any = type(task).__call__ if has_call else task.run
        # Sentry has wrapped this for the task's own messages, and would report an error that is retried.
        while getattr(own, "__globals__", {}).get("__name__", "").startswith("sentry_sdk."):
            own = own.__wrapped__
        return task.request.queuety.inside(partial(own, task) if has_call else own, args, kwargs)

    class View(Proxy):  # type: ignore[misc]
        # The workflow keeps the result, so nothing goes to Celery's backend.
        ignore_result = True
        store_errors_even_if_ignored = track_started = _sentry_is_patched = False

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            return run(*args, **kwargs)

        def before_start(self, *_: Any) -> None:
            """`inside` calls the task's, so that its errors are retried like any other."""

        def __setattr__(self, name: str, value: Any) -> None:
            if name in vars(View):  # Instrumentation that wraps `run` must wrap ours, not the task's.
                setattr(View, name, staticmethod(value) if name == "run" else value)
            else:
                setattr(task, name, value)

    View.run = staticmethod(run)
    tracer: Callable[..., Any] = build_tracer(
        task.name, View(repeat(task).__next__), task.app.loader, app=task.app
    )
    return tracer
