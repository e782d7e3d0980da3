"""From a stored failure back to an exception, for the app's errbacks and error trackers."""

import builtins
import re
from collections.abc import Iterator
from typing import Any, cast

from celery.exceptions import TaskPredicate

from .. import errors
from ..errors import Failure


def rebuild(failure: Failure) -> Exception:
    """One of the same class and message. Nothing is imported for it, and no constructor runs."""
    traceback = re.sub(r"\n +\| ", "\n", f"\n{failure.traceback}")  # A group's members have a margin.
    loaded = (
        cls
        for cls in _descendants(Exception)
        if cls.__name__ == failure.type and f"\n{cls.__module__}.{cls.__qualname__}" in traceback
    )
    cls = next(loaded, getattr(builtins, failure.type, getattr(errors, failure.type, None)))
    usable = isinstance(cls, type) and issubclass(cls, Exception)
    # Celery would take Retry, Ignore and Reject for instructions.
    if not usable or issubclass(cast(type, cls), ExceptionGroup | TaskPredicate | errors.WorkflowFailed):
        cls = type(failure.type, (Exception,), {})
    error: Exception = cast(Any, cls).__new__(cls)
    error.args = (failure.message,)
    return error


def _descendants(cls: type) -> Iterator[type]:
    subclass: type
    for subclass in type.__subclasses__(cls):
        yield subclass
        yield from _descendants(subclass)
