"""How a workflow looks from outside."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import msgspec

from .. import codec
from ..definition.model import Definition, UnreadableDefinition
from ..engine import cleanup
from ..engine.core import Engine
from ..engine.snapshot import Snapshot, not_found
from ..engine.steps import kind_of
from ..errors import Failure
from ..store.db.sql import moment
from ..store.db.transaction import Transaction
from ..store.tables import jobs, listing, workflows
from ..store.tables.workflows import Listed, Workflow, WorkflowStatus

_JOBS_LOOKED_AT = 200


@dataclass(frozen=True, kw_only=True)
class WorkflowSummary:
    """A workflow in a list: where it stands, without its state."""

    workflow_id: int
    name: str
    status: WorkflowStatus
    current_step: int
    current_step_name: str | None
    total_steps: int
    error: Failure | None
    cleanup: str | None
    cleanup_error: Failure | None
    parent_workflow_id: int | None
    forked_from: int | None
    definition_version: str | None
    definition_hash: str
    definition_error: str | None  # Why this process cannot read the definition. It then shows no steps.
    idempotency_key: str | None
    created_at: datetime
    finished_at: datetime | None

    @property
    def settled(self) -> bool:
        """Whether it has ended, and so has its cleanup."""
        return self.finished_at is not None and self.cleanup != "running"


@dataclass(frozen=True, kw_only=True)
class WorkflowState(WorkflowSummary):
    """A workflow in full, as of one moment."""

    state: dict[str, Any]
    budget: dict[str, Any]
    wait_type: str | None = None
    wait_mode: str | None = None
    waiting_for: list[str] = field(default_factory=list)
    wait_details: dict[str, Any] = field(default_factory=dict)
    question: str | None = None  # The id of the approval, decision or input that awaits an answer.
    progress: dict[str, Any] | None = None


def status(
    engine: Engine, tx: Transaction, workflow_id: int, read: Callable[[str], Any] = codec.preview
) -> WorkflowState:
    if not (found := workflows.whole(tx, [workflow_id]).get(workflow_id)):
        raise not_found(workflow_id)
    snapshot = Snapshot(found.workflow, engine.definitions.of(tx, found.workflow, strict=False), found.state)
    return WorkflowState(
        **summary(found, snapshot.definition),
        **_activity(snapshot, tx),
        state=read(found.state or "{}"),
        budget=_budget(snapshot),
    )


def summaries(engine: Engine, tx: Transaction, **filters: Any) -> list[WorkflowSummary]:
    return [
        WorkflowSummary(**summary(found, engine.definitions.of(tx, found.workflow, strict=False)))
        for found in listing.find(tx, **filters)
    ]


def summary(found: Listed, definition: Definition) -> dict[str, Any]:
    workflow = found.workflow
    return {
        "workflow_id": workflow.id,
        "name": definition.name,
        "status": workflow.status,
        "current_step": workflow.position,
        "current_step_name": definition.step_name(workflow.position),
        "total_steps": len(definition.steps),
        "error": workflow.error,
        "cleanup": _cleanup(workflow, definition),
        "cleanup_error": workflow.cleanup_error,
        "parent_workflow_id": workflow.parent_id,
        "forked_from": workflow.forked_from,
        "definition_version": definition.version,
        "definition_hash": workflow.definition,
        "definition_error": definition.problem if isinstance(definition, UnreadableDefinition) else None,
        "idempotency_key": workflow.idempotency_key,
        "created_at": moment(found.created_at),
        "finished_at": moment(found.finished_at) if found.finished_at else None,
    }


def _cleanup(workflow: Workflow, definition: Definition) -> str | None:
    if workflow.cleanup == "draining":
        return "running" if cleanup.applies(workflow, definition) else None
    return workflow.cleanup


def _activity(snapshot: Snapshot, tx: Transaction) -> dict[str, Any]:
    """What the current step is doing, or waiting for."""
    workflow = snapshot.workflow
    if not workflow.entered or workflow.outcome in (WorkflowStatus.COMPLETED, WorkflowStatus.CANCELLED):
        return {}
    if isinstance(snapshot.definition, UnreadableDefinition):
        return {}
    step = snapshot.definition.steps[workflow.position]
    fields = kind_of(step).describe(step, snapshot, tx)
    if workflow.outcome:
        return {"progress": fields.get("progress")}
    if waiting := workflow.waiting:
        details = fields.get("wait_details", {}) | {"until": waiting.until and moment(waiting.until)}
        applying = {name: value for name, value in details.items() if value is not None}
        return fields | {"wait_type": waiting.type, "wait_details": applying}
    fields = {"progress": fields.get("progress")}
    calls = [job for job in jobs.live(tx, workflow.id, _JOBS_LOOKED_AT) if job.slot >= jobs.CALL]
    if calls and calls[0].slot == jobs.CALL and calls[0].progress:
        fields["progress"] = codec.preview(calls[0].progress)
    delayed = [job for job in calls if job.reason]
    if delayed and not any(job.phase == "leased" for job in calls):
        first = min(delayed, key=lambda job: job.due_at)
        until = {} if first.phase == "limited" else {"until": moment(first.due_at)}
        fields |= {"wait_type": first.reason, "wait_details": until}
        if first.reason == "handler" and (ref := step.handler_for(first.slot if first.slot >= 0 else None)):
            fields["waiting_for"] = [ref.name]
    return fields


def _budget(snapshot: Snapshot) -> dict[str, Any]:
    workflow = snapshot.workflow
    return msgspec.structs.asdict(snapshot.definition.budget) | {
        "transitions": workflow.step_seq,
        "started_workflows": workflow.started_workflows,
        "state_bytes": len(snapshot.state_text or ""),
        "deadline": moment(workflow.deadline) if workflow.deadline else None,
    }
