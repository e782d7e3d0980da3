"""`start_workflows`: hand items over to independent workflows."""

from ... import codec
from ...definition.model import Start
from ...errors import StepError
from ..outcomes import Done, Outcome
from ..transition import Transition
from .children import Payload, check_payloads, reserve, start_children
from .kind import Kind, items_of

_WIDEST_ID = 10**12


class StartKind(Kind[Start]):
    def enter(self, step: Start, transition: Transition) -> Outcome:
        items = [{}] if step.items_key is None else items_of(transition, step.items_key)
        own = [_payload(step, index, item) for index, item in enumerate(items)]
        # Whatever could fail the step is checked first: a retry must not start the children again.
        transition.check_state_size(
            len(codec.dumps(transition.state | {step.result_key: [_WIDEST_ID] * len(own)}))
        )
        check_payloads(transition, inherited := _inherited(step, transition), own)
        reserve(transition, len(own))
        ids = start_children(transition, step.workflow, inherited, own)
        if not step.group_key:
            return Done({step.result_key: ids})
        group = transition.workflow.id, min(ids, default=0), max(ids, default=0), len(ids)
        transition.workflow.groups[step.group_key] = group
        return Done({step.result_key: ids}, details={"groups": {step.group_key: group}})


def _inherited(step: Start, transition: Transition) -> Payload:
    if isinstance(step.inherit_state, tuple):
        return {key: transition.state[key] for key in step.inherit_state if key in transition.state}
    left_out = (step.items_key, step.result_key)
    return {
        key: value for key, value in transition.state.items() if step.inherit_state and key not in left_out
    }


def _payload(step: Start, index: int, item: codec.Json) -> Payload:
    if (entries := codec.entries_of(item)) is None:
        return {step.payload_key: item}
    for key, _ in entries:
        if not isinstance(key, str) or codec.is_control_key(key):
            fault = "starts with '_'" if isinstance(key, str) else "is not a string"
            raise StepError(
                f"state[{step.items_key!r}][{index}] cannot be a payload: "
                f"its key {codec.preview(codec.dumps(key))!r:.80} {fault}. "
                "Rename that key, or wrap the item in a dict."
            )
    return dict(entries)
