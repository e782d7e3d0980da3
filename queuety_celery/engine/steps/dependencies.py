"""Waiting for other workflows.

Each dependency that ends, or is retried, leaves the waiter a wake job, which moves a tally. The tally
only says when to look: the wait is decided on a fresh reading of them all.
"""

from collections.abc import Sequence
from typing import Any

from ... import codec
from ...definition import checks
from ...definition.model import WorkflowWait
from ...definition.options import WaitMode
from ...errors import DependencyFailed, StepError
from ...store.db.transaction import Transaction
from ...store.tables import joins, key_lists, links, workflows
from ...store.tables.joins import Tally
from ...store.tables.links import Link
from ...store.tables.workflows import Listed, Standing, Waiting, WorkflowStatus
from ..outcomes import Done, Event, Outcome, Wait
from ..quorum import Quorum
from ..snapshot import Snapshot
from ..transition import Transition
from .children import add_links, describe_links, explain
from .kind import Kind, look_up, time_limit, time_out

_STATES_AT_A_TIME = 50


class DependencyKind(Kind[WorkflowWait]):
    def enter(self, step: WorkflowWait, transition: Transition) -> Outcome:
        waiting = Waiting("workflow", time_limit(step, transition))
        return self._look(step, transition, _ids(step, transition), None) or Wait(waiting)

    def resume(self, step: WorkflowWait, transition: Transition, event: Event) -> Outcome | None:
        waiting = transition.workflow.waiting
        assert waiting
        expired = bool(waiting.until) and waiting.over(transition.tx.now)
        if not (expired or _tally_decides(step, transition, event.job.subject)):
            return None
        ids = [link.target_id for link in links.of(transition.tx, transition.workflow.id)]
        if done := self._look(step, transition, ids, waiting.until):
            return done
        return time_out(step, f"the workflows {checks.listing(ids)}") if expired else None

    def leave(self, step: WorkflowWait, transition: Transition) -> None:
        links.clear(transition.tx, transition.workflow.id)
        joins.clear(transition.tx, transition.workflow.id)

    def describe(self, step: WorkflowWait, snapshot: Snapshot, tx: Transaction) -> dict[str, Any]:
        return describe_links(tx, snapshot.workflow.id, step.mode, step.quorum, step.result_key)

    def _look(
        self, step: WorkflowWait, transition: Transition, ids: list[int], until: int | None
    ) -> Done | None:
        """Decide the wait, or else record it."""
        standings = _read(transition.tx, ids)
        seen = {each.id: each.outcome for each in standings if not until or (each.finished_at or 0) < until}
        completed = [each for each in standings if seen.get(each.id) == WorkflowStatus.COMPLETED]
        lost = [each for each in standings if seen.get(each.id) not in (None, WorkflowStatus.COMPLETED)]
        quorum = Quorum.of(step.mode, step.quorum, len(ids))
        verdict = quorum.verdict(len(completed), len(lost))
        if verdict is False:
            cause = f" {explain(transition.tx, lost[0].id).message}" if lost else ""
            raise DependencyFailed(
                f"The wait needs {quorum.need} of {len(ids)} workflows to complete, and at most "
                f"{len(ids) - len(lost)} can.{cause}"
            )
        if verdict:
            if step.mode is WaitMode.ANY:
                completed = [min(completed, key=lambda each: each.finished_at or 0)]
            return Done(_output(step, transition, [each.id for each in completed]))
        # Those that have ended are locked too, so that a purge cannot take one before it sees our links.
        _check_found(ids, workflows.standings(transition.tx, ids, lock=True))
        self.leave(step, transition)
        add_links(transition, [Link(each, slot, seen.get(each)) for slot, each in enumerate(ids)])
        joins.add(
            transition.tx, transition.workflow.id, Tally(len(ids), succeeded=len(completed), failed=len(lost))
        )
        return None


