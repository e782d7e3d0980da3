"""Cancels that are on their way down a tree of workflows.

A cancel changes one workflow, and leaves a job for each child, whose cancel does the same in turn. So a
workflow that a cancel covers is either cancelled already, or has such a job, or an ancestor has. A claim and
a boundary both look for that job, so it takes effect however long it waits in its queue.
"""

from collections.abc import Iterable
from itertools import pairwise, takewhile

from ..store.db.transaction import Transaction
from ..store.tables import jobs, links
from ..store.tables.jobs import Role
from ..store.tables.workflows import Workflow


class PendingCancels:
    """Queues its reads, so that they share the transaction's next round trip. Only children need any."""

    def __init__(self, tx: Transaction, workflows: Iterable[Workflow]) -> None:
        self._tx = tx
        self._children = {workflow.id: workflow for workflow in workflows if workflow.ancestors}
        if self._children:
            # Links first: a child whose link has gone was sent a cancel, which the second read then finds.
            lineages = list(map(_lineage, self._children.values()))
            self._links = links.read_to(tx, {each for lineage in lineages for each in lineage[:-1]})
            self._jobs = jobs.read_cancels(tx, {each for lineage in lineages for each in lineage})

    def covered(self) -> set[int]:
        """The ids of the workflows that one of these cancels is going to reach."""
        if not self._children:
            return set()
        self._tx.flush()
        pending, linked = set(self._jobs.rows), {row[:2] for row in self._links.rows}
        return {each.id for each in self._children.values() if pending and _is_covered(each, pending, linked)}


def _lineage(workflow: Workflow) -> list[int]:
    """The workflow and its ancestors, less the topmost, which has no parent to send it a cancel."""
    return [workflow.id, *workflow.ancestors[:-1]]


def _is_covered(workflow: Workflow, pending: set[tuple[int, str]], linked: set[tuple[int, int]]) -> bool:
    lineage = _lineage(workflow)
    if any((each, Role.CANCEL_ALL) in pending for each in lineage):
        return True
    # A plain cancel passes only from a workflow to the parts of its open step.
    owners = takewhile(linked.__contains__, pairwise(lineage[: workflow.owned_depth + 1]))
    reaching = [workflow.id, *(parent for _, parent in owners)]
    return any((each, role) in pending for each in reaching for role in jobs.CANCELS)
