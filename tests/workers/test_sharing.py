"""One `Queuety`, shared by forked processes and by threads, and left idle for a long time."""

import contextlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pymysql
import pytest
from sqlalchemy import text

from queuety_celery import Queuety, current_step, step

# As gunicorn's --preload does: use everything once, then fork while a thread is still using it.
PRELOADED = """
import os, sys, threading

from queuety_celery import Queuety, queuety
from tests.workers.test_sharing import double

local = Queuety(table_prefix="local_")

def serve(first):
    for n in range(first, first + 5):
        workflow_id = queuety.workflow("w").then(double).dispatch({"n": n})
        assert queuety.result(workflow_id, timeout=30) == {"n": 2 * n}

def run_here():
    workflow_id = local.workflow("w").then(double).dispatch({"n": 1})
    local.run_until_idle()
    assert local.result(workflow_id, timeout=30) == {"n": 2}

serve(0)
run_here()
busy = threading.Thread(target=serve, args=[10])
busy.start()
children = []
for first in (100, 200, 300):
    if not (pid := os.fork()):
        serve(first)
        run_here()
        sys.exit()  # With finalisers, which must leave the parent's connections alone.
    children.append(pid)
assert [os.waitpid(pid, 0)[1] for pid in children] == [0, 0, 0]
busy.join()
serve(20)
"""


@step(max_attempts=1)
async def double(state):
    return {"n": 2 * state["n"]}


@step(max_attempts=1)
def query(state):
    return {"one": current_step().connection.scalar(text("SELECT 1"))}


@pytest.fixture(scope="module")
def cluster(make_module_cluster):
    """Its reconciler is too slow to make up for a lost hint."""
    cluster = make_module_cluster(reconcile_seconds=3600, lease_seconds=30)
    cluster.start_worker(concurrency=1)
    return cluster


def test_forked_children_and_their_parent_all_work(cluster):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", PRELOADED]

    done = subprocess.run(command, env=cluster.environment(), capture_output=True, text=True, timeout=60)

    assert (done.returncode, done.stderr) == (0, "")


def test_many_threads_share_it_from_its_first_use(cluster):
    with contextlib.closing(Queuety(cluster.app, **cluster.settings)) as queuety:
        chain = queuety.workflow("threads").then(double)
        with ThreadPoolExecutor(32) as threads:
            results = list(threads.map(lambda n: queuety.result(chain.dispatch({"n": n}), 30), range(64)))

    assert results == [{"n": 2 * n} for n in range(64)]


def test_work_goes_on_after_the_servers_drop_idle_connections(cluster):
    chain = cluster.queuety.workflow("idle").then(query)
    cluster.results([chain.dispatch()])

    sessions = cluster.mysql.execute(
        "SELECT id FROM information_schema.processlist WHERE db = %s", [cluster.database]
    )
    assert len(sessions) >= 3
    for session in sessions:
        with contextlib.suppress(pymysql.OperationalError):  # It has ended by itself.
            cluster.mysql.execute("KILL %s", session)
    with cluster.redis.client() as redis:
        publishers = [client["id"] for client in redis.client_list() if client["cmd"] == "lpush"]
        assert publishers
        for publisher in publishers:
            redis.client_kill_filter(_id=publisher)

    assert cluster.results([chain.dispatch()], timeout=20) == [{"one": 1}]
