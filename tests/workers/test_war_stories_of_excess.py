"""Monstrous errors, states and definitions: each works or is refused, and the one worker carries on."""

import json
import sys

import pytest

import queuety_celery
from queuety_celery import DefinitionError, UnstorableValue, WorkflowFailed, step
from tests.support import ledger
from tests.support.waiting import wait_until

STATE_CAP = 8 * 2**20


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError("no text")

    __repr__ = __str__


class Uninspectable(Exception):
    def __str__(self):
        return "do not look"

    def __getattr__(self, name):
        raise KeyError(name)

    def __bool__(self):
        raise ValueError("ambiguous")


@step
def quick(state):
    ledger.record()


@step(max_attempts=2, backoff=0)
def misbehave(state):
    ledger.record()
    if state["how"] == "SystemExit":
        sys.exit(3)
    if state["how"] == "ValueError":
        raise ValueError("x" * 50_000_000)
    raise {"Unprintable": Unprintable, "Uninspectable": Uninspectable}[state["how"]]


@step(max_attempts=1)
def divide(state):
    return 1 / 0


@step(max_attempts=1, timeout=30)
async def divide_async(state):
    return 1 / 0


@step
def nest(state):
    return nested(state["depth"])


@step
def fill(state):
    return {"text": "x" * (state["size"] - len(json.dumps(state | {"text": ""}, separators=(",", ":"))))}


@step
def start_itself(state):
    ledger.record()
    if not ledger.count("enough"):
        queuety_celery.queuety.workflow("again").then(start_itself).dispatch()


def nested(depth):
    value = {}
    for _ in range(depth - 1):
        value = {"in": value}
    return value


@pytest.fixture(scope="module")
def queuety(make_module_cluster):
    cluster = make_module_cluster(lease_seconds=30)
    cluster.start_worker(concurrency=1)
    return cluster.queuety


@pytest.fixture(autouse=True)
def _the_same_process_serves_others_afterwards(queuety, _ledger_page):
    before = serve_another(queuety)
    yield
    assert serve_another(queuety) == before


def serve_another(queuety):
    queuety.result(workflow_id := queuety.workflow("other").then(quick).dispatch(), timeout=30)
    return ledger.entries("quick", workflow_id)[0].pid


def failure_of(queuety, workflow_id):
    with pytest.raises(WorkflowFailed) as failed:
        queuety.result(workflow_id, timeout=25)
    return failed.value.error


@pytest.mark.parametrize("how", ["Unprintable", "Uninspectable", "ValueError", "SystemExit"])
def test_an_unprintable_error_a_50_mb_message_and_sys_exit_are_plain_bounded_failures(queuety, how):
    error = failure_of(queuety, queuety.workflow("w").then(misbehave).dispatch({"how": how}))

    assert (error.type, error.attempts, ledger.count("misbehave")) == (how, 2, 2)
    assert 0 < len(error.message) < 2_100
    assert "in misbehave" in error.traceback
    assert len(error.traceback) < 16_100


@pytest.mark.parametrize("handler", [divide, divide_async])
def test_a_traceback_begins_at_the_handler(queuety, handler):
    error = failure_of(queuety, queuety.workflow("w").then(handler).dispatch())

    assert error.traceback.startswith(f'Traceback (most recent call last):\n  File "{__file__}"')


def test_state_nested_10000_deep_is_refused_and_100_deep_works(queuety):
    with pytest.raises(UnstorableValue, match="more than 100 deep"):
        queuety.workflow("w").then(quick).dispatch(nested(10_000))

    builder = queuety.workflow("w").then(nest).then(quick)
    error = failure_of(queuety, builder.dispatch({"depth": 10_000}))
    assert ("more than 100 deep" in error.message, error.attempts) == (True, 1)
    assert queuety.result(builder.dispatch({"depth": 100}), timeout=30) == {"depth": 100, **nested(100)}


def test_state_at_the_size_cap_works_and_one_byte_more_is_refused(queuety):
    builder = queuety.workflow("w").then(fill).then(quick)
    full = queuety.result(builder.dispatch({"size": STATE_CAP}), timeout=30)
    assert len(json.dumps(full, separators=(",", ":"))) == STATE_CAP

    error = failure_of(queuety, builder.dispatch({"size": STATE_CAP + 1}))
    assert f"max_state_bytes allows {STATE_CAP:,}" in error.message
    with pytest.raises(UnstorableValue, match="max_state_bytes"):
        builder.dispatch(full | {"text": full["text"] + "x"})


def test_nesting_without_end_is_refused_and_the_deepest_allowed_works(queuety):
    levels = [queuety.workflow("level").then(nest)]

    def nest_without_end():
        while len(levels) < 10_000:
            levels.append(queuety.workflow("level").run_workflow(levels[-1]))

    with pytest.raises(DefinitionError, match="32"):
        nest_without_end()
    assert queuety.result(levels[-1].dispatch({"depth": 2}), timeout=30) == {"depth": 2, "in": {}}


def test_a_workflow_that_starts_itself_without_end_leaves_room_for_others(queuety):
    queuety.workflow("again").then(start_itself).dispatch()
    ledger.wait_for("start_itself", 20)
    serve_another(queuety)
    ledger.wait_for("start_itself", ledger.count("start_itself") + 20)

    ledger.note("enough")
    wait_until(lambda: not queuety.list_workflows(name="again", status="running"), "the last one")


def test_a_loop_that_runs_no_handler_is_stopped_and_others_run_meanwhile(queuety):
    looping = (
        queuety.workflow("w").delay(0, name="spin").repeat_until("spin", "done").dispatch({"done": False})
    )
    serve_another(queuety)
    assert queuety.workflow_status(looping).status == "running"

    error = failure_of(queuety, looping)
    assert (error.type, "10,000 steps in a row" in error.message) == ("GuardrailExceeded", True)
