"""`parallel`, and `run_workflow`, which is a parallel step with one branch."""

from collections.abc import Sequence
from typing import Any

import msgspec

from ... import codec
from ...codec import Json
from ...definition.model import Definition, Parallel
from ...errors import Failure, StepError
from ...store.db.transaction import Transaction
from ...store.tables import parts
from ...store.tables.jobs import Job, Role
from ...store.tables.joins import Tally
from ..outcomes import Done, Fail, Outcome
from ..transition import Transition
from .children import reserve
from .fan_out import FanOutKind
from .kind import accept_output


class ParallelKind(FanOutKind[Parallel]):
    def open(self, step: Parallel, transition: Transition) -> Tally:
        reserve(transition, len(step.children()))
        parts.add(
            transition.tx, transition.workflow.id, ((slot, "null") for slot in range(len(step.branches)))
        )
        return Tally(len(step.branches))

    def start(self, step: Parallel, transition: Transition, slots: Sequence[int]) -> None:
        for slot in slots:
            if isinstance(branch := step.branches[slot], Definition):
                self.start_children(step, transition, branch, transition.state, {slot: {}})
            else:
                transition.call(branch, Role.ITEM, slot)

    def top_up(self, step: Parallel, transition: Transition, tally: Tally) -> None:
        # All at once: a branch on a busy queue must not hold up the others.
        self.start(step, transition, range(tally.started, tally.total))
        tally.started = tally.total

    def conclude(self, step: Parallel, transition: Transition, tally: Tally) -> Outcome:
        return Done(self.collected(step, transition.tx, transition.workflow.id, tally))

    def collected(self, step: Parallel, tx: Transaction, workflow_id: int, tally: Tally) -> dict[str, Json]:
        outputs = [codec.loads(part.output) for part in parts.results(tx, workflow_id) if part.succeeded]
        if step.gather_key:
            return {step.gather_key: [output.get(step.gather_key) for output in outputs]}
        merged = {key: value for output in outputs for key, value in output.items()}
        return {step.result_key: merged} if step.result_key else merged

    def failure_text(self, failure: Failure) -> str:
        return codec.dumps(msgspec.to_builtins(failure))

    def give_up(
        self, step: Parallel, transition: Transition, tally: Tally, failure: Failure | None
    ) -> Fail | None:
        if not step.gather_key:
            return super().give_up(step, transition, tally, failure)
        if tally.under_way:
            return None
        first = next(
            part for part in parts.results(transition.tx, transition.workflow.id) if not part.succeeded
        )
        return Fail(msgspec.convert(codec.loads(first.output), Failure))

    def accept(self, step: Parallel, job: Job, value: Any, limit: int) -> tuple[Json, str | None]:
        output, goto = accept_output(value)
        if goto is not None:
            raise StepError("A parallel branch cannot return _next_step. Jump from a step after the join.")
        return codec.dumps_within(output, limit, "The branch's output"), None
