"""A workflow as it was read, or as a transition left it."""

from __future__ import annotations

from dataclasses import dataclass

from ..definition import checks
from ..definition.model import Definition
from ..errors import InvalidArgument, WorkflowNotFound
from ..store.db.transaction import Transaction
from ..store.tables import states, workflows
from ..store.tables.workflows import Loaded, Workflow
from .core import Engine


@dataclass(slots=True)
class Snapshot:
    """A workflow at one revision. A transition changes a copy of it."""

    workflow: Workflow
    definition: Definition
    state_text: str | None = None  # A large state is read only when it is asked for.
    stored_state: states.Stored = states.EMPTY
    revision: int = 0
    finished_at: int | None = None

    @classmethod
    def of(cls, engine: Engine, tx: Transaction, loaded: Loaded, *, strict: bool = True) -> Snapshot:
        workflow, revision, finished_at, state = loaded
        text = None if state.layer_bytes else state.patch
        return cls(
            workflow, engine.definitions.of(tx, workflow, strict=strict), text, state, revision, finished_at
        )

    @classmethod
    def load(
        cls, engine: Engine, tx: Transaction, workflow_id: int, *, lock: bool = False, strict: bool = True
    ) -> Snapshot:
        if not (loaded := workflows.load(tx, workflow_id, lock=lock)):
            raise not_found(workflow_id)
        return cls.of(engine, tx, loaded, strict=strict)

    def read_state(self, tx: Transaction) -> str:
        """It may be a later revision's. Then the boundary sees that this snapshot is stale, and drops it."""
        self.state_text = self.state_text or states.text(tx, self.workflow.id)
        return self.state_text

    def position_of(self, step: str | int) -> int:
        """Of a step that a caller has given by its name or its position."""
        names = [each.name for each in self.definition.steps]
        if step not in (range(len(names)) if type(step) is int else names):
            raise InvalidArgument(
                f"Workflow {self.workflow.id} has no step {step!r:.80}. "
                f"Its steps are {checks.listing(names)}."
            )
        return names.index(step) if isinstance(step, str) else step


def not_found(workflow_id: object) -> WorkflowNotFound:
    return WorkflowNotFound(
        f"There is no workflow {workflow_id}. Check the id; it may also have been purged."
    )
