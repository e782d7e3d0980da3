"""A workflow that passes through everything that might lose its context."""

from queuety_celery import step
from tests.guest.support import wait_for_status

STOPS = ["first", "after_delay", "after_approval", "in_child", "task", "last"]


def define(app, queuety, visit):
    """In a host app: the workflow, which calls `visit(stop)` at each of `STOPS`."""

    def stop(name):
        @step(name=f"journey.{name}")
        def handler(state):
            visit(name)

        return handler, name

    @app.task(name="host.task")
    def task():
        visit("task")

    return (
        queuety.workflow("journey")
        .then(*stop("first"))
        .delay(0.2)
        .then(*stop("after_delay"))
        .wait_for_approval()
        .then(*stop("after_approval"))
        .run_workflow(queuety.workflow("child").then(*stop("in_child")))
        .then(task)
        .then(*stop("last"))
    )


def travel(cluster):
    """In a test: dispatch it in one request, approve it in another, and return the first one's id."""
    workflow_id, request = cluster.web.dispatch_journey()
    wait_for_status(cluster, workflow_id, "waiting_for_signal")
    assert cluster.web.approve(workflow_id) != request
    cluster.results([workflow_id])
    return request
