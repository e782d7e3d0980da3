"""`for_each`: a part for each item of a list.

Items do not flood the broker. A small window of them is due at a time, and claiming one makes the next
due. So idle workers fill up, while other workflows on the queue still get their transition.
"""

from collections.abc import Sequence
from typing import Any

from ... import codec
from ...codec import Json
from ...definition.model import Definition, ForEach
from ...definition.options import ForEachMode
from ...errors import GuardrailExceeded
from ...store.db.sql import micros
from ...store.db.transaction import Transaction
from ...store.tables import joins, parts
from ...store.tables.jobs import Job, Role
from ...store.tables.joins import Tally
from ...store.tables.parts import SHARED
from ..outcomes import Done, ItemsClaimed, Outcome, Returned, Wait
from ..snapshot import Snapshot
from ..transition import Transition
from .children import check_payloads, reserve
from .fan_out import FanOutKind, room_in
from .kind import accept_output, items_of

_WINDOW = 4
_PREFETCH = 4  # A busy Celery worker holds back this many messages for each job that it runs.
_MAX_WINDOW = 1_024
_MANY = 100
_ENTRY_BYTES = len('{"index":0,"item":,"error":},')


class ForEachKind(FanOutKind[ForEach]):
    has_window = True

    def open(self, step: ForEach, transition: Transition) -> Tally:
        items = items_of(transition, step.items_key)
        if len(items) > (allowed := transition.definition.budget.max_for_each_items):
            raise GuardrailExceeded(
                f"state[{step.items_key!r}] has {len(items):,} items, "
                f"and max_for_each_items allows {allowed:,}."
            )
        texts = [codec.dumps(item) for item in items]
        tally = Tally(len(items), opened_at=transition.tx.now)
        if tally.total >= _MANY:  # So many are a backlog from the start.
            tally.opened_at -= micros(transition.engine.settings.burst_seconds)
        if not transition.definition.prune_state_after:
            tally.size = len(codec.dumps({k: v for k, v in transition.state.items() if k != step.result_key}))
        if step.collect and step.mode in (ForEachMode.ALL, ForEachMode.ALL_SETTLED):
            tally.size += sum(map(len, texts)) + _ENTRY_BYTES * len(texts)
        self.check_size(step, transition, tally)
        shared = {key: value for key, value in transition.state.items() if key != step.items_key}
        if step.children():
            check_payloads(transition, shared, [{"item": item} for item in items])
            reserve(transition, len(items))
        parts.add(transition.tx, transition.workflow.id, [(SHARED, codec.dumps(shared)), *enumerate(texts)])
        return tally

    def start(self, step: ForEach, transition: Transition, slots: Sequence[int], since: int = 0) -> None:
        if not isinstance(step.handler, Definition):
            for slot in slots:
                transition.call(step.handler, Role.ITEM, slot, since=since)
        elif slots:
            inputs = parts.inputs(transition.tx, transition.workflow.id, [SHARED, *slots])
            own = {slot: {"item": codec.loads(inputs[slot])} for slot in slots}
            self.start_children(step, transition, step.handler, codec.loads(inputs[SHARED]), own)

    def top_up(self, step: ForEach, transition: Transition, tally: Tally, window: int = _WINDOW) -> None:
        room = min(tally.total - tally.started, room_in(step, tally))
        if not isinstance(step.handler, Definition):
            taken = transition.offer_items(step.handler, range(tally.started, tally.started + room))
            tally.started, tally.claimed = tally.started + taken, tally.claimed + taken
            room = min(room - taken, window - (tally.started - max(tally.claimed, tally.ended)))
        # Backdate `due_at`, so that workers detect the backlog.
        since = 0 if step.concurrency else tally.opened_at
        self.start(step, transition, range(tally.started, tally.started + room), since)
        tally.started += max(room, 0)

    def claimed(self, step: ForEach, transition: Transition, event: ItemsClaimed) -> None:
        tx, workflow = transition.tx, transition.workflow
        if not workflow.outcome and (tally := joins.load(tx, workflow.id)):
            tally.claimed = min(max(tally.claimed, tally.ended) + event.count, tally.started)
            running = 0 if event.quick else max(tally.claimed - tally.ended, 0)
            self.top_up(step, transition, tally, min(_WINDOW + _PREFETCH * running, _MAX_WINDOW))
            joins.save(tx, workflow.id, tally)

    def runs_every_item(self, step: ForEach) -> bool:
        return step.mode in (ForEachMode.ALL, ForEachMode.ALL_SETTLED) and not step.concurrency

    def keep(self, step: ForEach, tally: Tally, succeeded: bool, text: str) -> bool:
        if step.collect if succeeded else step.mode is ForEachMode.ALL_SETTLED:
            tally.size += len(text)
        return step.collect or not succeeded or not tally.succeeded

    def check_size(self, step: ForEach, transition: Transition, tally: Tally) -> None:
        if step.result_key and tally.size > transition.state_limit:
            raise _too_large(tally.size, transition)

    def conclude(self, step: ForEach, transition: Transition, tally: Tally) -> Outcome:
        if step.reducer is None:
            return Done(self._checked(step, transition, tally))
        transition.call(step.reducer, Role.REDUCER)
        return Wait()

    def reduced(self, step: ForEach, transition: Transition, event: Returned) -> Done:
        tally = joins.load(transition.tx, transition.workflow.id) if step.result_key else None
        return Done(
            (self._checked(step, transition, tally) if tally else {}) | event.value, event.goto, event.details
        )

    def collected(self, step: ForEach, tx: Transaction, workflow_id: int, tally: Tally) -> dict[str, Json]:
        return {step.result_key or f"{step.name}_results": _outcome(step, tx, workflow_id, tally)}

    def arguments(
        self, step: ForEach, snapshot: Snapshot, taken: Sequence[Job], tx: Transaction
    ) -> list[list[str]]:
        workflow_id, slots = snapshot.workflow.id, [job.slot for job in taken]
        if taken[0].role is Role.ITEM:
            inputs = parts.inputs(tx, workflow_id, [SHARED, *slots])
            # If the step is over, these are a later one's parts, and may lack any of the slots.
            return [[inputs[SHARED], inputs[slot]] for slot in slots] if len(inputs) > len(slots) else []
        [state], tally = super().arguments(step, snapshot, taken, tx), joins.load(tx, workflow_id)
        return [[*state, codec.dumps(_outcome(step, tx, workflow_id, tally))]] if tally else []

    def accept(self, step: ForEach, job: Job, value: Any, limit: int) -> tuple[Json, str | None]:
        if job.role is Role.REDUCER:
            return accept_output(value)
        return codec.dumps_within(codec.prepare(value, "output"), limit, "The item's output"), None

    def _checked(self, step: ForEach, transition: Transition, tally: Tally) -> dict[str, Json]:
        output = self.collected(step, transition.tx, transition.workflow.id, tally)
        others = {} if transition.definition.prune_state_after else transition.state
        if (size := len(codec.dumps(others | output))) > transition.state_limit:
            raise _too_large(size, transition)
        return output


def _outcome(step: ForEach, tx: Transaction, workflow_id: int, tally: Tally) -> Json:
    winner, results, failures = None, [], []
    for part in parts.results(tx, workflow_id):
        entry = {"index": part.slot, "item": codec.loads(part.input)}
        entry["output" if part.succeeded else "error"] = codec.loads(part.output)
        if not part.succeeded:
            failures.append(entry)
        elif step.collect:
            results.append(entry)
        if part.succeeded and part.place == 0:
            winner = entry
    counts = {"total": tally.total, "succeeded": tally.succeeded, "failed": tally.failed}
    lists = {"winner": winner, "results": results, "failures": failures}
    return {"mode": step.mode.value, "quorum": step.quorum, **counts, **lists}


def _too_large(size: int, transition: Transition) -> GuardrailExceeded:
    return GuardrailExceeded(
        f"With this step's outcome the state would take at least {size:,} bytes, and max_state_bytes allows "
        f"{transition.state_limit:,}. Pass collect=False, or a reducer with no result_key."
    )
