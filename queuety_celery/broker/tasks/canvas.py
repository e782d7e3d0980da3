"""The arguments of a task in a canvas: by position, as Celery passes them."""

from functools import partial
from typing import Any

from celery import Task
from celery.app.task import Context
from celery.utils.functional import arity_greater

from ...definition.model import RESULT, HandlerRef
from ...worker.handlers.running import Running
from .. import exceptions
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
    return Context(id=failed_id, task=failure.step), exceptions.rebuild(failure), failure.traceback
