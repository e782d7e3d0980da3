"""The priority of the engine's own jobs, which follows from the handlers that they lead to or stop."""

from collections.abc import Iterable

from ..definition.model import Definition
from ..definition.options import RANKS
from ..definition.uses import HandlerUse
from .core import Engine


def leading_to(engine: Engine, definition: Definition, position: int) -> int:
    """A job that moves a workflow on is as urgent as the workflow, or as any handler that may come next."""
    return max(RANKS[definition.defaults.priority], _highest(engine, definition.uses.next_from(position)))


def ahead_of(engine: Engine, definitions: Iterable[Definition]) -> int:
    """A job that may make these workflows' work needless must not queue behind that work."""
    return max((_highest(engine, each.uses.in_steps) + 1 for each in definitions), default=0)


def of_cancel(engine: Engine, definition: Definition) -> int:
    """The cancel that a workflow sends to a child leads to the cleanup of that child, and of others."""
    return _highest(engine, definition.uses.on_cancel)


def _highest(engine: Engine, uses: Iterable[HandlerUse]) -> int:
    return max((RANKS[engine.options(*use).priority] for use in uses), default=0)
