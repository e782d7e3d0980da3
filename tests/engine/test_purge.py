"""Purging takes all of a finished workflow, and nothing that a live one needs."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta

import pytest
import sqlalchemy

from queuety_celery import InvalidArgument, WorkflowNotFound
from tests.engine.history_steps import Recite, broken, count, double, undo
from tests.support import ledger

mysql_only = pytest.mark.parametrize("backend", ["mysql"], indirect=True)


@pytest.fixture
def leftovers(sql_engine):
    """The tables that still have rows. Definitions are shared, and stay."""

    def leftovers():
        with sql_engine.connect() as connection:
            tables = set(sqlalchemy.inspect(connection).get_table_names())
            return {
                table
                for table in tables - {"queuety_definitions", "queuety_version", "queuety_reconciler"}
                if table.startswith("queuety_") and connection.exec_driver_sql(f"SELECT 1 FROM {table}").all()
            }

    return leftovers


@pytest.fixture
def simple(queuety):
    return queuety.workflow("simple").then(count)


def test_only_what_finished_long_enough_ago_goes(queuety, run, advance, simple):
    old = run(simple).workflow_id
    slow, waiting = (queuety.workflow("w").delay(days * 86_400).dispatch() for days in (9, 99))
    advance(days=0)
    advance(days=10)

    assert queuety.purge(timedelta(days=5)) == 1

    assert [each.workflow_id for each in queuety.list_workflows()] == [waiting, slow]
    with pytest.raises(WorkflowNotFound, match="purged"):
        queuety.workflow_status(old)
    for wrong in (-1, "30d", None):
        with pytest.raises(InvalidArgument, match="older_than"):
            queuety.purge(wrong)


def test_no_table_keeps_a_row(queuety, run, simple, leftovers):
    run(queuety.workflow("streams").then(Recite).idempotency_key("k"))
    run(queuety.workflow("long").for_each("items", double), {"items": [1] * 70})
    failed = run(queuety.workflow("fan").parallel([simple, queuety.workflow("child").then(broken)]))
    queuety.signal(failed.workflow_id, "unheard", idempotency_key="s")
    queuety.cancel_workflow(simple.dispatch())
    assert len(leftovers()) >= 8

    assert queuety.purge(0) == 6
    assert leftovers() == set()


def test_a_key_is_freed(queuety, run, simple):
    first = run(simple.idempotency_key("k"), {"n": 1}).workflow_id
    queuety.purge(0)
    assert simple.idempotency_key("k").dispatch({"n": 2}) > first


def test_an_interrupted_purge_is_finished_by_the_next(queuety, simple, leftovers):
    simple.dispatch_many([{}] * 30)
    queuety.run_until_idle()

    def interrupt(purged):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        queuety.purge(0, progress=interrupt)
    left, counts = len(queuety.list_workflows()), []
    assert 0 < left < 30
    assert queuety.purge(0, progress=counts.append) == left == counts[-1]
    assert leftovers() == set()


def test_an_awaited_workflow_is_spared(queuety, run, simple):
    done = run(simple).workflow_id
    slow = run(queuety.workflow("slow").wait_for_signal("go")).workflow_id
    waiter = run(queuety.workflow("w").wait_for_workflows([done, slow])).workflow_id
    assert queuety.purge(0) == 0

    queuety.signal(slow, "go")
    queuety.run_until_idle()

    assert queuety.result(waiter, timeout=0)["n"] == 1
    assert queuety.purge(0) == 3


def test_the_children_of_an_unfinished_parent_are_spared(queuety, run, simple):
    parent = run(queuety.workflow("w").start_workflows("items", simple).wait_for_signal("go"), {"items": [1]})
    assert queuety.purge(0) == 0
    queuety.cancel_workflow(parent.workflow_id)
    assert queuety.purge(0) == 2


def test_a_failed_parent_keeps_its_children_for_a_retry(queuety, run, advance, simple):
    builder = queuety.workflow("w").start_workflows("items", simple, group_key="g")
    builder = builder.wait_for_signal("go", timeout=timedelta(days=9)).wait_for_workflow_group("g")
    parent = run(builder, {"items": [1]}).workflow_id
    advance(days=10)

    assert queuety.purge(timedelta(days=5)) == 0

    queuety.signal(parent, "go")
    queuety.retry_workflow(parent)
    queuety.run_until_idle()
    assert queuety.result(parent, timeout=0)["n"] == 1


def test_unfinished_cleanup_is_spared(queuety, run, simple):
    stuck = run(simple.compensate_with(broken).then(broken).compensate_on_failure())
    undoing = run(simple.compensate_with(undo).wait_for_signal("go"))
    queuety.cancel_workflow(undoing.workflow_id)
    assert queuety.purge(0) == 0

    queuety.run_until_idle()

    assert queuety.purge(0) == 1
    assert queuety.workflow_status(stuck.workflow_id).cleanup == "failed"


def test_a_cancel_on_its_way_down_is_not_lost(queuety, run):
    grandchild = queuety.workflow("grandchild").then(count).compensate_with(undo).wait_for_signal("go")
    child = queuety.workflow("child").start_workflows("more", grandchild)
    parent = run(queuety.workflow("w").start_workflows("items", child).delay(60), {"items": [1], "more": [2]})
    queuety.cancel_workflow(parent.workflow_id, cascade=True)

    queuety.purge(0)
    queuety.run_until_idle()

    assert ledger.count("undo") == 1


@mysql_only
@pytest.mark.parametrize("commits_first", [True, False])
def test_a_signal_in_a_callers_transaction_leaves_nothing(queuety, run, sql_engine, leftovers, commits_first):
    failed = run(queuety.workflow("w").then(broken)).workflow_id
    with sql_engine.connect() as connection:
        queuety.signal(failed, "late", idempotency_key="k", connection=connection)
        if commits_first:
            connection.commit()
        assert queuety.purge(0) == 1
        connection.commit()
    queuety.run_until_idle()
    assert leftovers() == set()


@mysql_only
def test_an_open_dispatch_does_not_hold_it_up(queuety, run, simple, sql_engine):
    for key in "abc":
        run(simple.idempotency_key(key))
    with sql_engine.begin() as connection:
        live = simple.dispatch(idempotency_key="z", connection=connection)
        assert queuety.purge(0) == 3
    queuety.run_until_idle()
    assert queuety.result(live, timeout=0)["n"] == 1


def test_two_purges_race_with_retries_and_signals(queuety, make_queuety, leftovers):
    ids = queuety.workflow("w").then(broken).dispatch_many([{}] * 30)
    queuety.run_until_idle()
    retried = []

    def steer():
        for workflow_id in ids[::-1]:
            with suppress(WorkflowNotFound):
                queuety.signal(workflow_id, "hello", idempotency_key="k")
                if workflow_id % 2:
                    queuety.retry_workflow(workflow_id)
                    retried.append(workflow_id)

    with ThreadPoolExecutor() as pool:
        steering = pool.submit(steer)
        purges = [pool.submit(make_queuety().purge, 0) for _ in range(2)]
    steering.result()

    survivors = queuety.list_workflows()
    assert sum(purge.result() for purge in purges) + len(survivors) == 30
    assert [each.workflow_id for each in survivors if each.status == "running"] == retried
    for workflow_id in retried:
        assert len(queuety.workflow_timeline(workflow_id)) == 5
    queuety.run_until_idle()
    queuety.purge(0)
    assert leftovers() == set()


@mysql_only
def test_a_new_waiter_keeps_its_dependency_or_fails_at_once(queuety, make_queuety, run, simple):
    slow = run(queuety.workflow("slow").wait_for_signal("go")).workflow_id
    waits = queuety.workflow("w").wait_for_workflows("ids")
    other = make_queuety()
    with ThreadPoolExecutor() as pool:
        for _ in range(10):
            done = run(simple).workflow_id
            waiter = waits.on_failure(broken).dispatch({"ids": [done, slow]})  # So a failed one is spared.
            purge = pool.submit(other.purge, 0)
            queuety.run_until_idle()
            purged = purge.result()
            assert queuety.workflow_status(waiter).status == ("failed" if purged else "waiting_for_workflows")
