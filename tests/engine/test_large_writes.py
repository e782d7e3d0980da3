"""A step writes what it changed, and a write that is too large leaves no boundary half done."""

import contextlib
import random

import pytest
from celery import Celery, shared_task

from queuety_celery import Queuety, UnstorableValue, current_step, step
from queuety_celery.store.tables import history
from tests.support import ledger
from tests.support.servers import MySQLServer

STEPS = 100
KB, MB = 1_000, 1_000_000


def noise(size, seed=0):
    """Text that compression would not hide."""
    return random.Random(seed).randbytes(size // 2).hex()


@shared_task
def measure(text):
    return {"length": len(text)}


@step
def add_nothing(state):
    pass


@step
def add_a_key(state):
    return {current_step().name: True}


@step
def add_much(state):
    return {current_step().name: noise(state["size"], current_step().name)}


@step
def refund(state):
    ledger.record("refund")


@pytest.fixture(scope="module")
def server():
    with MySQLServer(
        ["--log-bin=binlog", "--binlog-format=ROW", "--server-id=1", "--sync-binlog=0"]
    ) as server:
        assert server.execute("SELECT @@log_bin, @@binlog_row_image") == [(1, "FULL")]
        server.create_database("flows")
        yield server


@pytest.fixture
def queuety(server):
    app = Celery(broker="memory://", set_as_current=False)
    with contextlib.closing(Queuety(app, database_url=server.url("flows"))) as queuety:
        yield queuety


@pytest.fixture
def run_logged(server, queuety):
    """Returns the final state, and the bytes of binary log that were written after the dispatch."""

    def log_size():
        return sum(row[1] for row in server.execute("SHOW BINARY LOGS"))

    def run_logged(builder, payload):
        workflow_id = builder.dispatch(payload)
        before = log_size()
        queuety.run_until_idle()
        return queuety.result(workflow_id, timeout=0), log_size() - before

    return run_logged


def with_steps(builder, handler):
    for number in range(STEPS):
        builder = builder.then(handler, name=f"step_{number}")
    return builder


def keys_added(numbers):
    return {f"step_{number}": True for number in numbers}


@pytest.fixture(params=["one value", "many keys"])
def large_state(request):
    text = noise(2 * MB)
    if request.param == "one value":
        return {"document": text}
    return {f"key_{start}": text[start : start + 100] for start in range(0, len(text), 100)}


def test_steps_that_return_nothing_do_not_write_a_large_state_again(queuety, run_logged, large_state):
    state, logged = run_logged(with_steps(queuety.workflow("w"), add_nothing), large_state)

    assert logged < 10 * MB
    assert state == large_state


def test_steps_that_add_a_key_do_not_write_a_large_state_again(queuety, run_logged, large_state):
    state, logged = run_logged(with_steps(queuety.workflow("w"), add_a_key), large_state)

    assert logged < 10 * MB
    assert state == large_state | keys_added(range(STEPS))


def test_pruning_does_not_write_a_large_state_again(queuety, run_logged, large_state):
    builder = with_steps(queuety.workflow("w").prune_state_after(2), add_a_key)
    state, logged = run_logged(builder, large_state)

    assert logged < 10 * MB
    assert state == large_state | keys_added([STEPS - 2, STEPS - 1])


def test_later_steps_do_not_write_a_large_output_again(queuety, run_logged):
    builder = with_steps(queuety.workflow("w").then(add_much, name="document"), add_a_key)
    state, logged = run_logged(builder, {"size": 2 * MB})

    assert logged < 10 * MB
    assert state == {"size": 2 * MB, "document": noise(2 * MB, "document")} | keys_added(range(STEPS))


def test_steps_do_not_write_a_large_argument_of_a_signature_again(queuety, run_logged):
    builder = with_steps(queuety.workflow("w"), add_a_key).then(measure.s(noise(500 * KB)))
    state, logged = run_logged(builder, {})

    assert logged < 10 * MB
    assert state == keys_added(range(STEPS)) | {"length": 500 * KB}


@pytest.fixture
def charged(server, queuety):
    """A workflow that begins with a 600 KB output and its compensation, on a server with 1 MiB packets."""
    server.execute("SET GLOBAL max_allowed_packet = 1048576")
    yield queuety.workflow("w").compensate_on_failure().then(add_much, name="charge").compensate_with(refund)
    server.execute("SET GLOBAL max_allowed_packet = DEFAULT")


def completed_steps(queuety, workflow_id):
    timeline = queuety.workflow_timeline(workflow_id)
    return {entry.step: entry.data for entry in timeline if entry.event == "step_completed"}


def test_a_child_with_a_large_signature_leaves_the_history_whole(queuety, run, charged):
    child = queuety.workflow("child").then(measure.s(noise(500 * KB)))
    status = run(charged.start_workflows("items", child, name="start"), {"size": 600 * KB, "items": [1]})

    completed = completed_steps(queuety, status.workflow_id)
    assert "charge" in completed
    assert completed["charge"] == {"charge": status.state["charge"]} == {"charge": noise(600 * KB, "charge")}
    [child_id] = status.state["started_workflow_ids"]
    assert queuety.result(child_id, timeout=0)["length"] == 500 * KB
    assert (status.status, list(completed), ledger.count("refund")) == ("completed", ["charge", "start"], 0)


def test_a_state_that_cannot_fit_fails_its_step_and_leaves_the_earlier_ones_whole(queuety, run, charged):
    status = run(charged.then(add_much, name="invoice"), {"size": 600 * KB})

    assert (status.status, status.error.type, status.error.step) == ("failed", "UnstorableValue", "invoice")
    assert "max_allowed_packet" in status.error.message
    assert (status.cleanup, ledger.count("refund")) == ("done", 1)
    assert completed_steps(queuety, status.workflow_id) == {"charge": {"charge": noise(600 * KB, "charge")}}


def test_a_write_that_fails_aborts_its_transaction_even_if_the_error_is_caught(queuety, server, charged):
    workflow_id = charged.dispatch({"size": 10})

    def write_around_a_failure(tx):
        history.append(tx, workflow_id, history.Event.PAUSED)
        with contextlib.suppress(UnstorableValue):
            history.append(tx, workflow_id, history.Event.SIGNAL, data="1" * 2 * MB)
        history.append(tx, workflow_id, history.Event.RESUMED)

    # No public call gets this far: each checks its values before it writes them.
    with pytest.raises(UnstorableValue, match="max_allowed_packet"):
        queuety._engine.database.transact(write_around_a_failure)
    assert [entry.event for entry in queuety.workflow_timeline(workflow_id)] == ["started"]
