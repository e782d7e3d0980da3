"""A workflow or a definition as something to draw: its steps, how each stands, and the jumps between."""

from dataclasses import dataclass, replace
from typing import Literal

from ..definition.model import ANSWERS, Definition, Step
from ..engine import control
from ..engine.core import Engine
from ..engine.snapshot import Snapshot
from ..store.db.transaction import Transaction
from ..store.tables import history
from ..store.tables.history import Event
from ..store.tables.workflows import WorkflowStatus
from .status import WorkflowState, status

StepStatus = Literal[
    "pending", "running", "waiting", "paused", "done", "skipped", "failed", "cancelled", "compensated"
]
_CURRENT: dict[WorkflowStatus, StepStatus] = {
    WorkflowStatus.PAUSED: "paused",
    WorkflowStatus.FAILED: "failed",
    WorkflowStatus.CANCELLED: "cancelled",
}
_COMMANDS = {
    "pause": control.PAUSE,
    "resume": control.RESUME,
    "retry": control.RETRY,
    "cancel": control.CANCEL,
}


@dataclass(frozen=True, kw_only=True)
class StepOutline:
    name: str
    kind: str
    summary: str
    jumps: tuple[tuple[str, str], ...]  # When it jumps, and to which step or END.
    falls_through: bool
    compensation: str | None
    children: tuple["Outline", ...]
    status: StepStatus = "pending"
    passes: int = 0


@dataclass(frozen=True, kw_only=True)
class Outline:
    """`workflow` is None for a definition. `actions` are the calls that the workflow allows now."""

    name: str
    steps: tuple[StepOutline, ...]
    workflow: WorkflowState | None = None
    actions: tuple[str, ...] = ()

    def around(self, count: int) -> range:
        """The positions of that many steps, with the current one as near the middle as it can be."""
        current = self.workflow.current_step if self.workflow else 0
        first = max(0, min(current - count // 2, len(self.steps) - count))
        return range(first, min(first + count, len(self.steps)))


def of_definition(definition: Definition) -> Outline:
    return Outline(name=definition.name, steps=tuple(map(_step, definition.steps)))


def of_workflow(engine: Engine, tx: Transaction, workflow_id: int) -> Outline:
    workflow, snapshot = status(engine, tx, workflow_id), Snapshot.load(engine, tx, workflow_id, strict=False)
    counts = history.counts_by_step(tx, workflow_id)
    steps = []
    for position, step in enumerate(of_definition(snapshot.definition).steps):
        passes = counts.get((position, Event.STEP_COMPLETED), 0)
        standing: StepStatus = (
            "done" if passes else "skipped" if position < workflow.current_step else "pending"
        )
        if position == workflow.current_step:
            standing = _CURRENT.get(workflow.status, "waiting" if workflow.wait_type else "running")
        elif (position, Event.COMPENSATED) in counts:
            standing = "compensated"
        steps.append(replace(step, status=standing, passes=passes))
    return Outline(
        name=workflow.name, steps=tuple(steps), workflow=workflow, actions=_actions(workflow, snapshot)
    )


def _step(step: Step) -> StepOutline:
    return StepOutline(
        name=step.name,
        kind=step.kind,
        summary=step.summary,
        jumps=tuple((when, target) for when, target in step.jumps().items() if target),
        falls_through=step.falls_through,
        compensation=step.compensation.short_name if step.compensation else None,
        children=tuple(map(of_definition, step.children())),
    )


def _actions(workflow: WorkflowState, snapshot: Snapshot) -> tuple[str, ...]:
    actions = [
        name for name, command in _COMMANDS.items() if command.applies_to(workflow.status, workflow.cleanup)
    ]
    if workflow.definition_error:
        return tuple(action for action in actions if action != "retry")
    if "retry" in actions and control.why_not_retry(snapshot.workflow, snapshot.definition):
        actions.remove("retry")
    if workflow.wait_type == "signal":
        answers = dict(zip(ANSWERS, ("approve", "reject", "input"), strict=True))
        actions += [answers[name] for name in workflow.wait_details["remaining"] if name in answers]
    if workflow.status not in (WorkflowStatus.COMPLETED, WorkflowStatus.CANCELLED):
        actions.append("signal")
    return tuple(actions)
