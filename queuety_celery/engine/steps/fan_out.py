"""What `parallel`, `for_each` and `run_workflow` share: parts that run apart, and one join.

A part is a job if it has a handler, or a child workflow if it has a definition. Parts start in order,
and each result is recorded under the workflow's lock, so exactly one of them settles the step.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, TypeVar

import msgspec

from ... import codec
from ...codec import Json
from ...definition.model import Definition, FanOut
from ...errors import Failure, StepError
from ...store.db.transaction import Transaction
from ...store.tables import history, jobs, joins, links, parts, workflows
from ...store.tables.jobs import Role
from ...store.tables.joins import Tally
from ...store.tables.links import Link
from ...store.tables.workflows import Waiting, WorkflowStatus
from ..outcomes import Done, Event, Fail, Outcome, Raised, Returned, Wait, Woken
from ..quorum import Quorum
from ..snapshot import Snapshot
from ..transition import Transition
from . import children, owned
from .kind import Kind

F = TypeVar("F", bound=FanOut)


class FanOutKind(Kind[F]):
    outlasts_its_workflow = True

    @abstractmethod
    def open(self, step: F, transition: Transition) -> Tally:
        """Check the work, and store the parts."""

    @abstractmethod
    def start(self, step: F, transition: Transition, slots: Sequence[int]) -> None:
        """Give each of these parts its job or its child."""

    @abstractmethod
    def top_up(self, step: F, transition: Transition, tally: Tally) -> None:
        """Start as many more parts as should be under way."""

    @abstractmethod
    def conclude(self, step: F, transition: Transition, tally: Tally) -> Outcome:
        """Enough parts have succeeded."""

    @abstractmethod
    def collected(self, step: F, tx: Transaction, workflow_id: int, tally: Tally) -> dict[str, Json]:
        """What the parts that have ended add to the state."""

    def keep(self, step: F, tally: Tally, succeeded: bool, text: str) -> bool:
        """Count a result's size, and say whether to keep it."""
        return True

    def failure_text(self, failure: Failure) -> str:
        return codec.dumps(str(failure))

    def give_up(self, step: F, transition: Transition, tally: Tally, failure: Failure | None) -> Fail | None:
        """Too few parts can still succeed. `failure` is that of the part that has just ended, if any."""
        return Fail(_out_of_reach(Quorum.of(step.mode, step.quorum, tally.total), tally, failure))

    def check_size(self, step: F, transition: Transition, tally: Tally) -> None:
        return

    def enter(self, step: F, transition: Transition) -> Outcome:
        if tally := joins.load(transition.tx, transition.workflow.id):
            self._reopen(step, transition, tally)
        else:
            joins.add(transition.tx, transition.workflow.id, tally := self.open(step, transition))
            transition.workflow.entered = True  # It has rows now, even if it fails at once.
        return self._proceed(step, transition, tally, None) or Wait(
            Waiting("workflow") if step.all_children else None
        )

    def resume(self, step: F, transition: Transition, event: Event) -> Outcome | None:
        if isinstance(event, Woken):
            return self._hear_from_child(step, transition, event.job.subject)
        if event.job.role is Role.REDUCER:
            return Fail(event.failure) if isinstance(event, Raised) else self.reduced(step, transition, event)
        if isinstance(event, Raised):
            return self._parts_ended(step, transition, [(event.job.slot, event.failure, {})])
        return self._parts_ended(
            step, transition, [(each.job.slot, each.value, each.details) for each in (*event.earlier, event)]
        )

    def reduced(self, step: F, transition: Transition, event: Returned) -> Done:
        return Done(event.value, event.goto, event.details)

    def stop(self, step: F, transition: Transition) -> None:
        tally = _tally(transition)
        unsuccessful = [
            link
            for link in links.of(transition.tx, transition.workflow.id)
            if link.seen != WorkflowStatus.COMPLETED
        ]
        standings = workflows.standings(transition.tx, [link.target_id for link in unsuccessful])
        for link in unsuccessful:
            if child := standings.get(link.target_id):
                if link.seen:
                    self._forget_failure(transition, tally, link.slot)
                owned.stop(transition, link, _child_definition(step, link), child)
        joins.save(transition.tx, transition.workflow.id, tally)

    def busy(self, step: F, transition: Transition) -> bool:
        if step.all_children:  # There may be many, and the tally knows.
            return _tally(transition).under_way > 0
        return links.any_open(transition.tx, transition.workflow.id)

    def abandon(self, step: F, transition: Transition) -> dict[str, Json] | None:
        tally = _tally(transition)
        return self.collected(step, transition.tx, transition.workflow.id, tally) if tally.succeeded else None

    def leave(self, step: F, transition: Transition) -> None:
        for table in (joins, parts, links):
            table.clear(transition.tx, transition.workflow.id)

    def describe(self, step: F, snapshot: Snapshot, tx: Transaction) -> dict[str, Any]:
        workflow = snapshot.workflow
        fields = {}
        if step.children():
            fields = children.describe_links(tx, workflow.id, step.mode, step.quorum, step.result_key)
        if workflow.compensations_left is None and (tally := joins.load(tx, workflow.id)):
            fields["progress"] = {"total": tally.total, "succeeded": tally.succeeded, "failed": tally.failed}
        return fields

    def start_children(
        self,
        step: F,
        transition: Transition,
        definition: Definition,
        shared: children.Payload,
        own: dict[int, children.Payload],
    ) -> None:
        ids = children.start_children(transition, definition, shared, list(own.values()), owned=True)
        new = [Link(child_id, slot) for child_id, slot in zip(ids, own, strict=True)]
        children.add_links(transition, new, stops=[definition] if step.settles_early else [])

    def _parts_ended(
        self, step: F, transition: Transition, ended: list[tuple[int, str | Failure, dict[str, Any]]]
    ) -> Outcome | None:
        tally, failure = _tally(transition), None
        for slot, result, details in ended:
            if isinstance(result, str):
                transition.log(history.Event.ITEM_COMPLETED, {"index": slot, **details}, result)
                succeeded, text = True, result
            else:
                failure = msgspec.structs.replace(result, index=slot)
                succeeded, text = False, self.failure_text(failure)
            kept = text if self.keep(step, tally, succeeded, text) else None
            parts.end(transition.tx, transition.workflow.id, slot, succeeded, tally.succeeded, kept)
            tally.succeeded, tally.failed = tally.succeeded + succeeded, tally.failed + (not succeeded)
        return self._proceed(step, transition, tally, failure)

    def _proceed(
        self, step: F, transition: Transition, tally: Tally, failure: Failure | None
    ) -> Outcome | None:
        try:
            if transition.workflow.outcome:
                return None
            quorum = Quorum.of(step.mode, step.quorum, tally.total)
            verdict = quorum.verdict(tally.succeeded, tally.failed - tally.to_retry)
            if verdict is False:
                return self.give_up(step, transition, tally, failure)
            self.check_size(step, transition, tally)
            if verdict is None:
                self._retry_failed(step, transition, tally)
                self.top_up(step, transition, tally)
                return None
            transition.workflow.unrepeatable = False  # No part is going to run again.
            if tally.under_way or (tally.failed and step.settles_early and step.children()):
                _drop_the_rest(step, transition, tally)
        finally:
            joins.save(transition.tx, transition.workflow.id, tally)
        return self.conclude(step, transition, tally)

    def _hear_from_child(self, step: F, transition: Transition, child_id: int | None) -> Outcome | None:
        tx, workflow_id = transition.tx, transition.workflow.id
        if child_id is None or not (link := links.find(tx, workflow_id, child_id)) or link.seen:
            return None
        result = owned.hear(transition, link, _child_definition(step, link))
        return (
            self._parts_ended(step, transition, [(link.slot, result, {"workflow": child_id})])
            if result
            else None
        )

    def _reopen(self, step: F, transition: Transition, tally: Tally) -> None:
        """After a retry: what has succeeded is kept, and so is what is still running."""
        if Quorum.of(step.mode, step.quorum, tally.total).verdict(tally.succeeded, tally.failed):
            return
        parts.mark_to_retry(transition.tx, transition.workflow.id)
        linked = {link.slot for link in links.of(transition.tx, transition.workflow.id)}
        again = [
            slot
            for slot in parts.unfinished(transition.tx, transition.workflow.id, tally.started)
            if slot not in linked
        ]
        tally.to_retry, tally.claimed, tally.opened_at = (
            tally.failed,
            tally.started - len(again),
            transition.tx.now,
        )
        self.start(step, transition, again)

    def _retry_failed(self, step: F, transition: Transition, tally: Tally) -> None:
        """Run failed parts again. They may be many more than `concurrency` allows at once."""
        if (count := min(tally.to_retry, room_in(step, tally))) <= 0:
            return
        slots = parts.to_retry(transition.tx, transition.workflow.id, count)
        for slot in slots:
            self._forget_failure(transition, tally, slot)
        retried = {
            link.slot
            for link in links.at(transition.tx, transition.workflow.id, slots)
            if owned.retry(transition, link)
        }
        tally.to_retry, tally.claimed = tally.to_retry - len(slots), tally.claimed - len(slots)
        self.start(step, transition, [slot for slot in slots if slot not in retried])

    def _forget_failure(self, transition: Transition, tally: Tally, slot: int) -> None:
        parts.reopen(transition.tx, transition.workflow.id, slot)
        tally.failed -= 1


