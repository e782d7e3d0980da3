"""Dispatching a workflow on a caller's behalf."""

from .. import codec
from ..definition.model import Definition
from .core import Engine
from .start import new_workflow, start


def dispatch(engine: Engine, definition: Definition, payload: object) -> int:
    state = codec.prepare_payload(payload)
    engine.definitions.store(definition)
    return engine.database.transact(
        lambda tx: start(engine, tx, definition, [(new_workflow(definition, state), state)])[0]
    )
