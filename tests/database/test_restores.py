"""After a failover or a restore has lost commits, no id is given out again and no definition is missing."""

import os

import pytest
from sqlalchemy import make_url

from queuety_celery import WorkflowNotFound
from queuety_celery.store.schema import versioning
from tests.cli.conftest import run_program
from tests.database.support import RewritingProxy, back_up, finish
from tests.engine.test_transactions import open_caller

WELL_PAST = 100_000
both_backends = pytest.mark.parametrize("backend", ["sqlite", "mysql"])


@pytest.fixture
def database_url(empty_database_url):
    return empty_database_url


@pytest.fixture
def restore(queuety, database_url):
    queuety.workflow("kept").wait_for_signal("paid").dispatch()
    return back_up(database_url)


def order(queuety):
    return queuety.workflow("order").wait_for_signal("paid")


def assert_works(queuety, workflow_id):
    queuety.signal(workflow_id, "paid")
    assert finish(queuety, workflow_id) == {"paid": {}}


@both_backends
@pytest.mark.parametrize("how", ["dispatch", "with a key", "many", "connection="])
def test_a_restore_is_noticed_by_the_very_next_dispatch(
    queuety, make_queuety, restore, database_url, how, monkeypatch
):
    monkeypatch.setattr(versioning, "CHECK_SECONDS", 3600)  # However slow the restore, no look comes between.

    def dispatch():
        if how == "many":
            return order(queuety).dispatch_many([{}] * 3)
        if how != "connection=":
            return [order(queuety).dispatch(idempotency_key="k" if how == "with a key" else None)]
        with open_caller("connection", database_url) as caller, caller.begin():
            return [order(queuety).dispatch(connection=caller.connection)]

    lost = dispatch() if how != "connection=" or "sqlite" not in database_url else [order(queuety).dispatch()]
    restore()
    new = dispatch()

    assert min(new) > max(lost) + WELL_PAST
    with pytest.raises(WorkflowNotFound):
        queuety.signal(lost[0], "paid")
    assert [each.workflow_id for each in queuety.list_workflows()] == [*reversed(new), 1]
    assert_works(make_queuety(), new[0])


@both_backends
def test_a_process_that_only_watched_moves_the_ids_for_the_others(queuety, make_queuety, restore):
    lost = order(queuety).dispatch()
    watcher = make_queuety()
    watcher.list_workflows()
    restore()
    watcher.close()
    watcher.list_workflows()

    moved = order(make_queuety()).dispatch()
    assert moved > lost + WELL_PAST
    queuety.close()
    assert order(queuety).dispatch() == moved + 1


@both_backends
def test_a_lost_definition_is_stored_again_though_another_process_has_moved_the_ids(
    queuety, make_queuety, restore
):
    order(queuety).dispatch()
    other = make_queuety()
    another_flow = other.workflow("other").delay(1)
    another_flow.dispatch()
    restore()
    another_flow.dispatch()

    assert_works(make_queuety(), order(queuety).dispatch())


@both_backends
def test_purges_and_rollbacks_move_no_ids(queuety, database_url):
    assert_works(queuety, first := order(queuety).dispatch())
    assert queuety.purge(0) == 1
    with open_caller("connection", database_url) as caller:
        order(queuety).dispatch(connection=caller.connection)
    queuety.close()

    assert order(queuety).dispatch() in (first + 1, first + 2)


def test_even_a_new_process_notices_a_failover(make_queuety, mysql, other_mysql, database_url):
    name = make_url(database_url).database
    replica = other_mysql.url(other_mysql.create_database(name))
    with RewritingProxy(mysql.port) as proxy:
        running = make_queuety(database_url=proxy.url(name))
        running.migrate()
        replicate = back_up(database_url)
        lost = order(running).dispatch()
        replicate(replica)
        proxy.fail_over(other_mysql.port)
        started_since = make_queuety(database_url=proxy.url(name))

        other_mysql.execute("SET GLOBAL read_only = ON")
        assert started_since.list_workflows() == []
        assert "AUTO_INCREMENT=" not in str(
            other_mysql.execute(f"SHOW CREATE TABLE {name}.queuety_workflows")
        )
        other_mysql.execute("SET GLOBAL read_only = OFF")

        new = order(started_since).dispatch()
        assert new > lost + WELL_PAST
        with pytest.raises(WorkflowNotFound):
            running.signal(lost, "paid")
        assert order(running).dispatch() == new + 1


@pytest.mark.parametrize("grants", ["SELECT", "SELECT, INSERT, UPDATE, DELETE"])
def test_a_restore_needs_no_more_grants(queuety, make_queuety, restore, mysql, database_url, grants):
    name = make_url(database_url).database
    mysql.execute(f"CREATE USER {name}@localhost, {name}@'%'")
    mysql.execute(f"GRANT {grants} ON {name}.* TO {name}@localhost, {name}@'%'")
    lost, limited = order(queuety).dispatch(), make_queuety(database_url=mysql.url(name, name))
    limited.list_workflows()
    restore()
    limited.close()

    assert len(limited.list_workflows()) == 1
    assert order(limited if "INSERT" in grants else queuety).dispatch() > lost + WELL_PAST


def test_migrate_skips_the_lost_ids_after_each_cold_restore(queuety, make_queuety, restore, database_url):
    lost = order(queuety).dispatch()
    restore()
    run_program("migrate", "--after-restore", env={**os.environ, "QUEUETY_DATABASE_URL": database_url})
    lost_again = order(make_queuety()).dispatch()
    restore()
    make_queuety().migrate(after_restore=True)
    new = order(make_queuety()).dispatch()
    make_queuety().migrate()

    assert lost + WELL_PAST < lost_again < new == order(make_queuety()).dispatch() - 1
