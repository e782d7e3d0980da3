"""`connection=`: a workflow or a signal exists exactly if the caller's transaction commits."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import django
import pymysql
import pytest
from django.conf import settings as django_settings
from django.db import connections, transaction
from sqlalchemy import create_engine, make_url, text
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from queuety_celery import IdempotencyConflict, QueuetyError, current_step, step
from tests.support import ledger
from tests.support.servers import SCHEME

mysql_only = pytest.mark.parametrize("backend", ["mysql"], indirect=True)
flows = {}


class Undo(Exception):
    pass


@step
def ship(state):
    ledger.record()
    return {"shipped": True}


@step(backoff=0)
def start_another(state):
    started = flows["order"].dispatch({"by": current_step().attempt}, connection=current_step().connection)
    if current_step().attempt == 1:
        raise ConnectionError("gateway down")
    return {"started": started}


@contextlib.contextmanager
def django_caller(url):
    if not django_settings.configured:
        if "+mysqldb" not in SCHEME:
            pymysql.install_as_MySQLdb()
        django_settings.configure()
        django.setup()
    url = make_url(url)
    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": url.database}
    if url.host:
        database |= {"ENGINE": "django.db.backends.mysql", "HOST": url.host, "PORT": url.port}
        database |= {"USER": url.username, "PASSWORD": url.password or ""}
    connections.settings["shop"] = connections.configure_settings({"default": database})["default"]
    try:
        yield SimpleNamespace(
            connection=connections["shop"],
            begin=lambda: transaction.atomic("shop"),
            savepoint=lambda: transaction.atomic("shop"),
        )
    finally:
        connections["shop"].close()
        del connections["shop"], connections.settings["shop"]


@contextlib.contextmanager
def open_caller(kind, url):
    """A connection of that kind, with its own ways to `begin()` and to set a `savepoint()`."""
    if kind == "django":
        with django_caller(url) as caller:
            yield caller
        return
    engine = create_engine(url.replace("mysql:", "mysql+pymysql:"))
    openers = {
        "connection": engine.connect,
        "session": lambda: Session(engine),
        "scoped": lambda: scoped_session(sessionmaker(engine)),
    }
    with contextlib.closing(openers[kind]()) as connection:
        yield SimpleNamespace(
            connection=connection, begin=connection.begin, savepoint=connection.begin_nested
        )
    engine.dispose()


@pytest.fixture(params=["connection", "session", "scoped", "django"])
def caller(request, database_url):
    with open_caller(request.param, database_url) as caller:
        yield caller


@pytest.fixture
def order(queuety):
    queuety.list_workflows()
    return queuety.workflow("order").then(ship)


@pytest.fixture
def old_snapshot(sql_engine, order):
    with sql_engine.connect().execution_options(isolation_level="REPEATABLE READ") as connection:
        connection.execute(text("SELECT COUNT(*) FROM queuety_workflows"))
        yield connection


def ids(queuety):
    return sorted(each.workflow_id for each in queuety.list_workflows())


def finished(queuety, workflow_id):
    queuety.run_until_idle()
    return queuety.result(workflow_id, timeout=0)


def test_only_what_is_committed_exists(queuety, order, caller):
    with pytest.raises(Undo), caller.begin():
        order.dispatch(connection=caller.connection, idempotency_key="k")
        raise Undo
    with caller.begin():
        kept = order.dispatch({"n": "😀\0'"}, connection=caller.connection, idempotency_key="k")
        with pytest.raises(Undo), caller.savepoint():
            order.dispatch_many([{}, {}], connection=caller.connection)
            raise Undo
        many = order.dispatch_many([{}, {}], connection=caller.connection)
        assert ids(queuety) == []

    assert ids(queuety) == [kept, *many]
    assert finished(queuety, kept) == {"n": "😀\0'", "shipped": True}
    assert ledger.count() == 3


def test_only_a_committed_signal_arrives(queuety, run, caller):
    workflow_id = run(queuety.workflow("w").wait_for_signal("paid")).workflow_id
    with pytest.raises(Undo), caller.begin():
        queuety.signal(workflow_id, "paid", {"n": 1}, connection=caller.connection)
        raise Undo
    with caller.begin():
        queuety.signal(workflow_id, "paid", {"n": 2}, connection=caller.connection)

    assert finished(queuety, workflow_id) == {"paid": {"n": 2}}


def test_a_refused_call_leaves_nothing_and_spares_the_transaction(make_queuety, order, caller):
    queuety = make_queuety(max_state_bytes=100)
    small = queuety.workflow("order").then(ship)
    with caller.begin():
        kept = small.dispatch(connection=caller.connection)
        with pytest.raises(QueuetyError, match="100"):
            small.dispatch({"x": "x" * 200}, idempotency_key="k", connection=caller.connection)

    assert [kept, small.dispatch(idempotency_key="k")] == ids(queuety)


@pytest.mark.parametrize("kind", ["connection", "django"])
def test_another_database_is_refused(queuety, order, kind, empty_database_url, tmp_path):
    for url in (empty_database_url, f"sqlite:///{tmp_path}/other.db"):
        with (
            open_caller(kind, url) as other,
            pytest.raises(QueuetyError, match=r"on commit.*idempotency key"),
        ):
            order.dispatch(connection=other.connection)
    assert ids(queuety) == []


def test_an_engine_is_not_a_connection(order, sql_engine):
    with pytest.raises(QueuetyError, match=r"Connection or Session.*Engine"):
        order.dispatch(connection=sql_engine)


def test_a_connection_that_has_not_begun_is_committed_as_usual(queuety, order, sql_engine):
    with sql_engine.connect() as connection:
        workflow_id = order.dispatch(connection=connection)
        assert ids(queuety) == []
        connection.commit()
    assert ids(queuety) == [workflow_id]


def test_with_autocommit_the_workflow_exists_at_once(queuety, order, sql_engine, database_url):
    with sql_engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        first = order.dispatch(connection=connection)
        assert ids(queuety) == [first]
    with django_caller(database_url) as caller:
        assert [first, order.dispatch(connection=caller.connection)] == ids(queuety)


def test_a_begin_on_an_autocommit_connection_is_honoured(queuety, order, sql_engine):
    with sql_engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        connection.exec_driver_sql("BEGIN")
        order.dispatch(connection=connection)
        connection.exec_driver_sql("ROLLBACK")
    assert ids(queuety) == []


def test_a_step_starts_a_workflow_exactly_once(queuety, order, run, monkeypatch):
    monkeypatch.setitem(flows, "order", order)
    status = run(queuety.workflow("w").then(start_another))

    assert ids(queuety) == [status.workflow_id, status.state["started"]]
    assert finished(queuety, status.state["started"]) == {"by": 2, "shipped": True}


@mysql_only
@pytest.mark.parametrize("charset", ["latin1", "utf8mb3"])
def test_the_callers_character_set_changes_no_value(queuety, order, database_url, charset):
    url = make_url(database_url).update_query_dict({"charset": charset})
    with open_caller("connection", str(url)) as caller, caller.begin():
        workflow_id = order.dispatch({"n": "é😀"}, idempotency_key="é😀", connection=caller.connection)

    assert finished(queuety, workflow_id)["n"] == "é😀"
    assert order.dispatch({"n": "é😀"}, idempotency_key="é😀") == workflow_id


@mysql_only
def test_first_use_creates_the_tables_without_committing_the_caller(make_queuety, empty_database_url):
    queuety = make_queuety(database_url=empty_database_url)
    with open_caller("connection", empty_database_url) as caller:
        connection = caller.connection
        connection.execute(text("CREATE TABLE orders (id INTEGER)"))
        connection.execute(text("INSERT INTO orders VALUES (1)"))
        connection.execute(text("SELECT * FROM orders"))
        queuety.workflow("w").then(ship).dispatch(connection=connection)
        connection.rollback()
        assert (connection.execute(text("SELECT * FROM orders")).all(), ids(queuety)) == ([], [])


@mysql_only
def test_a_key_newer_than_the_snapshot_is_found(order, old_snapshot):
    first = order.dispatch({"n": 1}, idempotency_key="k")

    assert order.dispatch({"n": 1}, idempotency_key="k", connection=old_snapshot) == first
    with pytest.raises(IdempotencyConflict):
        order.dispatch({"n": 2}, idempotency_key="k", connection=old_snapshot)


@mysql_only
@pytest.mark.parametrize("ending", ["commit", "rollback"])
def test_callers_who_race_for_a_key_start_one_workflow(queuety, order, old_snapshot, sql_engine, ending):
    def rival():
        with sql_engine.begin() as connection:
            return order.dispatch(idempotency_key="k", connection=connection)

    first = order.dispatch(idempotency_key="k", connection=old_snapshot)
    with ThreadPoolExecutor() as pool:
        second = pool.submit(rival)
        getattr(old_snapshot, ending)()

    assert ids(queuety) == [second.result()]
    assert (first == second.result()) == (ending == "commit")


@mysql_only
def test_a_transaction_signals_the_workflow_that_it_dispatched(queuety, old_snapshot):
    workflow_id = (
        queuety.workflow("never_seen_before").wait_for_signal("go").dispatch(connection=old_snapshot)
    )
    queuety.signal(workflow_id, "go", {"n": 1}, connection=old_snapshot)
    old_snapshot.commit()

    assert finished(queuety, workflow_id) == {"go": {"n": 1}}


@mysql_only
def test_a_repeated_signal_does_nothing_whatever_the_snapshot(queuety, old_snapshot):
    workflow_id = queuety.workflow("w").wait_for_signal("go").dispatch()
    queuety.signal(workflow_id, "go", idempotency_key="k")
    assert finished(queuety, workflow_id) == {"go": {}}

    queuety.signal(workflow_id, "go", idempotency_key="k", connection=old_snapshot)
    with pytest.raises(IdempotencyConflict):
        queuety.signal(workflow_id, "stop", idempotency_key="k", connection=old_snapshot)


@mysql_only
def test_a_signal_committed_after_the_wait_began_wakes_it(queuety, order, old_snapshot):
    workflow_id = order.then(ship).wait_for_signal("go").dispatch()
    queuety.signal(workflow_id, "go", connection=old_snapshot)
    queuety.run_until_idle()
    assert queuety.workflow_status(workflow_id).status == "waiting_for_signal"
    old_snapshot.commit()

    assert finished(queuety, workflow_id) == {"shipped": True, "go": {}}


@mysql_only
def test_an_open_transaction_blocks_no_workflow(make_queuety, old_snapshot):
    queuety = make_queuety(lease_seconds=1)
    flow = queuety.workflow("w").parallel([ship, ship]).wait_for_signal("go", timeout=60).then(ship)
    signalled, cancelled, before = flow.dispatch_many([{}, {}, {}])
    flow.dispatch(idempotency_key="b", connection=old_snapshot)
    for workflow_id in (signalled, cancelled):
        queuety.signal(workflow_id, "go", idempotency_key="b", connection=old_snapshot)

    queuety.run_until_idle()
    queuety.cancel_workflow(cancelled)
    for workflow_id in (signalled, before, *(flow.dispatch(idempotency_key=key) for key in "ac")):
        queuety.pause_workflow(workflow_id)
        queuety.signal(workflow_id, "go", idempotency_key="a")
        queuety.resume_workflow(workflow_id)
        assert finished(queuety, workflow_id)["shipped"]


def test_closing_stops_the_watch_for_a_commit(queuety, order, sql_engine):
    before = set(threading.enumerate())
    with sql_engine.connect() as never_committed:
        order.dispatch(connection=never_committed)
    [watcher] = set(threading.enumerate()) - before
    queuety.close()

    watcher.join(10)
    assert not watcher.is_alive()
