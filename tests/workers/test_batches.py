"""Batches of items, bursts of steps and shared messages change the cost, and never the outcome."""

import inspect
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from sqlalchemy import text

import queuety_celery
from queuety_celery import WorkflowCancelled, current_step, step
from queuety_celery.worker.batch import Batch
from tests.support import ledger
from tests.support.backlog import hints_by_workflow
from tests.support.waiting import wait_until

ITEMS = list(range(600))
MAX_BATCH = 48
RUSH = """
import redis
from queuety_celery import app, queuety

broker = redis.Redis.from_url(app.conf.broker_url)
builder = queuety.workflow("w").then("anything")
count = 0
while count < 300 or broker.llen("celery") == count:  # Until hints are being held back.
    builder.dispatch()
    count += 1
"""


def in_the_middle_of_a_batch():
    """Nothing public shows this, and without it the tests could pass with no batch at all."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not Batch.run.__code__:
        frame = frame.f_back
    return frame and frame.f_locals["self"]._finished and frame.f_locals["self"]._waiting


@step(max_attempts=2, backoff=0)
def double(state, item):
    ledger.record("item")
    chosen = Path(state["chosen"])
    if not chosen.exists() and in_the_middle_of_a_batch():
        chosen.write_text(str(item))
    if chosen.exists() and chosen.read_text() == str(item):
        ledger.record("odd")
        ODDITIES[state["oddity"]](current_step())
    return 2 * item


def write(running):
    running.connection.execute(text("INSERT INTO written VALUES (:item)"), {"item": running.index})


def write_and_fail_once(running):
    write(running)
    if running.attempt == 1:
        raise OSError("not yet")


ODDITIES = {
    "block": lambda running: ledger.gate(),
    "fail": lambda running: 1 / 0,
    "write": write,
    "write_and_fail_once": write_and_fail_once,
    "die": lambda running: os.kill(os.getpid(), signal.SIGKILL),
    "pause": lambda running: queuety_celery.queuety.pause_workflow(running.workflow_id),
    "cancel": lambda running: queuety_celery.queuety.cancel_workflow(running.workflow_id),
}


@step
def count_up(state):
    ledger.record()
    if state["n"] == state.get("held_at") and current_step().attempt == 1:
        ledger.gate()
    return {"n": state["n"] + 1}


@pytest.fixture(scope="module")
def shared(make_module_cluster):
    cluster = make_module_cluster()
    cluster.sql("CREATE TABLE written (item INT)")
    cluster.start_worker()
    return cluster


@pytest.fixture
def start(shared, tmp_path):
    """Start a for_each in which an item in the middle of a batch is odd. Returns the id, and that item."""

    def start(oddity):
        builder = shared.queuety.workflow("w").for_each("items", double, "out", mode="all_settled")
        workflow_id = builder.dispatch({"items": ITEMS, "oddity": oddity, "chosen": str(tmp_path / "chosen")})
        return workflow_id, ledger.wait_for("odd").index

    return start


def outcome(cluster, workflow_id):
    """The items that succeeded, and the error of each that did not."""
    [state] = cluster.results([workflow_id])
    assert all(entry["output"] == 2 * entry["item"] for entry in state["out"]["results"])
    errors = {entry["item"]: entry["error"].partition(":")[0] for entry in state["out"]["failures"]}
    return [entry["item"] for entry in state["out"]["results"]], errors


def runs():
    return sorted(entry.index for entry in ledger.entries("item"))


def phases(cluster, workflow_id):
    jobs = cluster.sql("SELECT phase FROM queuety_jobs WHERE workflow_id = %s", [workflow_id])
    return [phase for (phase,) in jobs]


def test_an_item_that_blocks_holds_up_no_other(shared, start):
    workflow_id, _ = start("block")
    ledger.wait_for("item", len(ITEMS))
    wait_until(lambda: phases(shared, workflow_id) == ["leased"], "all the others to be committed")
    ledger.open_gate()

    assert outcome(shared, workflow_id) == (ITEMS, {})
    assert runs() == ITEMS
    assert {entry.attempt for entry in ledger.entries()} == {1}


def test_an_item_that_fails_is_retried_and_fails_alone(shared, start):
    workflow_id, odd = start("fail")

    assert outcome(shared, workflow_id) == (ITEMS[:odd] + ITEMS[odd + 1 :], {odd: "ZeroDivisionError"})
    assert runs() == sorted([*ITEMS, odd])


@pytest.mark.parametrize("oddity", ["write", "write_and_fail_once"])
def test_an_item_that_writes_through_its_connection_writes_once(shared, start, oddity):
    shared.sql("DELETE FROM written")
    workflow_id, odd = start(oddity)

    assert outcome(shared, workflow_id) == (ITEMS, {})
    assert shared.sql("SELECT item FROM written") == [(odd,)]
    assert runs() == (ITEMS if oddity == "write" else sorted([*ITEMS, odd]))


def test_an_item_that_always_kills_its_process_fails_alone(shared, start):
    workflow_id, odd = start("die")

    assert outcome(shared, workflow_id) == (ITEMS[:odd] + ITEMS[odd + 1 :], {odd: "WorkerLost"})
    assert ledger.count("odd") == 2
    assert len(runs()) <= len(ITEMS) + MAX_BATCH


def started_after_the_odd_one():
    odd = ledger.wait_for("odd")
    return [entry for entry in ledger.entries("item") if entry.pid == odd.pid and entry.time > odd.time]


def test_a_pause_lets_no_further_batch_start_and_the_resume_runs_the_rest_once(shared, start):
    workflow_id, _ = start("pause")
    wait_until(lambda: set(phases(shared, workflow_id)) == {"parked"}, "every job to be parked")
    assert len(started_after_the_odd_one()) < MAX_BATCH
    assert len(runs()) < len(ITEMS)
    shared.queuety.resume_workflow(workflow_id)

    assert outcome(shared, workflow_id) == (ITEMS, {})
    assert runs() == ITEMS


def test_a_cancel_lets_no_further_batch_start(shared, start):
    workflow_id, _ = start("cancel")
    with pytest.raises(WorkflowCancelled):
        shared.results([workflow_id])
    wait_until(lambda: not phases(shared, workflow_id), "the last job to end")

    assert len(started_after_the_odd_one()) < MAX_BATCH
    assert len(set(runs())) == len(runs()) < len(ITEMS)


def test_a_worker_killed_in_a_burst_resumes_at_the_step_that_was_running(make_cluster):
    cluster = make_cluster(burst_seconds=10)
    builder, names = cluster.queuety.workflow("w"), [f"step_{n}" for n in range(12)]
    for name in names:
        builder = builder.then(count_up, name=name)
    workflow_ids = builder.dispatch_many([{"n": 0, "held_at": 7}] + [{"n": 0}] * 19)  # One message.
    doomed = cluster.start_worker(pool="solo")
    ledger.wait_for("step_7", workflow_id=workflow_ids[0])
    assert len({entry.task_id for entry in ledger.entries(workflow_id=workflow_ids[0])}) == 1
    doomed.kill()
    cluster.start_worker(pool="solo")

    assert [state["n"] for state in cluster.results(workflow_ids)] == [12] * 20
    entries = ledger.entries(workflow_id=workflow_ids[0])
    assert [entry.label for entry in entries] == names[:8] + names[7:]
    assert [entry.attempt for entry in entries] == [1] * 8 + [2] + [1] * 4
    assert entries[7].key == entries[8].key != entries[6].key


@pytest.mark.parametrize("ending", ["", "queuety.close(); raise SystemExit"], ids=["plainly", "closing"])
def test_a_script_that_exits_right_after_a_rush_of_dispatches_loses_no_hint(cluster, ending):
    command = [sys.executable, "-c", RUSH + ending]
    subprocess.run(command, cwd=cluster.directory, env=cluster.environment(), check=True, timeout=60)

    dispatched = [workflow_id for (workflow_id,) in cluster.sql("SELECT id FROM queuety_workflows")]
    assert len(dispatched) >= 300
    assert hints_by_workflow(cluster) == dict.fromkeys(dispatched, 1)