def room_in(step: FanOut, tally: Tally) -> int:
    """How many more parts may be under way."""
    return (step.concurrency or tally.total) - tally.under_way


def _tally(transition: Transition) -> Tally:
    tally = joins.load(transition.tx, transition.workflow.id)
    assert tally, "an entered fan-out has a tally"
    return tally


def _child_definition(step: FanOut, link: Link) -> Definition:
    definition = step.part(link.slot)
    assert isinstance(definition, Definition)
    return definition


def _drop_the_rest(step: FanOut, transition: Transition, tally: Tally) -> None:
    """Settled early. Deleting a running item's job fences its result out."""
    tally.started -= tally.under_way  # They will never be heard of, so a cleanup must not wait for them.
    for job in jobs.live(transition.tx, transition.workflow.id):
        if job.slot >= 0:
            transition.delete_job(job.slot)
    for link in links.of(transition.tx, transition.workflow.id):
        if not link.seen:
            transition.send_command(link.target_id, Role.DROP)
            links.delete(transition.tx, transition.workflow.id, link.target_id)
        elif link.seen == WorkflowStatus.FAILED and owned.has_children_at_work(
            transition.tx, link.target_id, _child_definition(step, link)
        ):
            transition.send_command(link.target_id, Role.CANCEL)


def _out_of_reach(quorum: Quorum, tally: Tally, failure: Failure | None) -> Failure:
    if failure and tally.failed == 1 and quorum.need == tally.total:
        return failure
    why = f"The step needs {quorum.need} of {tally.total} items to succeed, and {tally.failed} failed."
    if failure is None:
        raise StepError(f"The step needs {quorum.need} items to succeed, and there are {tally.total}.")
    return msgspec.structs.replace(failure, message=f"{failure.message} ({why})")
