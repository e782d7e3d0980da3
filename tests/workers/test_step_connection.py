"""Writes through `current_step().connection` happen exactly once, whatever befalls the worker."""

from contextlib import suppress

import pytest
from sqlalchemy import create_engine, text
from sqlalchemy.exc import OperationalError

from queuety_celery import current_step, step
from tests.support import ledger
from tests.support.waiting import wait_until

CREDIT = "UPDATE accounts SET cents = cents + 100 WHERE id = {}"


@step(backoff=0)
def credit(state):
    current_step().connection.execute(text(CREDIT.format(1)))
    ledger.record()
    if current_step().attempt == 1:
        ledger.gate()
        ledger.record("woke")
    return {"attempt": current_step().attempt}


@step(max_attempts=1)
def credit_both_carelessly(state):
    current_step().connection.execute(text(CREDIT.format(1)))
    ledger.record("first")
    with suppress(OperationalError):
        current_step().connection.execute(text(CREDIT.format(2)))
    return {"attempt": current_step().attempt}


@pytest.fixture
def balances(cluster):
    cluster.sql("CREATE TABLE accounts (id INT PRIMARY KEY, cents INT)")
    cluster.sql("INSERT INTO accounts VALUES (1, 0), (2, 0)")
    return lambda: [cents for (cents,) in cluster.sql("SELECT cents FROM accounts WHERE id < 3 ORDER BY id")]


def test_a_killed_workers_writes_are_made_once(cluster, balances):
    doomed = cluster.start_worker(pool="solo")
    workflow_id = cluster.queuety.workflow("w").then(credit).dispatch()
    ledger.wait_for("credit")
    doomed.kill()
    cluster.start_worker(pool="solo")

    assert (cluster.results([workflow_id]), balances()) == ([{"attempt": 2}], [100, 0])


def test_a_swallowed_deadlock_runs_the_handler_again_for_free(cluster, balances):
    cluster.start_worker(pool="solo")
    engine = create_engine(cluster.settings["database_url"].replace("mysql:", "mysql+pymysql:"))
    cluster.callback(engine.dispose)
    with engine.connect() as rival:
        # InnoDB rolls back the smaller transaction, which must be the handler's.
        rival.execute(text("INSERT INTO accounts VALUES (:id, 0)"), [{"id": id} for id in range(3, 100)])
        rival.execute(text(CREDIT.format(2)))
        workflow_id = cluster.queuety.workflow("w").then(credit_both_carelessly).dispatch()
        ledger.wait_for("first")
        rival.execute(text(CREDIT.format(1)))
        rival.rollback()

    assert (cluster.results([workflow_id]), balances()) == ([{"attempt": 1}], [100, 100])
    assert ledger.count("first") == 2


def test_a_timeout_frees_the_locks_of_a_thread_that_cannot_be_stopped(cluster, balances):
    worker = cluster.start_worker(pool="threads", lease_seconds=60)
    workflow_id = cluster.queuety.workflow("w").then(credit, timeout=1).dispatch()

    assert cluster.results([workflow_id], timeout=20) == [{"attempt": 2}]
    assert ledger.count("woke") == 0

    ledger.open_gate()
    worker.stop()
    assert balances() == [100, 0]


def test_a_frozen_workers_locks_are_freed_and_its_writes_dropped(cluster, balances):
    frozen = cluster.start_worker(pool="solo")
    workflow_id = cluster.queuety.workflow("w").then(credit).dispatch()
    ledger.wait_for("credit")
    frozen.freeze()
    cluster.start_worker(pool="solo")
    assert cluster.results([workflow_id], timeout=20) == [{"attempt": 2}]

    ledger.open_gate()
    frozen.thaw()
    wait_until(lambda: "nothing was committed" in frozen.log)

    assert (cluster.results([workflow_id]), balances()) == ([{"attempt": 2}], [100, 0])
