"""Finding out whether a transaction has committed, when its COMMIT got no reply or is a caller's.

A transaction that must not be repeated leaves its id behind: in the history that it writes, or as the
token of a lease that it grants. Its `commit_marker` names a workflow, and perhaps the slot of a job,
that it has held locked since before its last round trip.
"""

from .sql import Sql
from .transaction import Transaction

_LOCK_WORKFLOW = Sql("SELECT 1 FROM {workflows} WHERE id = :workflow_id {for_update}")
_LOCK_JOB = Sql("SELECT 1 FROM {jobs} WHERE workflow_id = :workflow_id AND slot = :slot {for_update}")
_LANDED = Sql("""
    SELECT EXISTS (SELECT 1 FROM {history} WHERE workflow_id = :workflow_id AND transaction_id = :id)
        OR EXISTS (SELECT 1 FROM {jobs} WHERE phase = 'leased' AND token = :id)
""")
_VISIBLE = Sql(
    "SELECT transaction_id FROM {history} WHERE workflow_id IN [workflows] AND transaction_id IN [ids]"
)


def landed(tx: Transaction, earlier: Transaction) -> bool:
    """A plain read could see nothing and the commit land later. The locks wait for `earlier` to end."""
    if earlier.commit_marker is None:  # It is safe to repeat.
        return False
    workflow_id, slot = earlier.commit_marker
    tx.run(_LOCK_WORKFLOW, workflow_id=workflow_id)
    tx.run(_LOCK_JOB, workflow_id=workflow_id, slot=slot)
    return bool(tx.rows(_LANDED, workflow_id=workflow_id, id=earlier.id)[0][0])


def visible(tx: Transaction, workflow_ids: dict[int, int]) -> set[int]:
    """Which of these transactions, each given with a workflow whose history it wrote, can be seen by now."""
    return {row[0] for row in tx.rows(_VISIBLE, workflows=workflow_ids.values(), ids=workflow_ids.keys())}
