"""How a handler is run: attempts, backoff, time-out and routing."""

import random
from collections.abc import Callable, Mapping, Sequence
from enum import StrEnum
from functools import lru_cache
from typing import Any, TypedDict

import msgspec

from . import checks
from .checks import Duration

DEFAULT_ATTEMPTS = 3
_MAX_BACKOFF = 600.0


class Priority(StrEnum):
    LOW = "low"
    NORMAL = "normal"
    HIGH = "high"
    URGENT = "urgent"


class ForEachMode(StrEnum):
    ALL = "all"
    FIRST_SUCCESS = "first_success"
    QUORUM = "quorum"
    ALL_SETTLED = "all_settled"


class WaitMode(StrEnum):
    ALL = "all"
    ANY = "any"
    QUORUM = "quorum"
    ALL_SETTLED = "all_settled"


RANKS: dict[Priority | None, int] = {None: 1} | {priority: rank for rank, priority in enumerate(Priority)}


class StepOptions(TypedDict, total=False):
    """The keywords of `@step`, and of the builder calls that take a handler."""

    max_attempts: int
    backoff: Duration | Sequence[Duration]
    timeout: Duration
    queue: str
    priority: Priority | str


class Options(msgspec.Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """Checked options. None leaves the choice to the next source."""

    max_attempts: int | None = None
    backoff: tuple[float, ...] | None = None
    timeout: float | None = None
    queue: str | None = None
    priority: Priority | None = None

    @property
    def attempts(self) -> int:
        return self.max_attempts or DEFAULT_ATTEMPTS

    def pause_after(self, attempt: int) -> float:
        if self.backoff:
            return self.backoff[min(attempt, len(self.backoff)) - 1]
        return min(2.0 ** min(attempt, 16) * random.uniform(1, 1.25), _MAX_BACKOFF)


def _backoff(value: Any, what: str) -> tuple[float, ...]:
    pauses = value if isinstance(value, list | tuple) and value else [value]
    return tuple(checks.seconds(pause, what) for pause in pauses)


_CHECKS: dict[str, Callable[[Any, str], Any]] = {
    "max_attempts": checks.count,
    "backoff": _backoff,
    "timeout": lambda value, what: checks.seconds(value, what, positive=True),
    "queue": checks.name,
    "priority": lambda value, what: checks.choice(value, Priority, what),
}


def parse_options(given: Mapping[str, Any]) -> Options:
    checks.known_options(given, _CHECKS)
    return Options(**{name: _CHECKS[name](value, name) for name, value in given.items() if value is not None})


@lru_cache(maxsize=4096)
def overlay(*sources: Options) -> Options:
    """Each option from the first source that sets it."""
    columns = zip(*map(msgspec.structs.astuple, sources), strict=True)
    return Options(*(next((value for value in column if value is not None), None) for column in columns))
