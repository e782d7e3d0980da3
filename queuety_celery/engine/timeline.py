"""Looking back: a workflow's timeline, its earlier states, forks from them, and its export."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

import msgspec

from .. import codec
from ..codec import Json
from ..definition import checks
from ..definition.model import Definition
from ..errors import Failure, InvalidArgument
from ..store import chunks, history, workflows
from ..store.history import Entry
from ..store.sql import moment
from ..store.transaction import Transaction
from . import replay
from .core import Engine
from .start import new_workflow, start
from .status import summary
from .turn import Snapshot, not_found

EXPORT_FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class TimelineEntry:
    """One thing that happened. `data` is the payload, output or signal that came with it."""

    id: int
    at: datetime
    event: history.Event
    step: str | None
    index: int | None
    attempt: int | None
    seconds: float | None
    error: Failure | None
    data: Any
    details: dict[str, Any]


def timeline(
    engine: Engine, tx: Transaction, workflow_id: int, after: int, limit: int, newest_first: bool
) -> list[TimelineEntry]:
    definition = Snapshot.load(engine, tx, workflow_id).definition
    entries: list[Entry] = []
    while len(entries) < limit and (
        page := history.page(
            tx, workflow_id, after, min(limit - len(entries), 1000), newest_first=newest_first
        )
    ):
        entries += page
        after = page[-1].id
    return [_entry(definition, entry, entry.data and codec.revive(entry.data)) for entry in entries]


def state_at(engine: Engine, tx: Transaction, workflow_id: int, step: str | int) -> dict[str, Any]:
    state: dict[str, Any] = codec.restore(_after(tx, Snapshot.load(engine, tx, workflow_id), step)[1])
    return state


def stream_tail(engine: Engine, tx: Transaction, workflow_id: int, count: int) -> list[chunks.Chunk]:
    Snapshot.load(engine, tx, workflow_id)  # An unknown id is an error, not an empty stream.
    return chunks.tail(tx, workflow_id, count)


def fork(engine: Engine, workflow_id: int, at_step: str | int, changes: object) -> int:
    overrides = codec.prepare_payload(changes, "state")

    def read(tx: Transaction) -> tuple[Snapshot, tuple[Entry, dict[str, Json], dict[str, Any]]]:
        return (original := Snapshot.load(engine, tx, workflow_id)), _after(tx, original, at_step)

    original, (entry, state, groups) = engine.database.read(read)
    definition, goto = original.definition, entry.details.get("goto")

    def insert(tx: Transaction) -> int:
        workflow = new_workflow(definition, {})
        workflow.position = definition.positions[goto] if goto else (entry.position or 0) + 1
        workflow.groups, workflow.forked_from = groups, workflow_id
        if definition.prune_state_after:
            workflow.payload_keys = [*original.workflow.payload_keys, *overrides]
            workflow.recent_keys = [[key for key in state if key not in workflow.payload_keys]]
        return start(engine, tx, definition, [(workflow, state | overrides)])[0]

    return engine.database.transact(insert)


def export(engine: Engine, tx: Transaction, workflow_id: int) -> dict[str, Any]:
    """Values are in their stored form: what JSON has no type for carries kombu's type tags."""
    if not (found := workflows.whole(tx, workflow_id)):
        raise not_found(workflow_id)
    definition = engine.definitions.of(tx, found.workflow)
    entries = [
        _entry(definition, each, each.data and codec.loads(each.data))
        for each in history.scan(tx, workflow_id)
    ]
    streams = [
        {
            "step": definition.step_name(position),
            "chunks": [chunk._asdict() for chunk in chunks.scan(tx, stream)],
        }
        for stream, position in chunks.streams(tx, workflow_id)
    ]
    document = {
        "format": EXPORT_FORMAT,
        **summary(found, definition),
        "definition": definition,
        "state": codec.loads(found.state or "{}"),
        "history": entries,
        "streams": streams,
    }
    # Through text, so that enums and tuples become what json.loads would give back.
    exported: dict[str, Any] = codec.loads(codec.dumps(msgspec.to_builtins(document)))
    return exported


def _entry(definition: Definition, entry: Entry, data: Any) -> TimelineEntry:
    details = {name: value for name, value in entry.details.items() if value is not None}
    details.pop("groups", None)
    if "until" in details:
        details["until"] = moment(details["until"])
    hook = details.get("role") if details.get("role") in ("on_cancel", "on_failure") else None
    return TimelineEntry(
        id=entry.id,
        at=moment(entry.at),
        event=entry.event,
        step=hook or (None if entry.position is None else definition.step_name(entry.position)),
        index=details.pop("index", None),
        attempt=details.pop("attempt", None),
        seconds=details.pop("seconds", None),
        error=msgspec.convert(details.pop("error", None), Failure | None),
        data=data,
        details=details,
    )


def _after(
    tx: Transaction, snapshot: Snapshot, step: str | int
) -> tuple[Entry, dict[str, Json], dict[str, Any]]:
    """A step's last completion, with the state and the groups as it left them."""
    names = [each.name for each in snapshot.definition.steps]
    if step not in (range(len(names)) if type(step) is int else names):
        raise InvalidArgument(
            f"Workflow {snapshot.workflow.id} has no step {step!r:.80}. "
            f"Its steps are {checks.listing(names)}."
        )
    position = names.index(step) if isinstance(step, str) else step
    found, groups = None, dict(snapshot.workflow.groups) if snapshot.workflow.forked_from else {}
    for entry, state in replay.states(tx, snapshot.workflow.id):
        groups = groups | entry.details.get("groups", {})
        if entry.position == position:
            found = entry, state, groups
    if found is None:
        raise InvalidArgument(
            f"Workflow {snapshot.workflow.id} has not completed its step {names[position]!r}. "
            "Choose one that its timeline shows as completed."
        )
    return found
