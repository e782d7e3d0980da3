"""What workers say of their jobs, what a step hears of that, and what it can answer."""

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
    earlier: Sequence["Returned"] = ()  # Other items of its step, which ended before it.

    @property
    def details(self) -> dict[str, Any]:
        return {"attempt": self.job.attempts, "seconds": round(self.seconds, 6)}


@dataclass(slots=True)
class Raised:
    """An attempt failed. A step hears only of the last."""

    job: Job
    failure: Failure
    seconds: float = 0.0
    retry_in: float | None = None  # None if it was the last.
    reported: bool = False  # The host app has seen it as a failed task.


@dataclass(slots=True)
class Woken:
    """Something may have changed. This can come at any time, and more than once."""

    job: Job


@dataclass(slots=True)
class HandedBack:
    """A job is given up with its attempt unspent, to run again after `delay`."""

    job: Job
    delay: float = 0.0
    postponed: bool = False  # Its handler asked for this.


@dataclass(slots=True)
class Withheld:
    """A job was not started, because its workflow is paused, over, past its deadline or being cancelled."""

    job: Job


@dataclass(slots=True)
class ItemsClaimed:
    """A worker is about to start `count` items of one step for the first time. `job` is one of them."""

    job: Job
    count: int
    quick: bool


Event = Returned | Raised | Woken
JobEvent = Event | HandedBack | Withheld | ItemsClaimed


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
