"""A job that is passed from worker to worker neither spins nor loses anything by it."""

import os

import pytest
from celery import Celery

from queuety_celery import current_step, step
from tests.support import ledger
from tests.support.waiting import wait_until

BOUNCES = 10


def disputed(state):
    ledger.record("disputed")
    return {"attempt": current_step().attempt, "worker": os.environ["WORKER"]}


if "WORKER" in os.environ:  # Each of the two workers thinks that the step belongs to the other.
    step(name="shop.disputed", queue={"left": "right", "right": "left"}[os.environ["WORKER"]])(disputed)


def test_a_step_whose_queue_is_in_dispute_is_passed_on_once_and_runs_where_it_lands(cluster):
    relay = cluster.start_relay(queues=("celery", "left", "right"))
    left = cluster.start_worker(pool="solo", queues=["celery", "left"], env={"WORKER": "left"}, wait=False)
    cluster.start_worker(pool="solo", queues=["right"], env={"WORKER": "right"})
    left.wait_until_ready(lambda: " ready." in left.log)

    workflow_id = cluster.queuety.workflow("w").then("shop.disputed").dispatch()
    wait_until(lambda: ledger.count() or len(relay.hints) > 20, "the step to run, or to spin")

    assert len(relay.hints) <= 4  # Two, unless the reconciler took a late one for lost.
    assert cluster.results([workflow_id]) == [{"attempt": 1, "worker": "right"}]


@pytest.mark.parametrize("backend", ["mysql"], indirect=True)
def test_bounces_off_workers_that_lack_the_handler_leave_a_lost_connection_free(make_queuety, mysql):
    app = Celery(broker="memory://", set_as_current=False)

    @app.task(name="shop.credit", shared=False)
    def credit():
        connection = current_step().connection
        ledger.record("credit")
        if ledger.count("credit") == 1:
            mysql.execute(f"KILL {connection.exec_driver_sql('SELECT CONNECTION_ID()').scalar()}")
        connection.exec_driver_sql("SELECT 1")
        return {"attempt": current_step().attempt}

    lacking, knowing = make_queuety(reconcile_seconds=0.01), make_queuety(app)
    workflow_id = lacking.workflow("w").then("shop.credit", max_attempts=1).dispatch()
    postponements = set()

    def bounced_enough():
        lacking.run_until_idle()
        status = lacking.workflow_status(workflow_id)
        assert status.wait_type == "handler"
        postponements.add(status.wait_details["until"])
        return len(postponements) >= BOUNCES

    def ended():
        knowing.run_until_idle()
        return knowing.workflow_status(workflow_id).settled

    wait_until(bounced_enough, f"{BOUNCES} bounces")
    wait_until(ended, "the workflow to end", timeout=10)

    assert knowing.result(workflow_id) == {"attempt": 1}
    assert ledger.count("credit") == 2
