"""The arguments of a task in a canvas: by position, as Celery passes them."""

import builtins
from collections.abc import Iterator
from functools import partial
from typing import Any, cast

from celery import Task
from celery.app.task import Context
from celery.utils.functional import arity_greater

from ...definition.model import RESULT, HandlerRef
from ...errors import Failure
from ...worker.handlers.running import Running
from .values import Arguments, Bound


def arguments(
    task: Task, ref: HandlerRef, bound: Bound, state: dict[str, Any], running: Running
) -> Arguments:
    given: tuple[Any, ...] = ()
    if not bound.immutable and ref.calling == "errback":
        given = _about_the_failure(task, bound, running)
    elif not bound.immutable and RESULT in state:
        given = (state[RESULT],)
    return (*given, *bound.args), dict(bound.kwargs)


def _about_the_failure(task: Task, bound: Bound, running: Running) -> tuple[Any, ...]:
    """Celery's rule: an unbound errback with room for them gets three arguments, and any other an id."""
    failed_id, header = str(running.job.workflow_id), task.__header__
    if isinstance(header, partial) or not arity_greater(partial(header, *bound.args, **bound.kwargs), 1):
        return (failed_id,)
    error = running.snapshot.workflow.error
    assert error, "an errback runs only after a failure"
    failure = error.cause or error
    return Context(id=failed_id, task=failure.step), _exception(failure), failure.traceback


def _exception(failure: Failure) -> BaseException:
    """One of the same class and message. Nothing is imported for it, and no constructor runs."""
    loaded = (
        cls
        for cls in _descendants(Exception)
        if cls.__name__ == failure.type
        and f"\n{cls.__module__}.{cls.__qualname__}" in f"\n{failure.traceback}"
    )
    cls = next(loaded, getattr(builtins, failure.type, None))
    if not (isinstance(cls, type) and issubclass(cls, Exception)) or issubclass(cls, ExceptionGroup):
        cls = type(failure.type, (Exception,), {})
    error: Exception = cast(Any, cls).__new__(cls)
    error.args = (failure.message,)
    return error


def _descendants(cls: type) -> Iterator[type]:
    subclass: type
    for subclass in type.__subclasses__(cls):
        yield subclass
        yield from _descendants(subclass)
