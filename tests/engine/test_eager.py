"""With `task_always_eager`, the caller's process does the work."""

import pytest
from celery import Celery

from queuety_celery import DatabaseUnavailable, WorkflowFailed, step
from tests.support import ledger
from tests.support.servers import free_port


@step(backoff=0.01)
def count(state):
    ledger.record()
    return {"n": state["n"] + 1}


@pytest.fixture
def app():
    with Celery(set_as_current=False, broker="memory://") as app:
        app.conf.update(task_always_eager=True, task_eager_propagates=True)
        yield app


@pytest.fixture
def queuety(make_queuety, app):
    return make_queuety(app)


def test_each_call_runs_the_workflow_as_far_as_it_can_go(queuety):
    workflow_id = queuety.workflow("w").then(count).wait_for_approval().then(count).dispatch({"n": 0})
    assert queuety.workflow_status(workflow_id).state == {"n": 1}
    queuety.approve_workflow(workflow_id)
    assert queuety.workflow_status(workflow_id).status == "completed"


def test_result_sits_out_delays_and_retries(queuety):
    flow = queuety.workflow("w").delay(0.05).then(count)
    assert queuety.result(flow.dispatch({"n": 0}), timeout=30) == {"n": 1}
    with pytest.raises(WorkflowFailed, match="KeyError"):
        queuety.result(flow.dispatch(), timeout=30)
    assert ledger.count() == 1 + 3


def test_a_transactions_workflow_runs_after_its_commit(queuety, sql_engine):
    with sql_engine.begin() as connection:
        workflow_id = queuety.workflow("w").then(count).dispatch({"n": 0}, connection=connection)
        assert ledger.count() == 0
    ledger.wait_for("count")
    assert queuety.result(workflow_id, timeout=30) == {"n": 1}


def test_the_dispatch_task_runs_the_workflow(queuety, app):
    queuety.register(queuety.workflow("w").then(count))
    workflow_id = app.tasks["queuety.dispatch"].delay("w", {"n": 0}).get()
    assert queuety.workflow_status(workflow_id).state == {"n": 1}


@pytest.mark.parametrize("backend", ["sqlite"], indirect=True)
def test_an_eager_task_tells_its_caller_that_the_database_is_away(make_queuety, app):
    make_queuety(app, database_url=f"mysql://root@127.0.0.1:{free_port()}/flows")
    with pytest.raises(DatabaseUnavailable):
        app.tasks["queuety.signal"].delay(1, "go")
