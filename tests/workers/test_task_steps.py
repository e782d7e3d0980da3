"""Celery tasks as steps, on a real prefork worker."""

import os
import signal
import time

import pytest
from celery import Task, shared_task
from celery.exceptions import SoftTimeLimitExceeded

from queuety_celery import WorkflowFailed, current_step
from tests.support import ledger


class Wrapped(Task):
    def __call__(self, *args, **kwargs):
        ledger.record("wrapper")
        return super().__call__(*args, **kwargs)


@shared_task(bind=True, base=Wrapped, max_retries=1)
def dies_then_retries(self):
    ledger.record("run", request=self.request.id, retries=self.request.retries)
    if current_step().attempt == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    if not self.request.retries:
        raise self.retry(countdown=0.05)
    raise ValueError("no")


@shared_task(soft_time_limit=0.1)
def slow():
    try:
        time.sleep(60)
    except SoftTimeLimitExceeded:
        return "tidied"


def test_a_death_is_survived_and_spends_none_of_the_tasks_own_retries(module_cluster):
    workflow_id = module_cluster.queuety.workflow("order").then(f"{__name__}.dies_then_retries").dispatch()
    with pytest.raises(WorkflowFailed) as failed:
        module_cluster.queuety.result(workflow_id, timeout=60)
    assert failed.value.error.type == "ValueError"
    runs = ledger.entries("run")
    assert [run.retries for run in runs] == [0, 0, 1]
    assert len({run.request for run in runs}) == 1
    assert ledger.count("wrapper") == 3


def test_the_soft_limit_reaches_the_task(module_cluster):
    workflow_id = module_cluster.queuety.workflow("order").then(f"{__name__}.slow").dispatch()
    assert module_cluster.results([workflow_id]) == [{"slow": "tidied"}]
