"""Steering a workflow from outside."""

from ..errors import InvalidTransition
from ..store import history, jobs
from ..store.workflows import WorkflowStatus
from . import advance
from .core import Engine
from .turn import Turn


def steer(engine: Engine, workflow_id: int) -> None:
    engine.database.transact(lambda tx: retry(Turn.lock(engine, tx, workflow_id)))


def retry(turn: Turn) -> None:
    workflow = turn.workflow
    if workflow.status is WorkflowStatus.RUNNING:
        return
    if workflow.status is not WorkflowStatus.FAILED:
        raise InvalidTransition(
            f"Workflow {workflow.id} is {workflow.status}, and only a failed workflow can be retried."
        )
    workflow.outcome = workflow.error = workflow.cleanup = None
    workflow.retries += 1
    turn.log(history.Event.RETRIED)
    turn.still_running = frozenset(job.slot for job in jobs.live(turn.tx, workflow.id))
    advance.enter(turn)
    turn.close()
