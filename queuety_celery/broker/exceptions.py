"""From a stored failure back to an exception, for the app's errbacks and error trackers."""

import builtins
import re
from typing import Any, cast

from celery.exceptions import TaskPredicate

from .. import codec, errors
from ..errors import Failure


def rebuild(failure: Failure) -> Exception:
    """One of the same class and message. Nothing is imported for it, and no constructor runs."""
    traceback = re.sub(r"\n +\| ", "\n", f"\n{failure.traceback}")  # A group's members have a margin.
    loaded = (
        cls
        for cls in codec.descendants(Exception)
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
