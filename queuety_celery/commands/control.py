"""Pausing, resuming, retrying and cancelling on a caller's behalf."""

from ..engine import control
from ..engine.control import Command
from ..engine.core import Engine
from ..engine.transition import Transition, close
from ..errors import InvalidTransition
from ..store.db.transaction import Transaction


def steer(engine: Engine, workflow_id: int, command: Command, *, cascade: bool = False) -> bool:
    """Returns False if the workflow was already where the command leads."""

    def change(tx: Transaction) -> bool:
        transition = Transition.lock(engine, tx, workflow_id, strict=command is control.RETRY)
        workflow = transition.workflow
        if applies := command.applies_to(workflow.status, workflow.cleanup):
            command.carry_out(transition)
        elif workflow.status is not command.leads_to:
            raise InvalidTransition(
                f"Workflow {workflow.id} is {workflow.status}, so it cannot be {command.verb}. "
                f"That needs the status {' or '.join(command.allowed_from)}."
            )
        if cascade:
            control.cancel_children(transition)
        close(tx, [transition])
        return applies

    return engine.database.transact(change)
