"""Workflows that the old release, whose tables are version 0001, leaves in flight, and how each must end.

That release's processes import this module too, so it may use only what both releases have.
Its worker consumes only the default queue, so a job on `LATER` stays due.
"""

import json
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import pytest
from celery import shared_task

import queuety_celery
from queuety_celery import InvalidTransition, PermanentError, StreamingStep, current_step, step
from tests.support.waiting import wait_until

JOURNAL_VARIABLE = "TEST_UPGRADE_JOURNAL"
OLD_WORKER_VARIABLE = "TEST_UPGRADE_OLD_WORKER"
LATER = "later"
DAY = 86_400
# Version 0001 stores a payload of 16 KB or more with control characters in place of these three.
AWKWARD = 'say "it\'s" \\ \\\\ \\" \x01\x02\x03 %s :name é 密\n' * 2_000
TYPED = {"price": Decimal("9.90"), "at": datetime(2020, 1, 2, tzinfo=UTC)}


def record(event, state):
    running = current_step()
    entry = {
        "event": event,
        "work": [running.workflow_id, running.name, running.index, state.get("n")],
        "key": running.key,
        "package": str(Path(queuety_celery.__file__).parent),
    }
    with open(os.environ[JOURNAL_VARIABLE], "ab", buffering=0) as journal:
        journal.write(json.dumps(entry).encode() + b"\n")


def journal(path, event):
    *lines, _unfinished = Path(path).read_bytes().split(b"\n")
    return [entry for entry in map(json.loads, lines) if entry["event"] == event]


def in_the_old_worker():
    return OLD_WORKER_VARIABLE in os.environ


def hang_in_the_old_worker(state):
    if in_the_old_worker():
        record("hung", state)
        time.sleep(DAY)


@step
def mark(state):
    record("finished", state)
    return {current_step().name: True}


@step
def left(state):
    record("finished", state)
    return {"left": True}


@step(queue=LATER)
def right(state):
    record("finished", state)
    return {"right": True}


@step
def hang(state):
    hang_in_the_old_worker(state)
    return mark(state)


@step(concurrency_limit=1)
def one_at_a_time(state):
    return hang(state)


@step(rate_limit="1/d")
def once_a_day(state):
    return mark(state)


@step(backoff=DAY)
def flaky(state):
    if in_the_old_worker():
        raise ConnectionError("Try again")
    record("finished", state)
    return {"attempt": current_step().attempt}


@step
def broken(state):
    if in_the_old_worker():
        raise PermanentError('It\'s "broken"')
    return mark(state)


@step
def refuse(state):
    raise PermanentError("No")


@step
def undo(state):
    record("finished", state)


@step
def count(state):
    if state["n"] == state.get("hangs_at"):
        hang_in_the_old_worker(state)
    record("finished", state)
    return {"n": state["n"] + 1}


@step(timeout=DAY)  # A handler with a timeout is claimed alone, so what it finishes is committed.
def double(state, item):
    if item == state.get("hangs_at"):
        hang_in_the_old_worker(state)
    if item == state.get("fails_at") and in_the_old_worker():
        raise PermanentError("Not this one")
    record("finished", state)
    return item * 2


@step(queue=LATER)
def total(state, outcome):
    record("finished", state)
    return {"total": sum(result["output"] for result in outcome["results"])}


@step
def copy_text(state):
    record("finished", state)
    return {current_step().name: state["text"]}


@step
class Talk(StreamingStep):
    def stream(self, state, existing_chunks):
        for word in ['"one" ', "two\\ ", "three"][len(existing_chunks) :]:
            if word == "three" and state.get("hangs"):
                hang_in_the_old_worker(state)
            yield word

    def on_complete(self, chunks, state):
        record("finished", state)
        return {"said": "".join(chunks)}


@shared_task(name="upgrade.describe")
def describe(text, *, suffix):
    record("finished", {})
    return {"described": text + suffix}


def nothing(queuety, workflow_id):
    pass


