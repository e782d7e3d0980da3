"""Writes through `current_step().connection` commit with the step's boundary, or not at all."""

import pytest
from sqlalchemy import text

from queuety_celery import current_step, step


@step(backoff=0)
def pay(state):
    attempt = current_step().attempt
    current_step().connection.execute(text("INSERT INTO payments VALUES (:attempt)"), {"attempt": attempt})
    if attempt <= state.get("failures", 0):
        raise ConnectionError("gateway down")
    if "call" in state:
        getattr(current_step().connection, state["call"])()
    return {"receipt": object() if state.get("unstorable") else attempt}


@pytest.fixture
def payments(sql_engine):
    def execute(statement):
        with sql_engine.begin() as connection:
            result = connection.execute(text(statement))
            return result.scalars().all() if result.returns_rows else None

    execute("CREATE TABLE payments (attempt INTEGER)")
    yield lambda: execute("SELECT attempt FROM payments")
    execute("DROP TABLE payments")


def test_only_the_successful_attempts_writes_are_kept(queuety, run, payments):
    status = run(queuety.workflow("w").then(pay), {"failures": 2})

    assert (status.state["receipt"], payments()) == (3, [3])


def test_writes_are_dropped_with_an_output_that_cannot_be_stored(queuety, run, payments):
    status = run(queuety.workflow("w").then(pay), {"unstorable": True})

    assert (status.status, payments()) == ("failed", [])


@pytest.mark.parametrize("call", ["commit", "rollback"])
def test_the_connection_refuses_to_end_its_transaction(queuety, run, payments, call):
    status = run(queuety.workflow("w").then(pay, max_attempts=1), {"call": call})

    assert (status.status, payments()) == ("failed", [])
    assert "cannot be committed or rolled back" in status.error.message
