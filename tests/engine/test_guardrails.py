"""Budgets, the deadline, pruning, versions and the definition hash."""

import os
import subprocess
import sys

import pytest

from queuety_celery import current_step, step
from tests.support import ledger


@step
def write(state):
    ledger.record()
    return {current_step().name: "x" * state.get("size", 1)}


@step
def read(state):
    ledger.record()


@step
def visit(state, item):
    ledger.record()


@pytest.fixture
def flow(queuety):
    return queuety.workflow("guarded")


def assert_stopped(status, *named):
    assert (status.status, status.error.type) == ("failed", "GuardrailExceeded")
    for text in named:
        assert text in status.error.message


def test_max_transitions_stops_a_loop_before_the_step_that_would_pass_it(flow, run):
    status = run(flow.then(read).goto("read").max_transitions(4))

    assert_stopped(status, "max_transitions", "4")
    assert ledger.count() == 2


def test_a_group_is_one_transition(flow, run):
    status = run(
        flow.parallel([read, write]).for_each("items", visit).max_transitions(2), {"items": [1, 2, 3]}
    )

    assert (status.status, status.budget["transitions"]) == ("completed", 2)


def test_max_for_each_items_is_checked_before_any_item(flow, run):
    limited = flow.for_each("items", visit).max_for_each_items(2)

    assert_stopped(run(limited, {"items": [1, 2, 3]}), "max_for_each_items", "2", "3")
    assert ledger.count() == 0
    assert run(limited, {"items": [1, 2]}).status == "completed"


def test_max_state_bytes_refuses_an_output_without_retries(flow, run):
    status = run(flow.then(write).max_state_bytes(100), {"size": 200})

    assert_stopped(status, "max_state_bytes", "100")
    assert (status.state, ledger.count()) == ({"size": 200}, 1)


def test_max_state_bytes_checks_the_payload_before_the_first_step(flow, run):
    assert_stopped(run(flow.then(read).max_state_bytes(100), {"text": "x" * 200}), "max_state_bytes")
    assert ledger.count() == 0


def test_max_started_workflows_counts_across_steps_and_starts_none_past_it(queuety, flow, run):
    child = queuety.workflow("child").then(read)

    status = run(
        flow.run_workflow(child).start_workflows("items", child).max_started_workflows(2), {"items": [1, 2]}
    )

    assert_stopped(status, "max_started_workflows", "2", "3")
    assert len(queuety.list_workflows(parent=status.workflow_id)) == 1


@pytest.mark.parametrize("paused", [False, True])
@pytest.mark.parametrize("wait", [lambda flow: flow.wait_for_input(), lambda flow: flow.delay(days=1)])
def test_the_deadline_covers_waiting_and_paused_workflows(queuety, flow, run, advance, wait, paused):
    workflow_id = run(wait(flow).must_complete_within(hours=1)).workflow_id
    if paused:
        queuety.pause_workflow(workflow_id)
    advance(minutes=59)
    assert queuety.workflow_status(workflow_id).error is None

    advance(minutes=2)

    assert_stopped(queuety.workflow_status(workflow_id), "must_complete_within", "3600")


def test_a_retry_starts_the_allowance_again(queuety, flow, run, advance):
    workflow_id = run(flow.wait_for_input().must_complete_within(minutes=10)).workflow_id
    advance(minutes=11)
    queuety.retry_workflow(workflow_id)
    advance(minutes=9)
    assert queuety.workflow_status(workflow_id).status == "waiting_for_signal"

    advance(minutes=2)

    assert_stopped(queuety.workflow_status(workflow_id), "must_complete_within")


def test_no_step_starts_past_the_deadline(queuety, flow, advance):
    workflow_id = flow.then(read).must_complete_within(60).dispatch()
    advance(seconds=61)

    assert_stopped(queuety.workflow_status(workflow_id), "must_complete_within")
    assert ledger.count() == 0


def test_the_deadline_leaves_a_completed_workflow_alone(queuety, flow, run, advance):
    status = run(flow.then(read).must_complete_within(60))
    advance(seconds=61)

    assert queuety.workflow_status(status.workflow_id) == status


def test_pruning_keeps_the_payload_and_the_last_steps_that_wrote(flow, run):
    steps = flow.then(write, "a").then(write, "b").then(read).then(write, "c").then(read)

    assert run(steps.prune_state_after(), {"id": 1}).state == {"id": 1, "b": "x", "c": "x"}


def test_the_size_budget_applies_after_pruning(flow, run):
    steps = flow.then(write, "a").then(write, "b").max_state_bytes(150)

    assert run(steps.prune_state_after(1), {"size": 100}).status == "completed"


def test_a_version_is_shown_and_changes_the_hash(flow, run):
    one, two = (run(flow.then(read).version(label)) for label in ("v1", "v2"))

    assert (one.definition_version, two.definition_version) == ("v1", "v2")
    assert one.definition_hash != two.definition_hash


def test_values_of_one_run_are_outside_the_hash(flow, run):
    targets = [run(flow.then(write, name)).workflow_id for name in "ab"]

    one, two = (run(flow.wait_for_workflow(each).idempotency_key(f"key-{each}")) for each in targets)

    assert one.definition_hash == two.definition_hash
    assert (one.state, two.state) == ({"a": "x"}, {"b": "x"})


DISPATCH = """
import sys
from queuety_celery import Queuety

queuety = Queuety(database_url=sys.argv[1])
flow = queuety.workflow("guarded").then(sys.argv[2]).wait_for_signals(["a", "b", "c"]).max_transitions(9)
print(queuety.workflow_status(flow.dispatch()).definition_hash)
"""


@pytest.mark.parametrize("backend", ["sqlite"], indirect=True)
def test_the_hash_is_the_same_in_a_process_that_knows_only_the_handlers_name(flow, run, database_url):
    here = run(flow.then(read).wait_for_signals(["a", "b", "c"]).max_transitions(9)).definition_hash
    command = [sys.executable, "-c", DISPATCH, database_url, f"{__name__}.read"]

    there = subprocess.check_output(command, text=True, env=os.environ | {"PYTHONHASHSEED": "7"})

    assert there.strip() == here
    assert len(bytes.fromhex(here)) == 32


def test_a_step_held_back_by_the_deadline_runs_once_after_a_retry(queuety, flow, advance):
    workflow_id = flow.then(write).must_complete_within(60).dispatch()
    advance(seconds=61)
    queuety.retry_workflow(workflow_id)
    queuety.run_until_idle()

    assert (queuety.result(workflow_id, timeout=0), ledger.count()) == ({"write": "x"}, 1)
