"""What the engine asks of a kind of step."""

from abc import ABC, abstractmethod
from typing import Any, Generic, TypeVar

from ...codec import Json, is_control_key, prepare
from ...definition.model import BaseStep
from ...errors import StepError
from ...store import workflows
from ...store.jobs import Job
from ...store.transaction import Transaction
from ..outcomes import Event, Outcome
from ..turn import Snapshot, Turn

S = TypeVar("S", bound=BaseStep)


class Kind(ABC, Generic[S]):
    """Raising `StepError` from `enter` or `resume` fails the workflow."""

    @abstractmethod
    def enter(self, step: S, turn: Turn) -> Outcome:
        """Begin the step; also after a retry, when what the failed pass left is still there."""

    def resume(self, step: S, turn: Turn, event: Event) -> Outcome | None:
        """React to an event. None means that nothing has changed."""
        return None

    def leave(self, step: S, turn: Turn) -> None:
        """Clear away the step's working rows: it is over."""
        return

    def describe(self, step: S, snapshot: Snapshot, tx: Transaction) -> dict[str, Any]:
        """The fields of the status that this step knows about."""
        return {}

    def claimed(self, step: S, turn: Turn, job: Job) -> None:
        """A worker has claimed one of the step's items."""
        return

    def arguments(self, step: S, snapshot: Snapshot, job: Job, tx: Transaction) -> list[str]:
        """The stored text of each argument of a job's handler."""
        return [snapshot.state_text or workflows.state(tx, snapshot.workflow.id)]

    def accept(self, step: S, job: Job, value: Any) -> tuple[Json, str | None]:
        """The stored form of what a handler returned, and the step to which it jumps. No I/O."""
        return accept_output(value)


def accept_output(value: Any) -> tuple[dict[str, Json], str | None]:
    if value is None:
        return {}, None
    if not isinstance(value, dict):
        raise StepError(
            f"The handler returned a {type(value).__name__}, but only a dict can be merged into the state. "
            "Return a dict or None, or give the step a result_key."
        )
    output = {key: item for key, item in value.items() if not is_control_key(key)}
    return prepare(output, "output"), next_step(value)


def next_step(value: dict[Any, Any]) -> str | None:
    goto = value.get("_next_step")
    if goto is not None and not isinstance(goto, str):
        raise StepError(f"_next_step must be the name of a step, or END, not a {type(goto).__name__}.")
    return goto
