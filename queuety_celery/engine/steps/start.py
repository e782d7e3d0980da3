"""`start_workflows`: hand items over to independent workflows."""

from ... import codec
from ...definition.model import Start
from ...errors import StepError
from ..outcomes import Done, Outcome
from ..turn import Turn
from .children import Payload, check_payloads, reserve, start_children
from .kind import Kind, items_of

_WIDEST_ID = 10**12


class StartKind(Kind[Start]):
    def enter(self, step: Start, turn: Turn) -> Outcome:
        items = [{}] if step.items_key is None else items_of(turn, step.items_key)
        own = [_payload(step, index, item) for index, item in enumerate(items)]
        # Whatever could fail the step is checked first: a retry must not start the children again.
        turn.fitted(turn.state | {step.result_key: [_WIDEST_ID] * len(own)})
        check_payloads(turn, inherited := _inherited(step, turn), own)
        reserve(turn, len(own))
        ids = start_children(turn, step.workflow, inherited, own)
        if not step.group_key:
            return Done({step.result_key: ids})
        group = turn.workflow.id, min(ids, default=0), max(ids, default=0), len(ids)
        turn.workflow.groups[step.group_key] = group
        return Done({step.result_key: ids}, details={"groups": {step.group_key: group}})


def _inherited(step: Start, turn: Turn) -> Payload:
    if isinstance(step.inherit_state, tuple):
        return {key: turn.state[key] for key in step.inherit_state if key in turn.state}
    left_out = (step.items_key, step.result_key)
    return {key: value for key, value in turn.state.items() if step.inherit_state and key not in left_out}


def _payload(step: Start, index: int, item: codec.Json) -> Payload:
    if (keys := codec.keys_of(item)) is None:
        return {step.payload_key: item}
    if control := next(filter(codec.is_control_key, keys), None):
        raise StepError(
            f"state[{step.items_key!r}][{index}] cannot be a payload: "
            f"its key {control!r:.80} starts with '_'. "
            "Rename that key, or wrap the item in a dict."
        )
    return dict(item)
