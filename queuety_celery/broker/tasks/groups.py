"""Celery's `Retry`, `Reject` and `Ignore`, when a task raises them inside an exception group."""

from collections.abc import Iterator
from contextlib import contextmanager

from celery.exceptions import Ignore, Reject, Retry

from ...errors import RetryLater, leaves
from ...worker.handlers import raised


@contextmanager
def unwrapping_instructions() -> Iterator[None]:
    """In place of a group, raise the instruction in it that decides, if one does."""
    try:
        yield
    except (ExceptionGroup, Retry) as error:
        # autoretry_for lets a bare Retry or Ignore through, but wraps a group of them in a Retry of its own.
        group = error.exc if isinstance(error, Retry) else error
        if isinstance(group, ExceptionGroup) and (instruction := _deciding(group)):
            raise instruction  # noqa: B904 (its own cause is kept)
        raise


def _deciding(group: ExceptionGroup[Exception]) -> BaseException | None:
    """A `Retry` outranks all but a permanent error. No other instruction may hide an error."""
    if raised.permanent(group) is not None:
        return None
    members = list(leaves(group))
    if not all(isinstance(each, Reject | RetryLater | Ignore) for each in members):
        return next((each for each in members if isinstance(each, Retry)), None)
    return max(members, key=_weight)


def _weight(instruction: BaseException) -> tuple[int, float]:
    """Failing outranks running again, which outranks ending the workflow."""
    if isinstance(instruction, Reject) and not instruction.requeue:
        return 2, 0
    return (0 if isinstance(instruction, Ignore) else 1), raised.delay(instruction)