@dataclass
class Case:
    """`build(builder, child)` adds the steps that follow one named "first". `child` is an empty builder."""

    build: Callable
    adds: dict  # To the final state. Of "out" only the outputs count, and of "ids" only how many there are.
    payload: dict = field(default_factory=dict)
    left: str = "running"  # Its status when the old worker is killed.
    hangs: bool = False  # A handler of it is running then.
    before: Callable = nothing  # Called by the old release, once the worker is idle.
    after: Callable = nothing  # Called by the current one.
    timed: bool = False  # It goes on only a day later.
    ends: str = "completed"
    error: str | None = None
    undone: tuple = ()  # The steps whose compensation runs, in order.


def signal(queuety, workflow_id):
    queuety.signal(workflow_id, "go", {"text": AWKWARD})


def pause(queuety, workflow_id):
    queuety.pause_workflow(workflow_id)


def pause_and_signal(queuety, workflow_id):
    pause(queuety, workflow_id)
    signal(queuety, workflow_id)


def resume(queuety, workflow_id):
    queuety.resume_workflow(workflow_id)


def retry(queuety, workflow_id):
    queuety.retry_workflow(workflow_id)


def cancel(queuety, workflow_id):
    queuety.cancel_workflow(workflow_id)


def approve(queuety, workflow_id):
    queuety.approve_workflow(workflow_id)


def approve_early(queuety, workflow_id):
    approve(queuety, workflow_id)
    queuety.signal(workflow_id, "go")


def approve_twice_and_pause_between(queuety, workflow_id):
    approve(queuety, workflow_id)
    wait_until(lambda: queuety.workflow_status(workflow_id).wait_details.get("remaining"), "the next pass")
    pause(queuety, workflow_id)
    queuety.approve_workflow(workflow_id, "second")


def pause_and_queue_up_approvals(queuety, workflow_id):
    pause(queuety, workflow_id)
    for _ in range(2):
        queuety.signal(workflow_id, "approved")


def approve_a_later_question(queuety, workflow_id):
    with pytest.raises(InvalidTransition, match="2 questions"):
        approve(queuety, workflow_id)
    queuety.approve_workflow(workflow_id, "second", question=queuety.workflow_status(workflow_id).question)


def retry_and_approve(queuety, workflow_id):
    retry(queuety, workflow_id)
    approve_a_later_question(queuety, workflow_id)


def asking_twice(builder):
    return builder.then(count).wait_for_approval().repeat_until("count", "n", 2)


def counting(builder, steps):
    for number in range(steps):
        builder = builder.then(count, name=f"count_{number}")
    return builder


def saga(builder):
    """The last step's compensation runs first, and the one before it stays due."""
    builder = builder.compensate_with(undo).then(mark, "second").compensate_with(undo, queue=LATER)
    return builder.then(mark, "third").compensate_with(undo)


SAID = '"one" two\\ three'
ITEMS = {"items": [1, 2, 3, 4, 5]}
DOUBLED = [2, 4, 6, 8, 10]
UNDONE = ("third", "second", "first")

