"""Durable workflows for teams that already run Celery."""

import threading
from typing import TYPE_CHECKING, Any

from .broker.configuration import make_app
from .builder import WorkflowBuilder
from .client import Queuety
from .codec import Unreadable
from .definition.model import END
from .definition.options import ForEachMode, Priority, WaitMode
from .definition.registry import step
from .definition.streaming import StreamingStep
from .errors import (
    ConfigurationError,
    DatabaseUnavailable,
    DefinitionError,
    Failure,
    IdempotencyConflict,
    InvalidArgument,
    InvalidTransition,
    PermanentError,
    QueuetyError,
    RetryLater,
    UnstorableValue,
    WorkflowCancelled,
    WorkflowFailed,
    WorkflowNotFound,
)
from .flower.shim import watch_for_flower
from .queries.health import Health
from .queries.outline import Outline, StepOutline
from .queries.status import WorkflowState, WorkflowSummary
from .queries.timeline import TimelineEntry
from .store.tables.chunks import Chunk
from .store.tables.workflows import WorkflowStatus
from .worker.handlers.context import StepContext, current_step

if TYPE_CHECKING:
    from celery import Celery

    app: Celery
    queuety: Queuety

__all__ = [
    "END",
    "Chunk",
    "ConfigurationError",
    "DatabaseUnavailable",
    "DefinitionError",
    "Failure",
    "ForEachMode",
    "Health",
    "IdempotencyConflict",
    "InvalidArgument",
    "InvalidTransition",
    "Outline",
    "PermanentError",
    "Priority",
    "Queuety",
    "QueuetyError",
    "RetryLater",
    "StepContext",
    "StepOutline",
    "StreamingStep",
    "TimelineEntry",
    "Unreadable",
    "UnstorableValue",
    "WaitMode",
    "WorkflowBuilder",
    "WorkflowCancelled",
    "WorkflowFailed",
    "WorkflowNotFound",
    "WorkflowState",
    "WorkflowStatus",
    "WorkflowSummary",
    "current_step",
    "step",
]

watch_for_flower()

_building = threading.Lock()


def __getattr__(name: str) -> Any:
    """`app` and `queuety`, the ready-made pair, are built when first asked for."""
    if name not in ("app", "queuety"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with _building:
        if name not in globals():
            ready = Queuety(make_app())
            globals().update(app=ready.app, queuety=ready)
    return globals()[name]
