"""Starting a new workflow from where an earlier one once stood."""

from typing import Any

from .. import codec
from ..codec import Json
from ..engine import replay
from ..engine.core import Engine
from ..engine.snapshot import Snapshot
from ..engine.start import new_workflow, start
from ..store.db.transaction import Transaction
from ..store.tables import constants, key_lists
from ..store.tables.history import Entry


def fork(engine: Engine, workflow_id: int, at_step: str | int, changes: object) -> int:
    overrides = codec.prepare_payload(changes, "state")

    def read(tx: Transaction) -> tuple[Snapshot, tuple[Entry, dict[str, Json], dict[str, Any]]]:
        return (original := Snapshot.load(engine, tx, workflow_id)), replay.after(tx, original, at_step)

    original, (entry, state, groups) = engine.database.read(read)
    headers = engine.database.read(lambda tx: constants.headers(tx, workflow_id))
    definition, goto = original.definition, entry.details.get("goto")

    def insert(tx: Transaction) -> int:
        workflow = new_workflow(definition, {})
        workflow.position = definition.positions[goto] if goto else (entry.position or 0) + 1
        workflow.groups, workflow.forked_from = groups, workflow_id
        if definition.prune_state_after:
            kept = dict.fromkeys(
                [*key_lists.expanded(tx, workflow_id, original.workflow.payload_keys), *overrides]
            )
            workflow.payload_keys, workflow.recent_keys = [*kept], [[key for key in state if key not in kept]]
        return start(engine, tx, definition, [(workflow, state | overrides)], headers)[0]

    return engine.database.transact(insert)
