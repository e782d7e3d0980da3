"""Earlier states, folded from the history."""

from collections.abc import Iterator

from .. import codec
from ..codec import Json
from ..store import history
from ..store.history import Entry, Event
from ..store.transaction import Transaction


def states(tx: Transaction, workflow_id: int) -> Iterator[tuple[Entry, dict[str, Json]]]:
    """Each completed step with the state as it left it. Values that did not change stay the same objects."""
    state: dict[str, Json] = {}
    for entry in history.scan(tx, workflow_id, everything=False):
        state = state | codec.loads(entry.data or "{}")
        for key in entry.details.get("dropped", ()):
            del state[key]
        if entry.event is Event.STEP_COMPLETED:
            yield entry, state
