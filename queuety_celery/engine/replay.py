"""Earlier states, folded from the history."""

from collections.abc import Iterator
from typing import Any

from .. import codec
from ..codec import Json
from ..errors import InvalidArgument
from ..store.db.transaction import Transaction
from ..store.tables import history
from ..store.tables.history import Entry, Event
from .snapshot import Snapshot


def states(tx: Transaction, workflow_id: int) -> Iterator[tuple[Entry, dict[str, Json]]]:
    """Each completed step with the state as it left it. Values that did not change stay the same objects."""
    state: dict[str, Json] = {}
    for entry in history.scan(tx, workflow_id, everything=False):
        state = state | codec.loads(entry.data or "{}")
        for key in entry.details.get("dropped", ()):
            del state[key]
        if entry.event is Event.STEP_COMPLETED:
            yield entry, state


def after(
    tx: Transaction, snapshot: Snapshot, step: str | int
) -> tuple[Entry, dict[str, Json], dict[str, Any]]:
    """A step's last completion, with the state and the groups as it left them."""
    position = snapshot.position_of(step)
    found, groups = None, dict(snapshot.workflow.groups) if snapshot.workflow.forked_from else {}
    for entry, state in states(tx, snapshot.workflow.id):
        groups = groups | entry.details.get("groups", {})
        if entry.position == position:
            found = entry, state, groups
    if found is None:
        raise InvalidArgument(
            f"Workflow {snapshot.workflow.id} has not completed its step "
            f"{snapshot.definition.step_name(position)!r}. Choose one that its timeline shows as completed."
        )
    return found
