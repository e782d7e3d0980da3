"""MariaDB's innodb_snapshot_isolation rolls back a transaction that locks a row newer than its snapshot."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import create_engine, text

from queuety_celery import IdempotencyConflict
from tests.support.waiting import wait_until


@pytest.fixture
def caller(queuety, mysql, sql_engine):
    """In a transaction that has a snapshot and a row of its own."""
    queuety.migrate()
    engine = create_engine(sql_engine.url, isolation_level="REPEATABLE READ")
    with engine.connect() as connection:
        connection.execute(text("CREATE TABLE orders (id INT)"))
        if mysql.is_mariadb:
            connection.execute(text("SET SESSION innodb_snapshot_isolation = ON"))
        connection.execute(text("SELECT * FROM orders"))
        connection.execute(text("INSERT INTO orders VALUES (1)"))
        yield connection
        connection.rollback()
        connection.execute(text("DROP TABLE orders"))
    engine.dispose()


def assert_unharmed(caller, mysql):
    caller.commit()
    assert caller.execute(text("SELECT id FROM orders")).all() == [(1,)]
    assert not mysql.is_mariadb or caller.scalar(text("SELECT @@innodb_snapshot_isolation"))


def test_a_dispatch_key_newer_than_the_snapshot_spares_the_callers_rows(queuety, caller, mysql):
    flow = queuety.workflow("w").wait_for_signal("paid")
    first = flow.dispatch({"n": 1}, idempotency_key="k")

    assert flow.dispatch({"n": 1}, idempotency_key="k", connection=caller) == first
    with pytest.raises(IdempotencyConflict):
        flow.dispatch({"n": 2}, idempotency_key="k", connection=caller)
    assert flow.dispatch(idempotency_key="new", connection=caller) > first
    assert_unharmed(caller, mysql)


@pytest.mark.parametrize("call", ["dispatch", "signal"])
def test_a_race_for_a_key_spares_the_losers_rows(queuety, caller, mysql, sql_engine, call):
    flow = queuety.workflow("w").wait_for_signal("paid")
    workflow_id = flow.dispatch()

    def send(connection):
        if call == "dispatch":
            return flow.dispatch(idempotency_key="k", connection=connection)
        return queuety.signal(workflow_id, "paid", idempotency_key="k", connection=connection)

    with ThreadPoolExecutor() as pool, sql_engine.begin() as winner:
        won, lost = send(winner), pool.submit(send, caller)
        wait_until(lambda: "queuety_keys" in str(mysql.execute("SHOW FULL PROCESSLIST")), "the loser to wait")

    assert lost.result() == won
    assert_unharmed(caller, mysql)
    counts = "SELECT (SELECT COUNT(*) FROM queuety_workflows), (SELECT COUNT(*) FROM queuety_signals)"
    assert caller.execute(text(counts)).one() == ((2, 0) if call == "dispatch" else (1, 1))
