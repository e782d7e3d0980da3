"""First use creates the tables, through migrations that match the code."""

import contextlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from queuety_celery import Queuety, step
from queuety_celery.store.schema.metadata import Tables

FREEZE_WHILE_MIGRATING = """
import os, signal, sys
from sqlalchemy import Engine, event
from queuety_celery import Queuety

@event.listens_for(Engine, "after_cursor_execute")
def freeze(connection, cursor, statement, *_):
    if "CREATE TABLE" in statement and "queuety_jobs" in statement:
        os.kill(os.getpid(), signal.SIGSTOP)

Queuety(database_url=sys.argv[1]).migrate()
"""


@step
def work(state):
    return {"done": True}


@contextlib.contextmanager
def connect(url):
    engine = sqlalchemy.create_engine(url.replace("mysql:", "mysql+pymysql:"), poolclass=sqlalchemy.NullPool)
    with engine.begin() as connection:
        yield connection


def describe(connection, tables):
    """What the database itself says of `tables`: types, collations, defaults, keys and indexes."""
    inspector = sqlalchemy.inspect(connection)
    return {
        table: (
            [{**column, "type": repr(column["type"])} for column in inspector.get_columns(table)],
            inspector.get_pk_constraint(table),
            sorted(inspector.get_indexes(table), key=lambda index: index["name"]),
            inspector.get_table_options(table),
        )
        for table in tables
    }


@pytest.mark.parametrize("prefix", ["queuety_", "flows_"])
def test_the_migrations_build_exactly_the_tables_in_the_code(make_queuety, empty_database_url, prefix):
    make_queuety(database_url=empty_database_url, table_prefix=prefix).list_workflows()
    metadata = Tables(prefix).metadata

    with connect(empty_database_url) as connection:
        context = MigrationContext.configure(connection, opts={"version_table": f"{prefix}version"})
        assert compare_metadata(context, metadata) == []

        migrated = describe(connection, metadata.tables)
        metadata.drop_all(connection)
        metadata.create_all(connection)
        assert migrated == describe(connection, metadata.tables)


def test_prefixes_keep_installations_in_one_database_apart(make_queuety, empty_database_url):
    blue, green = (make_queuety(database_url=empty_database_url, table_prefix=p) for p in ("blue_", "green_"))
    workflow_id = blue.workflow("w").then(work).dispatch()
    green.run_until_idle()

    assert green.list_workflows() == []
    assert blue.workflow_status(workflow_id).status == "running"
    with connect(empty_database_url) as connection:
        tables = sqlalchemy.inspect(connection).get_table_names()
    assert {table.split("_")[0] for table in tables} == {"blue", "green"}


def test_clients_may_race_to_be_the_first(empty_database_url):
    def dispatch(_):
        with contextlib.closing(Queuety(database_url=empty_database_url)) as queuety:
            return queuety.workflow("w").then(work).dispatch()

    with ThreadPoolExecutor(6) as pool:
        assert len(set(pool.map(dispatch, range(6)))) == 6


@pytest.mark.parametrize("backend", ["mysql"], indirect=True)
def test_a_process_that_freezes_while_creating_the_tables_does_not_shut_out_the_others(
    make_queuety, empty_database_url
):
    with subprocess.Popen([sys.executable, "-c", FREEZE_WHILE_MIGRATING, empty_database_url]) as frozen:
        try:
            assert os.WIFSTOPPED(os.waitpid(frozen.pid, os.WUNTRACED)[1])
            queuety = make_queuety(database_url=empty_database_url)
            workflow_id = queuety.workflow("w").then(work).dispatch()
        finally:
            frozen.kill()

    queuety.run_until_idle()
    assert queuety.result(workflow_id) == {"done": True}
