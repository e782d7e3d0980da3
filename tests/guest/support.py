"""Starting a host app, putting it behind a backlog, and waiting for it to finish."""

import contextlib
import sys
import time
import xmlrpc.client

from celery import Celery

from queuety_celery import Priority, step
from tests.support import ledger
from tests.support.processes import Process
from tests.support.servers import HOST, free_port
from tests.support.waiting import wait_until

# These tests count attempts, so a busy machine must never pass for a dead worker.
PATIENT = {"imports": (), "lease_seconds": 30}
LATE_SECONDS = 0.15  # More than the default `burst_seconds`.


@step
def idle(state):
    pass


def make_app(name, **options):
    """In a host app's module: a Celery app with the cluster's configuration, and the task `hold`."""
    app = Celery(name, **options)
    app.config_from_envvar("CELERY_CONFIG_MODULE")

    @app.task(name="host.hold", shared=False)
    def hold(gate):
        ledger.note(gate)
        ledger.gate(gate)

    return app


def start_worker(cluster, app, *arguments, **options):
    """A prefork worker of one process, on a module of `tests.guest.apps`."""
    return cluster.start_worker(*arguments, app=f"tests.guest.apps.{app}", concurrency=1, **options)


def wait_until_ready(worker):
    worker.wait_until_ready(lambda: " ready." in worker.log)


def start_worker_and_web(cluster, app):
    """Start a worker, and a second process of the same app whose functions `cluster.web` calls."""
    cluster.worker = start_worker(cluster, app, wait=False)
    port = free_port()
    command = [sys.executable, "-m", "tests.guest.apps.web", app, port]
    web = cluster.adopt(Process(command, cluster.directory / "web.log", env=cluster.environment()))
    web.wait_until_ready(lambda: "Serving" in web.log)
    cluster.web = xmlrpc.client.ServerProxy(f"http://{HOST}:{port}", allow_none=True)
    wait_until_ready(cluster.worker)
    return cluster


@contextlib.contextmanager
def backlog(cluster, queue=None):
    """Keep the worker's one process busy until all that the block dispatches is late."""
    gate = f"hold-{time.monotonic_ns()}"
    cluster.app.send_task("host.hold", [gate], queue=queue, headers={"tenant": "the holder's"})
    ledger.wait_for(gate)
    began = time.monotonic()
    yield
    age = time.monotonic() - began + LATE_SECONDS
    wait_until(
        lambda: any(each.oldest_seconds > age for each in cluster.queuety.health().backlogs),
        "the jobs to be late",
    )
    ledger.open_gate(gate)


def settle(cluster, workflow_ids):
    """Wait until the workflows and their cleanups have ended, and return their statuses."""

    def settled(workflow_id):
        status = cluster.queuety.workflow_status(workflow_id)
        return status if status.settled else None

    return [wait_until(lambda each=each: settled(each), f"workflow {each} to end") for each in workflow_ids]


def drain(cluster):
    """Wait until the worker's one process has done all that is due, by queueing behind it."""
    last = cluster.queuety.workflow("drain").then(idle).with_priority(Priority.LOW)
    cluster.results([last.dispatch()])


def wait_for_status(cluster, workflow_id, status):
    wait_until(lambda: cluster.queuety.workflow_status(workflow_id).status == status, status)
