"""Looking back: a workflow's timeline, its earlier states and its export."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

import msgspec

from .. import codec
from ..definition.model import Definition
from ..engine import replay
from ..engine.core import Engine
from ..engine.snapshot import Snapshot, not_found
from ..errors import Failure
from ..store.db.sql import moment
from ..store.db.transaction import Transaction
from ..store.tables import chunks, history, workflows
from ..store.tables.history import Entry
from .status import summary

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
    definition = Snapshot.load(engine, tx, workflow_id, strict=False).definition
    entries: list[Entry] = []
    while len(entries) < limit and (
        page := history.page(
            tx, workflow_id, after, min(limit - len(entries), 1000), newest_first=newest_first
        )
    ):
        entries += page
        after = page[-1].id
    return [_entry(definition, entry, entry.data and codec.preview(entry.data)) for entry in entries]


def state_at(engine: Engine, tx: Transaction, workflow_id: int, step: str | int) -> dict[str, Any]:
    _, stored, _ = replay.after(tx, Snapshot.load(engine, tx, workflow_id), step)
    state: dict[str, Any] = codec.preview(codec.dumps(stored))
    return state


def export(engine: Engine, tx: Transaction, workflow_id: int) -> dict[str, Any]:
    """Values are in their stored form: what JSON has no type for carries a type tag."""
    if not (found := workflows.whole(tx, [workflow_id]).get(workflow_id)):
        raise not_found(workflow_id)
    definition = engine.definitions.of(tx, found.workflow, strict=False)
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
    if document["definition_error"]:
        document["definition"] = None
    else:
        del document["definition_error"]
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
