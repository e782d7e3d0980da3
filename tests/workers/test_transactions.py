"""A caller's commit wakes real workers."""

import subprocess
import sys

import pytest

from tests.engine.test_transactions import open_caller, ship
from tests.support import ledger

SCRIPT = """
import os, sys
from sqlalchemy import create_engine
from queuety_celery import queuety

with create_engine(queuety.settings.database_url.replace("mysql:", "mysql+pymysql:")).begin() as connection:
    flow = queuety.workflow("order").then("tests.engine.test_transactions.ship")
    print(flow.dispatch(connection=connection), flush=True)
"""


@pytest.fixture(scope="module")
def hints_only(make_module_cluster):
    cluster = make_module_cluster(reconcile_seconds=300, lease_seconds=300)
    cluster.start_worker(concurrency=1)
    return cluster


def run_script(cluster, ending=""):
    command = [sys.executable, "-c", SCRIPT + ending]
    return int(subprocess.check_output(command, env=cluster.environment(), cwd=cluster.directory, timeout=60))


@pytest.mark.parametrize("kind", ["connection", "session", "django"])
def test_the_commit_starts_the_workflow_and_others_run_meanwhile(hints_only, kind):
    queuety = hints_only.queuety
    order = queuety.workflow("order").then(ship)
    waiting = queuety.workflow("w").wait_for_signal("go").dispatch()
    with open_caller(kind, hints_only.settings["database_url"]) as caller, caller.begin():
        with caller.savepoint():
            workflow_id = order.dispatch(connection=caller.connection)
        queuety.signal(waiting, "go", connection=caller.connection)
        assert hints_only.results([order.dispatch()]) == [{"shipped": True}]
        assert ledger.count(workflow_id=workflow_id) == 0

    assert hints_only.results([workflow_id, waiting], timeout=10) == [{"shipped": True}, {"go": {}}]


def test_a_script_that_exits_at_once_still_sends_its_hint(hints_only):
    assert hints_only.results([run_script(hints_only)], timeout=10) == [{"shipped": True}]


def test_death_just_after_the_commit_loses_nothing(cluster):
    cluster.start_worker(concurrency=1, wait=False)
    assert cluster.results([run_script(cluster, "os._exit(0)")]) == [{"shipped": True}]
