"""A wait looks at each signal once, and still misses none."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from queuety_celery.store.db.transaction import Transaction
from queuety_celery.store.tables import signals

mysql_only = pytest.mark.parametrize("backend", ["mysql"], indirect=True)


@pytest.fixture
def paid(queuety):
    return queuety.workflow("order").wait_for_signal("paid", "mine", correlation_key="order")


@pytest.fixture
def pile_up(queuety, sql_engine):
    """Store `2 ** doublings` signals for another order. Sent one by one, they would take a minute."""

    def pile_up(workflow_id, doublings, padding=0):
        queuety.signal(workflow_id, "paid", {"order": 0, "padding": "x" * padding})
        columns = "workflow_id, name, sent_at, data"
        with sql_engine.begin() as connection:
            for _ in range(doublings):
                connection.exec_driver_sql(
                    f"INSERT INTO queuety_signals ({columns}) SELECT {columns} FROM queuety_signals"
                )

    return pile_up


@pytest.fixture
def reading(monkeypatch):
    """Counts the queries of the signals table that go to the database, and the rows that come back."""

    @contextmanager
    def reading():
        counts, collect = SimpleNamespace(queries=0, rows=0), Transaction._collect_result

        def counting(tx, statement):
            collect(tx, statement)
            if statement.reads and "queuety_signals" in statement.text:
                counts.queries += 1
                counts.rows += len(statement.rows)

        with monkeypatch.context() as patch:
            patch.setattr(Transaction, "_collect_result", counting)
            yield counts

    return reading


def test_a_wait_reads_each_of_16_384_signals_once_and_in_few_round_trips(queuety, paid, pile_up, reading):
    workflow_id = paid.dispatch({"order": 7})
    pile_up(workflow_id, 14)

    with reading() as first_look:
        queuety.run_until_idle()
    with reading() as status:
        assert queuety.workflow_status(workflow_id).status == "waiting_for_signal"
    with reading() as two_more:
        for order in 8, 7:
            queuety.signal(workflow_id, "paid", {"order": order})
            queuety.run_until_idle()

    assert (first_look.rows, status.rows, two_more.rows) == (16_384, 0, 2)
    assert first_look.queries < 15
    assert queuety.result(workflow_id, timeout=0)["mine"] == {"order": 7}


@mysql_only
def test_the_server_does_not_walk_over_them_either(queuety, paid, pile_up, sql_engine):
    def rows_visited():
        with sql_engine.connect() as connection:
            return sum(
                int(n) for _, n in connection.exec_driver_sql("SHOW GLOBAL STATUS LIKE 'Handler_read%%'")
            )

    workflow_id = paid.dispatch({"order": 7})
    pile_up(workflow_id, 13)
    queuety.run_until_idle()

    before = rows_visited()
    queuety.workflow_status(workflow_id)
    queuety.signal(workflow_id, "paid", {"order": 8})
    queuety.run_until_idle()
    assert rows_visited() - before < 2_000


def test_large_signals_are_read_several_at_a_time(queuety, paid, pile_up, reading, monkeypatch):
    monkeypatch.setattr(signals, "_BATCH_BYTES", 1_000_000)
    workflow_id = paid.dispatch({"order": 7})
    pile_up(workflow_id, 7, padding=20_000)
    queuety.signal(workflow_id, "paid", wanted := {"order": 7, "text": "'\"\\" * 10_000})

    with reading() as counts:
        queuety.run_until_idle()

    assert queuety.result(workflow_id, timeout=0)["mine"] == wanted
    assert counts.queries < 10


def test_signals_from_a_callers_transaction_are_read_once_too(queuety, paid, run, sql_engine, reading):
    workflow_id = run(paid, {"order": 7}).workflow_id
    with reading() as counts:
        for order in range(100, 110):
            with sql_engine.begin() as connection:
                queuety.signal(workflow_id, "paid", {"order": order}, connection=connection)
            queuety.run_until_idle()

    assert counts.rows == 10


@mysql_only
def test_a_signal_that_commits_behind_one_that_was_passed_over_is_seen_in_its_turn(
    queuety, paid, run, sql_engine
):
    workflow_id = run(paid, {"order": 7}).workflow_id
    with sql_engine.begin() as slow:
        queuety.signal(workflow_id, "paid", {"order": 9}, connection=slow)
        queuety.signal(workflow_id, "paid", {"order": 7, "sent": "first"}, connection=slow)
        with sql_engine.begin() as quick:
            queuety.signal(workflow_id, "paid", {"order": 8}, connection=quick)
        queuety.run_until_idle()
    assert queuety.workflow_status(workflow_id).wait_details["matched"] == ["paid"]
    queuety.signal(workflow_id, "paid", {"order": 7, "sent": "second"})
    queuety.run_until_idle()

    assert queuety.result(workflow_id, timeout=0)["mine"] == {"order": 7, "sent": "first"}


def test_a_later_wait_sees_what_this_one_passed_over(queuety, paid, run, sql_engine):
    workflow_id = run(
        paid.wait_for_signal("paid", "a").wait_for_signal("paid", "b"), {"order": 7}
    ).workflow_id
    with sql_engine.begin() as connection:
        queuety.signal(workflow_id, "paid", {"order": 1}, connection=connection)
    for order in 2, 7:
        queuety.signal(workflow_id, "paid", {"order": order})
        queuety.run_until_idle()

    state = queuety.result(workflow_id, timeout=0)
    assert [state[key]["order"] for key in ("mine", "a", "b")] == [7, 1, 2]
