"""The children that are parts of a fan-out. Unlike started workflows, they share their parent's fate."""

from ... import codec
from ...definition.model import Definition, FanOut
from ...errors import Failure
from ...store.db.transaction import Transaction
from ...store.tables import history, key_lists, links, workflows
from ...store.tables.jobs import Role
from ...store.tables.links import Link
from ...store.tables.workflows import Standing, Workflow, WorkflowStatus
from ..transition import Transition
from .children import explain


def hear(transition: Transition, link: Link, definition: Definition) -> str | Failure | None:
    """The keys that a child wrote, or why it failed; or None while there is more to come from it."""
    tx, parent = transition.tx, transition.workflow
    child, *_, state = workflows.whole(tx, [link.target_id])[link.target_id]
    # It may have been retried since `stop` saw it failed.
    if transition.ended_for_good and not child.outcome:
        transition.send_command(child.id, Role.CANCEL)
    if not child.outcome or child.cleanup in ("draining", "running"):
        return None
    if child.retries < link.retries and (child.outcome is WorkflowStatus.FAILED or _half_undone(child)):
        return None  # The retry that we asked for has not reached it yet.
    if transition.ended_for_good and _half_undone(child):
        why = f"The cleanup of workflow {child.id} failed with {child.cleanup_error}"
        parent.cleanup, parent.cleanup_error = (
            "failed",
            Failure("WorkflowFailed", why, step=transition.step.name),
        )
        return None
    if (
        transition.ended_for_good
        and child.outcome is WorkflowStatus.FAILED
        and _must_cancel_failed_child(transition, child.id, definition)
    ):
        transition.send_command(child.id, Role.CANCEL)
        return None
    # A last step that succeeded after the cancel, and was not undone, has still done the child's work.
    finished = child.position == len(definition.steps) and child.compensations_left is None
    if child.outcome is not WorkflowStatus.COMPLETED and not (finished and parent.outcome):
        links.update(tx, parent.id, link._replace(seen=child.outcome.value))
        parent.unrepeatable |= child.unrepeatable or (
            transition.ended_for_good and _keeps_work(tx, child, definition)
        )
        return explain(tx, child.id)
    links.update(tx, parent.id, link._replace(seen=WorkflowStatus.COMPLETED.value))
    if child.since_results is not None and parent.since_results is None:
        parent.since_results = []
    values = codec.loads(state or "{}")
    written = key_lists.expanded(tx, child.id, child.written or [])
    return codec.dumps({key: values[key] for key in written if key in values})  # Some may have been pruned.


def stop(transition: Transition, link: Link, definition: Definition, child: Standing) -> None:
    """Have a child end and undo its steps, and make sure of hearing from it once more."""
    # A cancelled child's cleanup may have failed in this very cancel, if that reached the child first.
    may_resume = transition.is_retry or child.status == WorkflowStatus.FAILED
    resumed = may_resume and child.cleanup == "failed" and _half_undone(_record(transition, child.id))
    links.update(
        transition.tx, transition.workflow.id, Link(child.id, link.slot, None, child.retries + resumed)
    )
    if resumed:
        transition.send_command(child.id, Role.RETRY)
    if not child.outcome or _must_cancel_failed_child(transition, child.id, definition):
        transition.send_command(child.id, Role.CANCEL)
    if child.outcome:
        transition.wake(subject=child.id)


def cancel_unread(transition: Transition) -> None:
    """Cancel the children of a workflow whose definition is unreadable. Its retried cleanup awaits them."""
    found = links.of(transition.tx, transition.workflow.id)
    # A step's links are all to its own parts, or all to workflows that it only waits for.
    first = _record(transition, found[0].target_id) if found else None
    if first and first.owned_depth and first.parent_id == transition.workflow.id:
        for link in found:
            if link.seen != WorkflowStatus.COMPLETED:
                transition.send_command(link.target_id, Role.CANCEL)


def retry(transition: Transition, link: Link) -> bool:
    """Have a child go on from where it failed. One that was cancelled or undone must start afresh."""
    child = _record(transition, link.target_id)
    over = child and (child.outcome is WorkflowStatus.CANCELLED or child.compensations_left is not None)
    cleaning_up = child and child.cleanup in ("draining", "running")
    if not child or (over and not cleaning_up and not _half_undone(child)):
        links.delete(transition.tx, transition.workflow.id, link.target_id)
        return False
    stuck = _half_undone(child) or (
        child.outcome is WorkflowStatus.FAILED and not cleaning_up and not child.unrepeatable
    )
    links.update(
        transition.tx, transition.workflow.id, Link(child.id, link.slot, None, child.retries + stuck)
    )
    if stuck:
        transition.send_command(child.id, Role.RETRY)
    else:  # Somebody has retried it already, and it may have finished since.
        transition.wake(subject=child.id)
    return True


def _record(transition: Transition, child_id: int) -> Workflow | None:
    loaded = workflows.load(transition.tx, child_id, lock=False)
    return loaded.workflow if loaded else None


def _keeps_work(tx: Transaction, child: Workflow, definition: Definition) -> bool:
    """Whether a cancelled child has done work, itself or through children, in a step with no compensation."""
    if child.outcome is not WorkflowStatus.CANCELLED or not (
        child.step_seq or isinstance(definition.steps[0], FanOut)
    ):
        return False
    steps = (definition.steps[position] for position in history.positions_with_results(tx, child.id))
    return any((step.handlers or step.children()) and not step.compensation for step in steps)


def _half_undone(child: Workflow | None) -> bool:
    return child is not None and child.half_undone


def _must_cancel_failed_child(transition: Transition, child_id: int, definition: Definition) -> bool:
    """A failed child stays so, unless its parent was cancelled, or only a cancel would undo or stop it."""
    if transition.workflow.outcome is WorkflowStatus.CANCELLED:
        return True
    if definition.has_compensations:
        return not definition.compensate_on_failure
    return has_children_at_work(transition.tx, child_id, definition)


def has_children_at_work(tx: Transaction, child_id: int, definition: Definition) -> bool:
    return bool(definition.owned_children) and _awaits_others(tx, child_id)


def _awaits_others(tx: Transaction, workflow_id: int) -> bool:
    """Whether a failed workflow, or one that it found failed, has children that were still under way."""
    found = links.of(tx, workflow_id)
    return any(not link.seen for link in found) or any(
        _awaits_others(tx, link.target_id)
        for link in found
        if link.seen == WorkflowStatus.FAILED and link.target_id > workflow_id  # No child is older.
    )
