"""How a handler is run: attempts, backoff, time-out, routing and limits."""

import random
import re
from collections.abc import Callable, Mapping, Sequence
from enum import StrEnum
from functools import lru_cache
from typing import Any, TypedDict

import msgspec

from ..errors import DefinitionError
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
TOP_RANK = len(Priority)  # Only a job of the engine's own has it.


class DecoratorOptions(TypedDict, total=False):
    """The keywords of `@step`."""

    max_attempts: int
    backoff: Duration | Sequence[Duration]
    timeout: Duration
    queue: str
    priority: Priority | str
    rate_limit: str | float
    concurrency_limit: int
    limit_by: str


class StepOptions(DecoratorOptions, total=False):
    """The keywords of the builder calls that take a handler."""

    kwargs_from: Mapping[str, str]


class Options(msgspec.Struct, frozen=True, omit_defaults=True, cache_hash=True, forbid_unknown_fields=True):
    """Checked options. None leaves the choice to the next source."""

    max_attempts: int | None = None
    backoff: tuple[float, ...] | None = None
    timeout: float | None = None
    queue: str | None = None
    priority: Priority | None = None
    rate_limit: tuple[int, float] | None = None  # So many starts in so many seconds.
    concurrency_limit: int | None = None
    limit_by: str | None = None

    @property
    def limited(self) -> bool:
        return bool(self.rate_limit or self.concurrency_limit)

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


def _rate(value: Any, what: str) -> tuple[int, float]:
    """Celery's notation. A bare number is per second."""
    match = re.fullmatch(r"(\d{1,9}(?:\.\d*)?|\.\d+) *(?:/ *([smhd]))?", str(value).strip())
    if not match or not (amount := float(match[1])):
        raise DefinitionError(f"{what} must be like '20/s', '20/m', '20/h' or '20/d', not {value!r:.80}.")
    starts = max(int(amount), 1)
    return starts, starts / amount * {"s": 1, "m": 60, "h": 3_600, "d": 86_400}[match[2] or "s"]


_CHECKS: dict[str, Callable[[Any, str], Any]] = {
    "max_attempts": checks.count,
    "backoff": _backoff,
    "timeout": lambda value, what: checks.seconds(value, what, positive=True),
    "queue": checks.name,
    "rate_limit": _rate,
    "concurrency_limit": checks.count,
    "limit_by": checks.state_key,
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
