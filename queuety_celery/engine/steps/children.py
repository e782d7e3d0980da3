"""What the steps that start or await other workflows have in common."""

from collections.abc import Sequence
from typing import Any

from ... import codec
from ...codec import Json
from ...definition.model import Definition
from ...errors import Failure, GuardrailExceeded
from ...store.db.transaction import Transaction
from ...store.tables import constants, key_lists, links, workflows
from ...store.tables.links import Link
from ...store.tables.workflows import Workflow, WorkflowStatus
from .. import priorities
from ..start import new_workflow, start
from ..transition import Transition

Payload = dict[str, Json]


def reserve(transition: Transition, count: int) -> None:
    """Count a step's children all at once: each change of the count rewrites the row with the state."""
    allowed, wanted = (
        transition.definition.budget.max_started_workflows,
        transition.workflow.started_workflows + count,
    )
    if allowed is not None and wanted > allowed:
        raise GuardrailExceeded(
            f"This step would bring the workflows started to {wanted:,}, and max_started_workflows allows "
            f"{allowed:,}."
        )
    transition.workflow.started_workflows = wanted


def check_payloads(transition: Transition, shared: Payload, own: Sequence[Payload]) -> None:
    engine, shared_size = transition.engine, len(codec.dumps(shared))
    limit = engine.settings.max_state_bytes
    for index, extra in enumerate(own):
        if shared_size + len(codec.dumps(extra)) > min(limit, engine.database.max_packet // 2):
            text = codec.dumps_within(shared | extra, limit, f"The payload of child {index}")
            engine.database.check_fits(len(text))


def start_children(
    transition: Transition,
    definition: Definition,
    shared: Payload,
    own: Sequence[Payload],
    *,
    owned: bool = False,
) -> list[int]:
    """Start a child for each of `own`. Their payloads must have passed `check_payloads`."""
    tx, parent = transition.tx, transition.workflow
    since_results: key_lists.KeyList | None = parent.since_results and [
        *key_lists.expanded(tx, parent.id, parent.since_results)
    ]

    def child(extra: Payload) -> tuple[Workflow, Payload]:
        workflow = new_workflow(definition, payload := shared | extra)
        workflow.parent_id, workflow.ancestors = parent.id, [parent.id, *parent.ancestors]
        # A started workflow's item counts as its own, as opposed to what it inherits.
        workflow.owned_depth, workflow.written = (parent.owned_depth + 1, []) if owned else (0, [*extra])
        workflow.since_results = since_results
        return workflow, payload

    headers = constants.headers(tx, parent.id)
    return start(transition.engine, tx, definition, map(child, own), headers)


def add_links(transition: Transition, new: Sequence[Link], stops: Sequence[Definition] = ()) -> None:
    """`stops` are the children whose work the end of one of these workflows may make needless."""
    engine, workflow, definition = transition.engine, transition.workflow, transition.definition
    priority = max(
        priorities.leading_to(engine, definition, workflow.position), priorities.ahead_of(engine, stops)
    )
    links.add(transition.tx, workflow.id, new, definition.defaults.queue or "", priority)


def explain(tx: Transaction, workflow_id: int) -> Failure:
    """Why another workflow did not complete."""
    loaded = workflows.load(tx, workflow_id, lock=False)
    if (
        not loaded
        or loaded.workflow.outcome is not WorkflowStatus.FAILED
        or not (error := loaded.workflow.error)
    ):
        return Failure("WorkflowCancelled", f"Workflow {workflow_id} was cancelled.")
    message = f"Workflow {workflow_id} failed in step {error.step!r} with {error!s:.2000}"
    return Failure(
        "WorkflowFailed", message, error.traceback, attempts=error.attempts, cause=error.cause or error
    )


def describe_links(
    tx: Transaction, workflow_id: int, mode: str, quorum: int | None, result_key: str | None
) -> dict[str, Any]:
    seen = {str(link.target_id): link.seen for link in links.of(tx, workflow_id)}
    details = {
        "matched": [each for each in seen if seen[each] == WorkflowStatus.COMPLETED],
        "remaining": [each for each in seen if seen[each] is None],
        "failed": [each for each in seen if seen[each] not in (None, WorkflowStatus.COMPLETED)],
        "result_key": result_key,
        "quorum": quorum,
    }
    return {"wait_mode": mode, "waiting_for": list(seen), "wait_details": details}
