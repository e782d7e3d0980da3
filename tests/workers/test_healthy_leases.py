"""A healthy attempt keeps its lease, and a stopped one loses it."""

import ctypes
import os
import signal
import time

import pytest

from queuety_celery import current_step, step
from tests.support import ledger
from tests.support.history import events
from tests.support.proxy import DatabaseProxy
from tests.support.waiting import wait_until


class RefusingProxy(DatabaseProxy):
    """While `refusing` is set, it hangs up on new connections, and the open ones go on."""

    refusing = False

    def _serve(self, client):
        if self.refusing:
            client.close()
        else:
            super()._serve(client)


@step(backoff=0)
def long_step(state):
    ledger.record()
    ledger.gate()
    return {"attempt": current_step().attempt}


@step(backoff=0)
def hold_the_gil(state):
    ledger.record()
    left = state["seconds"] if current_step().attempt == 1 else 0
    while left:  # PyDLL keeps the GIL during a call. A signal ends the sleep early.
        left = ctypes.PyDLL(None).sleep(left)
    return {"attempt": current_step().attempt}


@step(backoff=0)
def stop_the_first_time(state):
    ledger.record()
    if current_step().attempt == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
    return {"attempt": current_step().attempt}


@pytest.fixture(scope="module")
def proxy(mysql):
    with RefusingProxy(mysql.port) as proxy:
        yield proxy


@pytest.fixture(scope="module")
def shared(make_module_cluster, proxy):
    """A prefork worker, and one with threads on a queue of that name. Only they go through the proxy."""
    cluster = make_module_cluster()
    url = proxy.url(cluster.database)
    threads = cluster.start_worker(pool="threads", queues=["threads"], database_url=url, wait=False)
    cluster.start_worker(database_url=url)
    threads.wait_until_ready(lambda: " ready." in threads.log)
    return cluster


# This comes first, so that the workers have never had a lease to renew.
def test_a_long_step_runs_once_while_the_database_refuses_new_connections(shared, proxy):
    queuety = shared.queuety
    builder = queuety.workflow("w").then(long_step)
    ids = [builder.dispatch(), builder.on_queue("threads").dispatch()]
    ledger.wait_for("long_step", times=2)

    proxy.refusing = True
    try:
        expiry = time.monotonic() + shared.settings["lease_seconds"] + 1
        wait_until(
            lambda: time.monotonic() - queuety.health().reconciler_age > expiry,
            "a reconciler pass that would have found the leases expired",
            interval=0.1,
        )
    finally:
        proxy.refusing = False
    ledger.open_gate()

    assert [state["attempt"] for state in shared.results(ids)] == [1, 1]
    assert ledger.count() == 2
    assert not any("lease_lost" in events(shared, each) for each in ids)


def test_a_step_that_holds_the_gil_for_three_leases_runs_once(shared):
    seconds = 3 * shared.settings["lease_seconds"]
    workflow_id = shared.queuety.workflow("w").then(hold_the_gil).dispatch({"seconds": seconds})

    assert shared.results([workflow_id]) == [{"seconds": seconds, "attempt": 1}]
    assert ledger.count() == 1


def test_a_stopped_pool_child_loses_its_job(shared):
    workflow_id = shared.queuety.workflow("w").then(stop_the_first_time).dispatch()
    stopped = ledger.wait_for("stop_the_first_time").pid
    try:
        assert shared.results([workflow_id], timeout=20) == [{"attempt": 2}]
    finally:
        os.kill(stopped, signal.SIGCONT)

    assert "lease_lost" in events(shared, workflow_id)
    assert [entry.pid == stopped for entry in ledger.entries()] == [True, False]