def _ids(step: WorkflowWait, transition: Transition) -> list[int]:
    if step.group_key:
        return _group(transition, step.group_key)
    given = codec.loads(step.bound) if step.bound else look_up(transition, step.state_key or "", "workflows")
    ids = []
    for value in given if isinstance(given, list | set | frozenset) else [given]:
        if (workflow_id := checks.workflow_id(value)) is None:
            raise StepError(
                f"state[{step.state_key!r}] must hold workflow ids, and {value!r:.80} is not one."
            )
        ids.append(workflow_id)
    ids = list(dict.fromkeys(ids))
    if step.single and len(ids) != 1:
        raise StepError(
            f"state[{step.state_key!r}] holds {len(ids)} ids. For a list, use wait_for_workflows."
        )
    if transition.workflow.id in ids:
        raise StepError(f"Workflow {transition.workflow.id} cannot wait for itself.")
    return ids


def _group(transition: Transition, key: str) -> list[int]:
    if key not in transition.workflow.groups:
        known = checks.listing(transition.workflow.groups)
        raise StepError(f"No step has started a group {key!r}. The groups so far are: {known}.")
    parent_id, first, last, size = transition.workflow.groups[key]
    members = workflows.children(transition.tx, parent_id, first, last)
    if len(members) != size:
        raise StepError(f"{size - len(members)} of the workflows in the group {key!r} have been purged.")
    return members


def _read(tx: Transaction, ids: list[int]) -> list[Standing]:
    found = workflows.standings(tx, ids)
    # Whatever can still change is read again under a shared lock: see `transition.close` for the other half.
    found |= workflows.standings(tx, [id_ for id_, each in found.items() if not each.final], lock=True)
    _check_found(ids, found)
    return [found[each] for each in ids]


def _check_found(ids: list[int], found: dict[int, Standing]) -> None:
    if unknown := [each for each in ids if each not in found]:
        raise StepError(f"There is no workflow {checks.listing(unknown)} to wait for.")


def _tally_decides(step: WorkflowWait, transition: Transition, subject: int | None) -> bool:
    tx, workflow_id = transition.tx, transition.workflow.id
    if subject is None or not (link := links.find(tx, workflow_id, subject)):
        return False
    outcome = workflows.standings(tx, [subject])[subject].outcome
    if outcome == link.seen or not (tally := joins.load(tx, workflow_id)):
        return False
    for seen, change in ((link.seen, -1), (outcome, 1)):
        if seen == WorkflowStatus.COMPLETED:
            tally.succeeded += change
        elif seen:
            tally.failed += change
    links.update(tx, workflow_id, link._replace(seen=outcome))
    joins.save(tx, workflow_id, tally)
    return Quorum.of(step.mode, step.quorum, tally.total).verdict(tally.succeeded, tally.failed) is not None


def _taken_from(other: Listed, step: WorkflowWait, transition: Transition) -> dict[str, codec.Json]:
    """Another workflow's state, less what a child has only inherited and must not hand back."""
    state: dict[str, codec.Json] = codec.loads(other.state or "{}")
    child = other.workflow
    if child.parent_id != transition.workflow.id or child.written is None:
        return state
    own = set(key_lists.expanded(transition.tx, child.id, child.written))
    if step.result_key is None:  # An inherited value would undo what the parent or a sibling has written.
        return {key: value for key, value in state.items() if key in own}
    # Any of these but a number may hold earlier results, which would multiply with each round.
    late = set(key_lists.expanded(transition.tx, child.id, child.since_results or [])) - own
    return {key: value for key, value in state.items() if key not in late or isinstance(value, int | float)}


def _output(step: WorkflowWait, transition: Transition, ids: Sequence[int]) -> dict[str, codec.Json]:
    output: dict[str, codec.Json] = {}
    size = 0
    for start in range(0, len(ids), _STATES_AT_A_TIME):
        batch = ids[start : start + _STATES_AT_A_TIME]
        states = workflows.whole(transition.tx, batch)
        for workflow_id in batch:
            if workflow_id not in states:
                raise StepError(f"Workflow {workflow_id} was purged just as this step began to wait for it.")
            state = _taken_from(states[workflow_id], step, transition)
            output |= {str(workflow_id): state} if step.result_key else state
            size += len(codec.dumps(state))
        if step.result_key and size > transition.state_limit:
            transition.check_state_size(size)  # Fail now, rather than read the rest.
    if step.result_key is None:
        return output
    transition.workflow.since_results = transition.workflow.since_results or []
    return {step.result_key: output[str(ids[0])] if step.single else output}
