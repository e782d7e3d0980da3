"""The reference interpreter: one workflow, in memory, in step with the real one.

It learns from the engine only the order of events. It works out for itself whether each may happen now and
what must come of it, from what the handlers returned and the commands that were given.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from tests.model import rules
from tests.model.plans import END
from tests.model.questions import Questions

CLEANUP = ("undo", "on_cancel", "on_failure")


class Signal(NamedTuple):
    name: str
    data: dict
    at: int


@dataclass(eq=False)
class Call:
    role: str
    step_seq: int
    index: int | None
    fenced: bool = False


class Run:
    def __init__(self, world, workflow_id, plan, payload, parent=None):
        self.world, self.id, self.plan, self.parent = world, workflow_id, plan, parent
        self.state, self.payload_keys, self.writes = payload, set(payload), []
        self.position = self.step_seq = self.last_commit = 0
        self.outcome = self.ended_at = self.group = self.slot = None
        self.paused = self.undoing = self.cleanup_failed = self.answered = self.cascaded = self.heard = False
        self.was_undoing = self.has_failed_cleanup = self.cleaning = self.on_its_own = False
        self.is_dropped = self.has_failed = self.cancelled_from_above = False
        self.worked_in = []
        self.began_at, self.covered_at = world.now, math.inf
        self.since_results = parent and parent.since_results
        self.questions = Questions(self)
        self.loops, self.keys, self.spent, self.orphaned = {}, {}, {}, {}
        self.signals, self.to_undo, self.calls, self.hooks_due, self.started = [], [], [], set(), []
        self.dropped, self.returned, self.raised = [], {}, {}
        self.leases, self.taken_back = {}, set()  # By slot: a token, and whether its job could start then.
        self._begin_step()

    def _begin_step(self):
        self.results, self.children, self.blamed, self.ever_failed = {}, {}, set(), set()
        self.waiting_since, self.gave_up, self.reducing = None, False, False

    @property
    def step(self):
        return self.plan.steps[self.position] if self.position < len(self.plan.steps) else None

    @property
    def total(self):
        return len(self.state[self.step.items] if self.step.items else self.step.parts)

    @property
    def expired(self):
        return not self.in_time(self.world.now)

    def in_time(self, moment):
        return (
            None in (self.waiting_since, self.step.seconds) or moment < self.waiting_since + self.step.seconds
        )

    @property
    def overdue(self):
        return bool(self.plan.deadline) and self.world.now > self.began_at + self.plan.deadline

    @property
    def compensates(self):
        return self.outcome == "cancelled" or (self.outcome == "failed" and self.plan.compensate_on_failure)

    @property
    def settled(self):
        return self.reducing or rules.reached(self.step, self.total, len(self.results), 0)

    @property
    def running(self):
        return [call for call in self.calls if self.wants(call)]

    def wants(self, call):
        late = call.role == "part" and (call.step_seq != self.step_seq or self.reducing)
        return not (call.fenced or late)

    def lost(self, token):
        return token in self.taken_back

    def may_start(self, *, claimed_in_time=False):
        stopped = (self.outcome or self.paused or self.covered) and not claimed_in_time
        assert not (stopped or self.overdue), "work starts in a workflow that is stopped"
        assert self.step_seq < self.plan.max_transitions, "work starts past max_transitions"

    def left_to_undo(self, shown=None):
        """Oldest first. A fan-out that ends part-done comes last."""
        part_done = self.results and self.step.compensated and not self.undoing
        if not part_done:
            return self.to_undo
        return [*self.to_undo, (self.step.name, self.state | rules.collected(self, shown or {}))]

    # Handlers

    def called(self, role, context, state, rest):
        index = context.index
        assert not self.lost(context._job.token), "a job starts after its lease was taken back"
        assert not any(call.index == index for call in self.running), "one job runs twice at once"
        self.cleaning = role in CLEANUP
        if not self.cleaning and context.attempt - 1 == self.orphaned.pop(index, None):
            self.spent[index] = context.attempt - 1
        assert context.attempt == self.spent.get(index, 0) + 1 <= self.plan.attempts, "wrong attempt"
        if role in CLEANUP:
            self._cleanup_called(role, context, state)
        else:
            self._step_called(role, context, state, rest)
            place = self.id, self.step_seq, index
            assert self.keys.setdefault(place, context.key) == context.key, "the key changed"
            assert self.world.keys.setdefault(context.key, place) == place, "a key was used again"
        self.calls.append(call := Call(role, self.step_seq, index))
        return call

    def _step_called(self, role, context, state, rest):
        step, expected, extra = self.step, self.state, ()
        self.may_start(claimed_in_time=context._job.shared and self.leases[context._job.slot][1])
        assert context.name == step.name
        assert not self.gave_up, "a step runs after its last attempt"
        if role == "part":
            assert context.index not in {*self.results, *self.blamed}, "a part that has ended runs again"
            assert self.outcome or not self.settled, "a part starts after its step has settled"
            assert len(self.running) < (step.concurrency or self.total), "too many items at once"
            if step.items:
                expected, extra = _without(self.state, step.items), (context.index,)
        elif role == "reducer":
            assert rules.reached(step, self.total, len(self.results), len(self.ever_failed))
            extra = (rules.outcome(self, rest[0]),)
        elif step.kind == "stream":
            extra = (["one", "two"],)
        assert (state, rest) == (expected, extra)

    def _cleanup_called(self, role, context, state):
        assert not self.running, "the cleanup starts while work is still running"
        assert not self.cleanup_failed, "the cleanup goes on after it has failed"
        if role == "undo":
            assert self.compensates
            if self.outcome == "cancelled" and not self.undoing:
                awaited = (child for child in self.children.values() if not child.is_dropped)
                assert all(child.outcome for child in awaited), "a child is still running"
            self.to_undo, self.undoing = self.left_to_undo(state), True
            assert [(context.name, state)] == self.to_undo[-1:]
            return
        assert role in self.hooks_due, "a hook runs without cause, or twice"
        assert state == self.state
        if role == "on_cancel" or self.plan.compensate_on_failure:
            assert not self.left_to_undo(), "a hook runs before the compensations"

    def returning(self, role, context):
        assert role in CLEANUP or not self.covered or context.cancelled, "a handler does not see the cancel"

    def ended(self, call, result):
        self.calls.remove(call)
        if self.wants(call):
            (self.raised if isinstance(result, Exception) else self.returned)[call.index] = result

    def committed(self, tokens):
        active, known = not (self.outcome or self.paused or self.covered), dict(self.leases.values())
        self.leases = {slot: (token, known.get(token, active)) for slot, token in tokens.items()}
        assert self.outcome or not (self.returned or self.raised), "a result was not recorded"
        self.returned, self.raised = {}, {}
        if self.outcome and not self.cleaning:
            self._forget_attempts()
        if not (self.outcome or self.step):
            assert not self.covered, "a workflow completes after a cancel, and so is never undone"
            self._end("completed")

    # Events, as the history names them

    def happened(self, event):
        self.last_commit, self.heard = self.world.commits, False
        getattr(self, f"_on_{event.name}")(event)
        self.questions.happened(event)
        parent = self.parent
        is_part = parent and parent.children.get(self.slot) is self and self.slot not in parent.results
        if is_part and self.outcome in ("failed", "cancelled"):
            parent.blamed.add(self.slot)
            parent.ever_failed.add(self.slot)

    def start_child(self, workflow_id, name, payload):
        self.may_start()
        step = self.step
        names = [part and part.name for part in step.parts]
        slot = payload["item"] if step.items else names.index(name)
        expected = _without(self.state, step.items, *["ids"] * (step.kind == "start")) if step.inherit else {}
        assert payload == expected | ({"item": slot} if step.items else {})
        if earlier := self.children.get(slot):
            assert not (earlier.cancelled_from_above and earlier.keeps_work), "a retry repeats a child's work"
            assert earlier.outcome == "cancelled" or earlier.undoing, "a child is started twice"
        assert slot not in self.results
        busy = [
            each for index, each in self.children.items() if index not in {*self.ever_failed, *self.results}
        ]
        assert len(busy) < (step.concurrency or self.total), "too many children at once"
        child = self.children[slot] = Run(
            self.world, workflow_id, step.parts[names.index(name)], payload, self
        )
        child.slot = slot
        self.started.append(child)
        return child

    def _on_step_completed(self, event):
        step, output = self.step, event.data or {}
        assert step.name == self.plan.steps[event.position].name
        assert event.step_seq == self.step_seq, "a pass is recorded twice, or not at all"
        if self.paused or self.outcome:
            assert event.after_handler, "a stopped workflow moves on"
        assert not self.undoing
        allowed = [each for each in rules.endings(self, output) if isinstance(each, rules.Done)]
        assert [each.output for each in allowed] == [output]
        [done] = allowed
        self._consume(done)
        self.worked_in.append(step)
        if step.kind in ("workflow", "workflows", "group") and done.output and step.result_key:
            self.since_results = self.since_results or set()
        self._merge(done.output)
        if step.compensated:
            self.to_undo.append((step.name, self.state))
        if step.kind == "start":
            self.group = done.output["ids"]
        else:
            self.dropped += [each for slot, each in self.children.items() if slot not in self.ever_failed]
            self._drop_the_rest()
        self._move(done.goto)
        self.returned.pop(None, None)
        self.spent = {}
        self._begin_step()

    def _consume(self, ending):
        self.signals = [signal for signal in self.signals if signal not in ending.takes]

    def _merge(self, output):
        if output:
            self.state = self.state | output
            self.writes.append(list(output))
            self.since_results = None if self.since_results is None else {*self.since_results, *output}
        if output and self.plan.prune:
            kept = self.payload_keys.union(*self.writes[-self.plan.prune :])
            self.state = {key: value for key, value in self.state.items() if key in kept}

    def _move(self, goto):
        names = [*(step.name for step in self.plan.steps), END]
        here, there = self.position, names.index(goto) if goto else self.position + 1
        if self.step.kind == "repeat":
            self.loops[here] = self.loops.get(here, 0) + 1 if there < here else 0
        for end in self.loops:
            start = names.index(self.plan.steps[end].target)
            if there == start and not start <= here <= end:
                self.loops[end] = 0
        self.position, self.step_seq = there, self.step_seq + 1

    def _on_item_completed(self, event):
        index = event.details["index"]
        assert index not in self.results, "a part is recorded twice"
        assert self.outcome or not self.settled, "a late result is kept"
        if child := self.children.get(index):
            assert child.outcome == "completed" or (self.outcome and not child.step and not child.undoing)
            if child.since_results is not None:
                self.since_results = self.since_results or set()
            expected = {key: child.state[key] for keys in child.writes for key in keys if key in child.state}
        else:
            expected = self.returned.pop(index)
        assert event.data == expected
        self.results[index] = expected
        self.worked_in.append(self.step)
        self.blamed.discard(index)
        self.ever_failed.discard(index)
        self._note_settling()

    def _note_settling(self):
        if self.step.handler and not self.outcome and self.settled:
            self._drop_the_rest()
            self.reducing = True

    def _on_attempt_failed(self, event):
        index, error = event.details["index"], event.details["error"]["type"]
        spent = self.spent.get(index, 0)
        if error != "WorkerLost":
            assert type(self.raised.pop(index)).__name__ == error
            spent += 1
        else:
            spent = self.spent[index] = spent or self.orphaned.pop(index)
        last = error == "PermanentError" or spent == self.plan.attempts
        assert last == (event.details["retry_in"] is None), "wrong number of attempts"
        self.spent[index] = spent
        if last:
            del self.spent[index]
            if index is not None:
                self.blamed.add(index)
                self.ever_failed.add(index)
            elif event.details["role"] in ("step", "reducer"):
                self.gave_up = True

    def _on_postponed(self, event):
        assert type(self.raised.pop(event.details["index"])).__name__ == "RetryLater"

    def _on_lease_lost(self, event):
        index, shared = event.details["index"], event.details.get("shared", False)
        self.taken_back.add(self.leases[-1 if index is None else index][0])
        started = [call for call in self.running if call.index == index]
        assert len(started) == 1 or shared, "a job that was leased alone had not started"
        for call in started:
            call.fenced = True
        self.spent[index] = self.spent.get(index, 0) + (not shared)
        if self.outcome:  # A retry may come before a worker has cleared the job away, and then it goes on.
            self.orphaned[index] = self.spent[index]

    def _on_waiting(self, event):
        self.may_start()
        if self.waiting_since is None:
            self.waiting_since = self.world.now

    def _on_signal(self, event):
        assert self.world.command == ("signal", self)
        self.signals.append(Signal(*self.world.message, self.world.now))

    def _on_paused(self, event):
        assert self.world.command == ("pause", self)
        self.paused = True

    def _on_resumed(self, event):
        assert self.world.command == ("resume", self)
        self.paused = False

    def _on_failed(self, event):
        assert not self.outcome
        error = event.details["error"]["type"]
        if not (self.overdue and "must_complete_within" in event.details["error"]["message"]):
            allowed = [each for each in rules.endings(self) if isinstance(each, rules.Fail)]
            assert any(error in each.types for each in allowed), f"no cause for {event.details}"
            self._consume(allowed[0])
        if self.plan.compensate_on_failure and self.plan.has_compensations:
            self._cover_parts()
        self._end("failed")
        self.has_failed = True
        self.hooks_due = {"on_failure"} if self.plan.on_failure else set()

    def _on_cancelled(self, event):
        late = self.outcome == "completed" and self.is_dropped
        assert self.outcome in (None, "failed") or late
        if self.world.command != ("cancel", self):
            assert self.parent, "a workflow is cancelled without cause"
            assert self.doomed or self._owner_wants_it_ended(), "a child is cancelled without cause"
            self.cancelled_from_above = self.parent.compensates and self.parent.plan.has_compensations
        self._cover_parts()
        self._end("cancelled")
        if self.cleanup_failed in CLEANUP[1:]:
            self.cleanup_failed = False
        self.hooks_due |= {"on_cancel"} if self.plan.on_cancel else set()

    @property
    def doomed(self):
        return bool(self.parent) and (self.parent.cascaded or self.parent.doomed)

    @property
    def covered(self):
        """Whether an earlier commit has cancelled it from above, though it may not show that yet."""
        return self.covered_at < self.world.commits or self.doomed

    @property
    def has_busy_parts(self):
        return not self.outcome and any(not child.outcome for child in self.children.values())

    @property
    def keeps_work(self):
        """Whether it has done work for which it has no compensation."""
        return any(not step.compensated and step.does_work for step in self.worked_in)

    def _drop_the_rest(self):
        for slot, child in self.children.items() if not self.reducing else ():
            child.is_dropped = slot not in self.results
        self._cover_parts(through_failed=False)

    def _cover_parts(self, through_failed=True):
        let_go = self.reducing or (self.compensates and self.plan.has_compensations)
        for slot, child in (
            self.children.items() if self.step and self.step.kind != "start" and not let_go else ()
        ):
            if not child.outcome and slot not in self.ever_failed:
                child.covered_at = min(child.covered_at, self.world.commits)
                child._cover_parts()
            elif child.outcome == "failed" and through_failed:
                child._cover_parts()

    def _owner_wants_it_ended(self):
        parent = self.parent
        if not parent or any(self.plan in step.parts for step in parent.plan.steps if step.kind == "start"):
            return False
        return parent.compensates or parent.has_let_go(self) or parent._owner_wants_it_ended()

    def descendants(self):
        for child in self.started:
            yield from (child, *child.descendants())

    def has_let_go(self, child):
        return self.children.get(child.slot) is not child or self.reducing or self.was_undoing

    def _end(self, outcome):
        if not self.outcome:
            self.ended_at = self.world.now
        self.outcome, self.paused = outcome, False
        self.was_undoing |= self.compensates

    def _forget_attempts(self):
        running = {call.index for call in self.running} | {
            slot if slot >= 0 else None for slot, (_, active) in self.leases.items() if active and slot >= -1
        }
        self.spent = {index: count for index, count in self.spent.items() if index in running}

    def _on_retried(self, event):
        assert self.world.command == ("retry", self) or self.parent
        if self.world.cleanup_before(self) == "failed":
            self.cleanup_failed = False
            return
        assert self.outcome == "failed"
        assert not self.undoing, "a compensated workflow is retried"
        # A parent that has begun to undo its own steps has let go of its children.
        self.on_its_own |= bool(self.parent and self.parent.undoing and self.world.command == ("retry", self))
        self.cleaning = False
        self.outcome, self.gave_up, self.began_at, self.hooks_due = None, False, self.world.now, set()
        if self.step and self.step.kind != "delay":
            self.waiting_since = None
        if (
            self.step
            and self.step.mode == "all_settled"
            and len({*self.results, *self.blamed}) == len(self.state.get(self.step.items, []))
        ):
            return
        self.blamed = {
            slot for slot in self.blamed if slot in self.children and not self.children[slot].heard
        }
        if self.results:
            self._note_settling()

    def _on_compensated(self, event):
        del self.returned[None]
        assert self.to_undo.pop()[0] == self.plan.steps[event.position].name
        self.spent = {}

    def _on_hook_completed(self, event):
        del self.returned[None]
        self.hooks_due.remove(event.details["role"])
        self.spent = {}

    def _on_cleanup_failed(self, event):
        self.cleanup_failed, self.has_failed_cleanup = event.details["role"], True


def _without(state, *keys):
    return {key: value for key, value in state.items() if key not in keys}