CASES = {
    "due call": Case(lambda flow, child: flow.then(right), {"right": True}),
    "backoff": Case(lambda flow, child: flow.then(flaky), {"attempt": 2}, timed=True),
    "delay": Case(lambda flow, child: flow.delay(days=1).then(left), {"left": True}, timed=True),
    "signal": Case(
        lambda flow, child: flow.wait_for_signal("go", "got").then(left),
        {"got": {"text": AWKWARD}, "left": True},
        left="waiting_for_signal",
        after=signal,
    ),
    "signal that came early": Case(
        lambda flow, child: flow.then(right).wait_for_signal("go", "got"),
        {"right": True, "got": {"text": AWKWARD}},
        before=signal,
    ),
    "signal with a timeout": Case(
        lambda flow, child: flow.wait_for_signal("go", timeout=DAY),
        {},
        left="waiting_for_signal",
        timed=True,
        ends="failed",
        error="WaitTimeout",
    ),
    "approval": Case(
        lambda flow, child: flow.wait_for_approval().then(left),
        {"approval": {"by": "ann"}, "left": True},
        left="waiting_for_signal",
        after=lambda queuety, workflow_id: queuety.approve_workflow(workflow_id, {"by": "ann"}),
    ),
    "approval on a second pass": Case(
        lambda flow, child: asking_twice(flow),
        {"n": 2, "approval": "second"},
        {"n": 0},
        left="waiting_for_signal",
        before=approve,
        after=approve_a_later_question,
    ),
    "approval on a second pass, answered already": Case(
        lambda flow, child: asking_twice(flow),
        {"n": 2, "approval": "second"},
        {"n": 0},
        left="paused",
        before=approve_twice_and_pause_between,
        after=resume,
    ),
    "approval after one that was answered early": Case(
        lambda flow, child: flow.wait_for_signal("go").wait_for_approval("a").wait_for_approval("b"),
        {"go": {}, "a": {}, "b": "second"},
        left="waiting_for_signal",
        before=approve_early,
        after=approve_a_later_question,
    ),
    "approval that is answered early": Case(
        lambda flow, child: flow.then(right).wait_for_approval(),
        {"right": True, "approval": {}},
        before=approve,
    ),
    "approval that was rejected": Case(
        lambda flow, child: flow.wait_for_approval(),
        {"approval": "second"},
        left="failed",
        before=lambda queuety, workflow_id: queuety.reject_workflow(workflow_id),
        after=retry_and_approve,
    ),
    "approval with a spare signal behind it": Case(
        lambda flow, child: flow.wait_for_approval("a").wait_for_approval("b", timeout=DAY),
        {"a": {}},
        left="paused",
        before=pause_and_queue_up_approvals,
        after=resume,
        timed=True,
        ends="failed",
        error="WaitTimeout",
    ),
    "parallel": Case(lambda flow, child: flow.parallel([left, right]), {"left": True, "right": True}),
    "for_each not begun": Case(
        lambda flow, child: flow.for_each("items", double, "out", queue=LATER),
        {"out": list(range(0, 120, 2))},
        {"items": list(range(60))},
    ),
    "for_each part done": Case(
        lambda flow, child: flow.for_each("items", double, "out", concurrency=1),
        {"out": DOUBLED},
        {**ITEMS, "hangs_at": 3},
        hangs=True,
    ),
    "for_each with its reducer due": Case(
        lambda flow, child: flow.for_each("items", double, reducer=total), {"total": 30}, ITEMS
    ),
    "for_each with children": Case(
        lambda flow, child: flow.for_each("items", child.then(left).then(right), "out", concurrency=2),
        {"out": [{"left": True, "right": True}] * 5},
        ITEMS,
        left="waiting_for_workflows",
    ),
    "for_each that failed": Case(
        lambda flow, child: flow.for_each("items", double, "out", concurrency=1),
        {"out": DOUBLED},
        {**ITEMS, "fails_at": 3},
        left="failed",
        after=retry,
    ),
    "repeat": Case(
        lambda flow, child: flow.then(count).repeat_until("count", "n", 4, max_iterations=4),
        {"n": 4},
        {"n": 0, "hangs_at": 2},
        hangs=True,
    ),
    "repeat that is going to run out": Case(
        lambda flow, child: flow.then(count).repeat_until("count", "n", 5, max_iterations=4),
        {"n": 4},
        {"n": 0, "hangs_at": 2},
        hangs=True,
        ends="failed",
        error="GuardrailExceeded",
    ),
    "wait_for_workflows": Case(
        lambda flow, child: flow.start_workflows(
            "items", child.then(left).then(right), "ids", inherit_state=False
        ).wait_for_workflows("ids", result_key="states"),
        {"ids": 2, "states": [{"item": item, "left": True, "right": True} for item in (1, 2)]},
        {"items": [1, 2]},
        left="waiting_for_workflows",
    ),
    "a group that is still to be awaited": Case(
        lambda flow, child: (
            flow.start_workflows("items", child.then(left), "ids", inherit_state=False, group_key="group")
            .then(right)
            .wait_for_workflow_group("group", result_key="states")
        ),
        {"ids": 2, "right": True, "states": [{"item": item, "left": True} for item in (1, 2)]},
        {"items": [1, 2]},
    ),
    "run_workflow": Case(
        lambda flow, child: flow.run_workflow(child.then(left).then(right)),
        {"left": True, "right": True},
        left="waiting_for_workflows",
    ),
    "stream": Case(lambda flow, child: flow.then(Talk), {"said": SAID}, {"hangs": True}, hangs=True),
    "last within the rate limit": Case(
        lambda flow, child: flow.then(once_a_day), {"once_a_day": True}, left="completed"
    ),
    "behind the rate limit": Case(
        lambda flow, child: flow.then(once_a_day), {"once_a_day": True}, timed=True
    ),
    "holding the concurrency limit": Case(
        lambda flow, child: flow.then(one_at_a_time), {"one_at_a_time": True}, hangs=True
    ),
    "behind the concurrency limit": Case(
        lambda flow, child: flow.then(one_at_a_time), {"one_at_a_time": True}
    ),
    "paused": Case(
        lambda flow, child: flow.then(right),
        {"right": True},
        left="paused",
        before=pause,
        after=resume,
    ),
    "paused with its job parked": Case(
        lambda flow, child: flow.wait_for_signal("go", "got").then(left),
        {"got": {"text": AWKWARD}, "left": True},
        left="paused",
        before=pause_and_signal,
        after=resume,
    ),
    "failed": Case(lambda flow, child: flow.then(broken), {"broken": True}, left="failed", after=retry),
    "compensating a failure": Case(
        lambda flow, child: saga(flow).then(refuse).compensate_on_failure(),
        {"second": True, "third": True},
        left="failed",
        ends="failed",
        error="PermanentError",
        undone=UNDONE,
    ),
    "compensating a cancel": Case(
        lambda flow, child: saga(flow).wait_for_approval(),
        {"second": True, "third": True},
        left="cancelled",
        before=cancel,
        ends="cancelled",
        undone=UNDONE,
    ),
    "grandchild": Case(
        lambda flow, child: flow.run_workflow(child.run_workflow(child.then(right))),
        {"right": True},
        left="waiting_for_workflows",
    ),
    "to be cancelled": Case(
        lambda flow, child: saga(flow).wait_for_approval(),
        {"second": True, "third": True},
        left="waiting_for_signal",
        after=cancel,
        ends="cancelled",
        undone=UNDONE,
    ),
    "deadline": Case(
        lambda flow, child: flow.wait_for_approval().must_complete_within(days=1),
        {},
        left="waiting_for_signal",
        timed=True,
        ends="failed",
        error="GuardrailExceeded",
    ),
    "signature": Case(
        lambda flow, child: flow.then(describe.s('a "b"', suffix="\\"), queue=LATER),
        {"described": 'a "b"\\'},
    ),
    "large signature in a child that is still to start": Case(
        lambda flow, child: flow.then(right).run_workflow(child.then(describe.s(AWKWARD, suffix="!"))),
        {"right": True, "described": AWKWARD + "!"},
    ),
    "large state": Case(
        lambda flow, child: flow.then(copy_text, "old").then(copy_text, "new", queue=LATER),
        {"old": AWKWARD, "new": AWKWARD},
        {"text": AWKWARD, 'odd "key" \\ é': None, **TYPED},
    ),
    "large items": Case(
        lambda flow, child: flow.for_each("items", double, "out", concurrency=1),
        {"out": [AWKWARD * 2, "hang" * 2, (AWKWARD + "!") * 2]},
        {"items": [AWKWARD, "hang", AWKWARD + "!"], "hangs_at": "hang"},
        hangs=True,
    ),
    "pruning": Case(
        lambda flow, child: flow.prune_state_after(2).then(left).then(right).then(mark, "first again"),
        {"first": ..., "right": True, "first again": True},  # An ellipsis stands for a key that is gone.
        {"kept": 1},
    ),
    "expired lease": Case(lambda flow, child: flow.then(hang), {"hang": True}, hangs=True),
    "expired lease in a burst": Case(
        lambda flow, child: counting(flow, 12), {"n": 12}, {"n": 0, "hangs_at": 7}, hangs=True
    ),
    "completed": Case(
        lambda flow, child: (
            flow.then(copy_text)
            .then(Talk)
            .for_each("items", double, "out")
            .then(describe.s(AWKWARD, suffix="!"))
        ),
        {"copy_text": AWKWARD, "said": SAID, "out": DOUBLED, "described": AWKWARD + "!"},
        {"text": AWKWARD, **ITEMS, **TYPED},
        left="completed",
    ),
    "cancelled": Case(
        lambda flow, child: flow.wait_for_approval(), {}, left="cancelled", before=cancel, ends="cancelled"
    ),
}


def builder_of(queuety, name):
    return CASES[name].build(queuety.workflow(name).then(mark, "first"), queuety.workflow(f"child of {name}"))
