"""Workers that die, freeze or take their time."""

import os
import re
import signal
import time

import pytest

from queuety_celery import WorkflowFailed, current_step, step
from tests.support import ledger
from tests.support.waiting import wait_until


@step
def one(state):
    ledger.record()
    return {"one": state["start"] + 1}


@step
def two(state):
    attempt = current_step().attempt
    ledger.record()
    ledger.gate(f"attempt {attempt}")
    ledger.record("two returns")
    return {"two": state["one"] + 1, f"attempt {attempt}": True}


@step
def three(state):
    ledger.record()
    return {"three": state["two"] + 1}


@step
def outlast_the_lease(state):
    ledger.record()
    time.sleep(state["seconds"])
    return {"slept": True}


@step(max_attempts=2, backoff=0)
def crash(state):
    ledger.record()
    os.kill(os.getpid(), signal.SIGKILL)


FINISHED_BY_SECOND_ATTEMPT = {"start": 0, "one": 1, "two": 2, "attempt 2": True, "three": 3}


def dispatch_and_reach_step_two(cluster):
    report = cluster.queuety.workflow("report").then(one).then(two, backoff=0).then(three)
    workflow_id = report.dispatch({"start": 0})
    ledger.wait_for("two")
    return workflow_id


def test_a_worker_killed_in_step_two_costs_only_step_two(cluster):
    worker = cluster.start_worker()
    workflow_id = dispatch_and_reach_step_two(cluster)

    worker.kill()
    ledger.open_gate("attempt 2")
    cluster.start_worker()

    assert cluster.queuety.result(workflow_id, timeout=30) == FINISHED_BY_SECOND_ATTEMPT
    assert ledger.labels() == ["one", "two", "two", "two returns", "three"]
    assert len({entry.key for entry in ledger.entries("two")}) == 1


def test_a_step_three_times_longer_than_its_lease_runs_once(module_cluster):
    seconds = 3 * module_cluster.settings["lease_seconds"]
    workflow_id = module_cluster.queuety.workflow("w").then(outlast_the_lease).dispatch({"seconds": seconds})

    assert module_cluster.queuety.result(workflow_id, timeout=30) == {"seconds": seconds, "slept": True}
    assert ledger.count() == 1


def test_a_step_that_kills_its_process_runs_out_of_attempts(module_cluster):
    workflow_id = module_cluster.queuety.workflow("w").then(crash).dispatch()

    with pytest.raises(WorkflowFailed, match=r"lease|worker"):
        module_cluster.queuety.result(workflow_id, timeout=30)
    assert [entry.attempt for entry in ledger.entries()] == [1, 2]
    [worker] = module_cluster.processes
    wait_until(lambda: re.search(r"Task w\.crash\[\S+\] raised .*WorkerLost", worker.log), "a failed task")


def test_a_worker_frozen_past_its_lease_commits_nothing_when_thawed(cluster):
    frozen = cluster.start_worker()
    workflow_id = dispatch_and_reach_step_two(cluster)
    frozen.freeze()
    cluster.start_worker()
    ledger.wait_for("two", times=2)

    # The job is still open, under the second worker's lease: only the token stands in the way.
    ledger.open_gate("attempt 1")
    frozen.thaw()
    ledger.wait_for("two returns")
    wait_until(lambda: "the lease was lost" in frozen.log, "the thawed worker to try its commit")
    status = cluster.queuety.workflow_status(workflow_id)
    assert (status.current_step_name, status.state) == ("two", {"start": 0, "one": 1})

    ledger.open_gate("attempt 2")
    assert cluster.queuety.result(workflow_id, timeout=30) == FINISHED_BY_SECOND_ATTEMPT
    assert (ledger.count("two"), ledger.count("three")) == (2, 1)
