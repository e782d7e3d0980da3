"""What the engine asks of a kind of step."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from ... import codec
from ...codec import MISSING, Json
from ...definition import checks
from ...definition.model import BaseStep, WaitStep
from ...errors import StepError, WaitTimeout
from ...store.db.sql import micros
from ...store.db.transaction import Transaction
from ...store.tables.jobs import Job
from ..outcomes import Done, Event, ItemsClaimed, Outcome
from ..snapshot import Snapshot
from ..transition import Transition

S = TypeVar("S", bound=BaseStep)


class Kind(ABC, Generic[S]):
    """Raising `StepError` from `enter` or `resume` fails the workflow."""

    has_window = False  # Whether it needs to hear of each claim.
    outlasts_its_workflow = False  # Whether it goes on hearing of other workflows after a failure or cancel.

    @abstractmethod
    def enter(self, step: S, transition: Transition) -> Outcome:
        """Begin the step; also after a retry, when what the failed pass left is still there."""

    def resume(self, step: S, transition: Transition, event: Event) -> Outcome | None:
        """React to an event. None means that nothing has changed."""
        return None

    def stop(self, step: S, transition: Transition) -> None:
        """The workflow has ended for good: stop what the step has started elsewhere."""
        return

    def busy(self, step: S, transition: Transition) -> bool:
        """Whether any of that is still under way."""
        return False

    def abandon(self, step: S, transition: Transition) -> dict[str, Json] | None:
        """The part-done output of a step that will not finish, if there is any to compensate."""
        return None

    def leave(self, step: S, transition: Transition) -> None:
        """Clear away the step's working rows: it is over."""
        return

    def describe(self, step: S, snapshot: Snapshot, tx: Transaction) -> dict[str, Any]:
        """The fields of the status that this step knows about."""
        return {}

    def claimed(self, step: S, transition: Transition, event: ItemsClaimed) -> None:
        """A worker has claimed some of the step's items."""
        return

    def runs_every_item(self, step: S) -> bool:
        """Whether no item's success can make another needless, so that a worker may take several."""
        return False

    def arguments(
        self, step: S, snapshot: Snapshot, taken: Sequence[Job], tx: Transaction
    ) -> list[list[str]]:
        """The stored text of each argument of each job's handler; nothing if the step is over."""
        return [[snapshot.read_state(tx)]]

    def accept(self, step: S, job: Job, value: Any, limit: int) -> tuple[Json, str | None]:
        """The stored form of what a handler returned, and the step to which it jumps. No I/O."""
        return accept_output(value)


def accept_output(value: Any) -> tuple[dict[str, Json], str | None]:
    if value is None:
        return {}, None
    if not isinstance(value, dict):
        raise StepError(
            f"The handler returned {type(value).__name__}, but only a dict can be merged into the state. "
            "Return a dict or None, or give the step a result_key."
        )
    output = dict(value)
    for key in filter(codec.is_control_key, value):
        del output[key]
    return codec.prepare_entries(output, "output"), next_step(value)


def next_step(value: dict[Any, Any]) -> str | None:
    goto = value.get("_next_step")
    if goto is not None and not isinstance(goto, str):
        raise StepError(f"_next_step must be the name of a step, or END, not {type(goto).__name__}.")
    return goto


def look_up(transition: Transition, path: str, what: str) -> Any:
    """The value in the state under a key or a dotted path, as `codec.comparable` gives it."""
    key = path if path in transition.state else path.partition(".")[0]
    part = {key: codec.comparable(codec.dumps(transition.state[key]))} if key in transition.state else {}
    if (value := codec.at_path(part, path)) is MISSING:
        raise StepError(
            f"The state has no {path!r} ({what}). Its keys are: {checks.listing(transition.state)}."
        )
    return value


def items_of(transition: Transition, key: str) -> list[Json]:
    if (items := codec.items_of(transition.state.get(key))) is None:
        found = look_up(transition, key, "items_key")
        where = "a list" if key in transition.state else "a list at the top level of the state"
        raise StepError(f"state[{key!r}] must be {where}, not {type(found).__name__}.")
    return items


def time_limit(step: WaitStep, transition: Transition) -> int | None:
    return None if step.timeout is None else transition.tx.now + micros(step.timeout)


def time_out(step: WaitStep, awaited: str) -> Done:
    if step.on_timeout is None:
        raise WaitTimeout(
            f"The wait for {awaited} timed out after {step.timeout:g} seconds. "
            "To go on after that, give the step an on_timeout."
        )
    return Done(goto=step.on_timeout, details={"timed_out": True})
