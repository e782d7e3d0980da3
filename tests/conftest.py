"""The test harness. Servers are real and throwaway, and each pytest-xdist worker has its own.

Define steps at the top of the test module, with `@step`. Workers import that module too.

The engine, in this process
---------------------------
Every test that uses one of these runs twice, on SQLite and on MariaDB (or $QUEUETY_TEST_MYSQLD):

    def test_a_step_adds_to_the_state(queuety, run):
        status = run(queuety.workflow("report").then(fetch), {"user_id": 42})
        assert status.state == {"user_id": 42, "name": "A"}

queuety             A `Queuety` with no app, on empty tables. Drive it with `run_until_idle()`.
run                 `run(builder, payload)`: dispatch, `run_until_idle()`, and return the status.
advance             `advance(days=3)`: move the database's clock forward, then `run_until_idle()`.
make_queuety        `make_queuety(app=None, **settings)`: another one, on the same tables.
database_url        Their URL. `sql_engine` is a SQLAlchemy engine on the same database.
empty_database_url  A database with no tables at all.

`@pytest.mark.parametrize("backend", ["mysql"], indirect=True)` keeps a test to one database.

Real workers
------------
    def test_a_killed_step_runs_again(cluster):
        worker = cluster.start_worker()             # celery -A queuety_celery worker; ready on return
        workflow_id = cluster.queuety.workflow("report").then(held).dispatch()
        ledger.wait_for("held")
        worker.kill()                               # or stop, terminate, freeze, thaw; see worker.log
        ...

cluster             A `Cluster` (support/cluster.py) with nothing started: a 2 s lease, a 0.5 s reconciler.
make_cluster        `make_cluster(own_mysql=False, imports=, celery={...}, **settings)`. Pass `own_mysql=True`
                    to stop or freeze `cluster.mysql`, or `mysql=` a `MySQLServer` of your own.
                    `cluster.redis` is always the cluster's own.
module_cluster      One cluster for the whole module, with a worker running. A worker takes a second or two
                    to start, so prefer this when nothing gets killed.
make_module_cluster `make_cluster` for module-scoped fixtures of your own.

`cluster.start_worker(pool=, concurrency=, queues=, app=, celery={...}, env={...}, **settings)` and
`start_beat()` start processes, whose logs are shown when a test fails. `start_relay()` watches or repeats
hints, `start_proxy()` delays or loses COMMITs, and `sql()` queries the database.

Seeing and holding steps, from any process
------------------------------------------
    from tests.support import ledger
    from tests.support.waiting import wait_until

    @step
    def held(state):
        ledger.record()     # In the test: ledger.wait_for("held"), .count("held"), .labels(), .entries()
        ledger.gate()       # Blocks until the test calls ledger.open_gate()

The ledger starts empty in every test, and its gates open when the test ends. On a shared cluster, let
workflows finish or filter by `workflow_id`. For any other condition, use `wait_until(lambda: ...)`.
"""

import contextlib
import os
from datetime import timedelta

import pytest
import sqlalchemy

from queuety_celery import Queuety
from tests.support import ledger
from tests.support.cluster import Cluster
from tests.support.servers import SCHEME, MySQLServer

TABLES_KEPT_BETWEEN_TESTS = {"queuety_definitions", "queuety_version"}


def pytest_configure():
    # A developer's own settings must never point a test at a real database or broker.
    for name in list(os.environ):
        if name.startswith(("QUEUETY_", "CELERY_")) and not name.startswith("QUEUETY_TEST_"):
            del os.environ[name]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed:
        for process in (process for cluster in Cluster.live for process in cluster.processes):
            report.sections.append((f"End of {process.log_path}", process.log[-8000:]))
    return report


@pytest.fixture(scope="session", autouse=True)
def _ledger_link(tmp_path_factory):
    os.environ[ledger.LINK_VARIABLE] = str(tmp_path_factory.mktemp("ledger") / "current")


@pytest.fixture(autouse=True)
def _ledger_page():
    with ledger.fresh_page():
        yield


@pytest.fixture(scope="session")
def mysql():
    """The server that tests share. Do not stop it."""
    with MySQLServer() as server:
        yield server


@pytest.fixture(params=["sqlite", "mysql"])
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def _create_database(request, tmp_path_factory):
    def create(backend):
        if backend == "sqlite":
            return f"sqlite:///{tmp_path_factory.mktemp('sqlite')}/flows.db"
        mysql = request.getfixturevalue("mysql")
        url = mysql.url(mysql.create_database())
        # PyMySQL spends 30 ms on a TLS context for each connection. Clusters keep that default.
        return f"{url}?ssl_disabled=true" if SCHEME == "mysql" else url

    return create


@pytest.fixture
def empty_database_url(backend, _create_database):
    return _create_database(backend)


@pytest.fixture(scope="session")
def _shared_databases():
    """By backend: the URL of the database that tests reuse, and an engine on it."""
    databases = {}
    yield databases
    for _, engine in databases.values():
        engine.dispose()


@pytest.fixture
def database_url(backend, _shared_databases, _create_database):
    if backend not in _shared_databases:
        url = _create_database(backend)
        _shared_databases[backend] = url, sqlalchemy.create_engine(url.replace("mysql:", "mysql+pymysql:"))
    url, engine = _shared_databases[backend]
    with engine.begin() as connection:
        for table in set(sqlalchemy.inspect(connection).get_table_names()) - TABLES_KEPT_BETWEEN_TESTS:
            if table.startswith("queuety_"):
                connection.exec_driver_sql(f"DELETE FROM {table}")
    return url


@pytest.fixture
def sql_engine(backend, database_url, _shared_databases):
    return _shared_databases[backend][1]


@pytest.fixture
def make_queuety(database_url):
    with contextlib.ExitStack() as stack:

        def make(app=None, **settings):
            queuety = Queuety(app, **{"database_url": database_url, **settings})
            return stack.enter_context(contextlib.closing(queuety))

        yield make


@pytest.fixture
def queuety(make_queuety):
    return make_queuety()


@pytest.fixture
def run(queuety):
    def run(builder, payload=None):
        workflow_id = builder.dispatch(payload)
        queuety.run_until_idle()
        return queuety.workflow_status(workflow_id)

    return run


@pytest.fixture
def advance(queuety):
    def advance(**length):
        queuety._engine.database.dialect.offset += timedelta(**length) // timedelta(microseconds=1)
        queuety.run_until_idle()

    return advance


def _cluster_factory(request, mysql, tmp_path_factory):
    with contextlib.ExitStack() as stack:

        def make(*, mysql=mysql, own_mysql=False, imports=(request.module.__name__,), **options):
            directory = tmp_path_factory.mktemp("cluster")
            cluster = Cluster(directory, mysql=None if own_mysql else mysql, imports=imports, **options)
            return stack.enter_context(cluster)

        yield make


make_cluster = pytest.fixture(_cluster_factory, name="make_cluster")
make_module_cluster = pytest.fixture(_cluster_factory, name="make_module_cluster", scope="module")


@pytest.fixture
def cluster(make_cluster):
    return make_cluster()


@pytest.fixture(scope="module")
def module_cluster(make_module_cluster):
    cluster = make_module_cluster()
    cluster.start_worker()
    return cluster
