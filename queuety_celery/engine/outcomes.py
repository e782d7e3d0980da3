"""What a step hears, and what it can answer."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..codec import Json
from ..errors import Failure
from ..store.tables.jobs import Job
from ..store.tables.workflows import Waiting


@dataclass(slots=True)
class Returned:
    """A handler returned `value`, here in its stored form."""

    job: Job
    value: Json
    goto: str | None = None
    seconds: float = 0.0
    earlier: Sequence["Returned"] = ()  # The other items of its batch.

    @property
    def details(self) -> dict[str, Any]:
        return {"attempt": self.job.attempts, "seconds": round(self.seconds, 6)}


@dataclass(slots=True)
class Raised:
    """A handler is out of attempts."""

    job: Job
    failure: Failure


@dataclass(slots=True)
class Woken:
    """Something may have changed. This can come at any time, and more than once."""

    job: Job


Event = Returned | Raised | Woken


@dataclass(slots=True)
class Done:
    output: dict[str, Json] = field(default_factory=dict)
    goto: str | None = None
    details: dict[str, Any] | None = None


@dataclass(slots=True)
class Fail:
    failure: Failure


@dataclass(slots=True)
class Wait:
    """The step goes on: through the jobs that it has added, or when what it is `waiting` for comes."""

    waiting: Waiting | None = None


Outcome = Done | Fail | Wait
