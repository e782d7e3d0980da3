"""Handlers that the tests of the kinds of step share."""

from queuety_celery import PermanentError, current_step, step
from tests.support import ledger


@step
def mark(state):
    """Writes its own step's name."""
    ledger.record(state=state)
    return {current_step().name: True}


@step
def count(state):
    ledger.record()
    return {"count": state.get("count", 0) + 1}


@step
def broken(state):
    """Fails until the test calls `mend()`."""
    ledger.record("broken")
    if not ledger.count("mended"):
        raise PermanentError("out of order")
    return {"repaired": True}


def mend():
    ledger.note("mended")


def retry(queuety, status):
    queuety.retry_workflow(status.workflow_id)
    return settle(queuety, status)


def settle(queuety, status):
    queuety.run_until_idle()
    return queuety.workflow_status(status.workflow_id)


def children(queuety, status):
    """Oldest first."""
    ids = sorted(child.workflow_id for child in queuety.list_workflows(parent=status.workflow_id))
    return [queuety.workflow_status(child_id) for child_id in ids]
