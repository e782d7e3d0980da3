"""Every error that the package raises, and the two that handlers raise to steer a retry."""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from datetime import timedelta
from itertools import islice
from types import TracebackType
from typing import Self

import msgspec

_MAX_MESSAGE = 2_000
_MAX_MEMBERS = 15
_MAX_TRACEBACK = 16_000
_CALLERS_OF_HANDLERS = {"queuety_celery", "celery", "asyncio", "concurrent"}


class Failure(msgspec.Struct, frozen=True):
    """Why an attempt, a step or a workflow failed. Its size is bounded, whatever was raised."""

    type: str
    message: str
    traceback: str | None = None
    step: str | None = None
    attempts: int = 0
    index: int | None = None  # Of the item or branch.
    cause: Failure | None = None  # If another workflow's failure led to this one: where it all began.

    @classmethod
    def of(cls, error: BaseException) -> Self:
        frames = _from_the_handler_on(error.__traceback__)
        try:
            report = traceback.TracebackException(type(error), error, frames)
            message, parts = str(report), list(report.format())
        except Exception:  # It survives a __str__ that raises, but not a __getattr__ or a __bool__.
            message, parts = "<the exception cannot be printed>", traceback.format_tb(frames)
        if isinstance(error, BaseExceptionGroup):  # Its own message only counts its members.
            message += ": " + "; ".join(str(cls.of(each)) for each in islice(leaves(error), _MAX_MEMBERS))
        trace = "".join(_shorten(part, _MAX_MESSAGE) for part in parts)
        return cls(type(error).__name__, _shorten(message, _MAX_MESSAGE), _shorten(trace, _MAX_TRACEBACK))

    def __str__(self) -> str:
        return f"{self.type}: {self.message}"


def leaves(error: BaseException) -> Iterator[BaseException]:
    """The exceptions in a group, at any depth; or `error` itself, if it is no group."""
    pending = [error]
    while pending:
        if isinstance(each := pending.pop(), BaseExceptionGroup):
            pending += reversed(each.exceptions)
        else:
            yield each


def _from_the_handler_on(frames: TracebackType | None) -> TracebackType | None:
    while frames and frames.tb_frame.f_globals.get("__name__", "").partition(".")[0] in _CALLERS_OF_HANDLERS:
        frames = frames.tb_next
    return frames


def _shorten(text: str, limit: int) -> str:
    if len(text) > limit:
        text = f"{text[: limit // 2]} [{len(text) - limit:,} characters left out] {text[-limit // 2 :]}"
    return text.encode(errors="backslashreplace").decode()


class QueuetyError(Exception):
    """The root of every error in this package."""


class ConfigurationError(QueuetyError):
    """A setting, the database server or the schema is not as it must be."""


class OutdatedSchema(ConfigurationError):
    """The tables are older than the code."""


class DatabaseUnavailable(QueuetyError):
    """The database could not be reached in time."""


class DefinitionError(QueuetyError, ValueError):
    """A workflow or a step is described wrongly."""


class InvalidArgument(QueuetyError, ValueError):
    """A call was given a value that it cannot use."""


class UnstorableValue(QueuetyError, ValueError):
    """A value would not come back from the database as it went in, or is too large."""


class WorkflowNotFound(QueuetyError, LookupError):
    """No workflow has this id."""


class InvalidTransition(QueuetyError):
    """The workflow's status does not allow this call."""


class _AboutWorkflow(QueuetyError):
    def __init__(self, message: str, workflow_id: int, *details: object) -> None:
        super().__init__(message, workflow_id, *details)
        self.workflow_id = workflow_id

    def __str__(self) -> str:
        return str(self.args[0])


class IdempotencyConflict(_AboutWorkflow):
    """The key was used before, for `workflow_id`, with other data."""


class WorkflowCancelled(_AboutWorkflow):
    """The workflow `workflow_id` was cancelled."""


class WorkflowFailed(_AboutWorkflow):
    """The workflow `workflow_id` failed; `error` says where and why."""

    def __init__(self, message: str, workflow_id: int, error: Failure) -> None:
        super().__init__(message, workflow_id, error)
        self.error = error


class ResultTimeout(QueuetyError, TimeoutError):
    """The workflow did not finish while the caller waited. It goes on regardless."""


class PermanentError(QueuetyError):
    """Raise this in a handler to fail without retries."""


class RetryLater(QueuetyError):
    """Raise this in a handler to run again after `seconds`, without spending an attempt."""

    def __init__(self, seconds: float | timedelta) -> None:
        super().__init__(seconds)
        self.seconds = seconds.total_seconds() if isinstance(seconds, timedelta) else float(seconds)
        if not 0 <= self.seconds < 1e10:
            raise InvalidArgument(f"RetryLater takes a delay of zero or more seconds, not {seconds!r}.")


class StepError(PermanentError):
    """A step cannot go on with what it found or what its handler returned."""


class GuardrailExceeded(StepError):
    """A workflow reached one of its limits."""


class WaitTimeout(StepError):
    """A wait ran out of time and has no `on_timeout`."""


class Rejected(StepError):
    """An approval was answered with a rejection."""


class DependencyFailed(StepError):
    """Too few of the workflows that a step waits for can still complete."""


class StepTimeout(QueuetyError, TimeoutError):
    """An attempt ran past its `timeout`."""


class WorkerLost(QueuetyError):
    """The worker that ran an attempt stopped renewing its lease."""
