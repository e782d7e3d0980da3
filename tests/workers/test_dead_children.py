"""The death of a pool child: what it costs the jobs that were claimed with its own, and how soon they run."""

import functools
import os
import signal
from pathlib import Path

import pytest
import sqlalchemy

from queuety_celery import current_step, step
from tests.support import ledger
from tests.support.waiting import wait_until

NUMBERS = range(200)
WARM_UP = 80  # A worker shares a claim only among handlers that it has seen to be quick.


@functools.cache
def own_connection():
    url = os.environ["QUEUETY_DATABASE_URL"].replace("mysql:", "mysql+pymysql:")
    return sqlalchemy.create_engine(url, isolation_level="AUTOCOMMIT").connect()


def jobs_claimed():
    """The cluster has one pool child, so all leased jobs are in this one's set."""
    leased = "SELECT COUNT(*) FROM queuety_jobs WHERE phase = 'leased'"
    return own_connection().exec_driver_sql(leased).scalar()


def work(state, number):
    """The first job to find itself in a set kills its process."""
    own_connection()
    ledger.record("run", number=number)
    killer, failed = Path(state["folder"], "killer"), Path(state["folder"], f"failed {number}")
    if not killer.exists():
        if number >= WARM_UP and number % 5 == 0 and jobs_claimed() > 3:
            killer.write_text(str(number))
            die(number)
    elif killer.read_text() == str(number):
        if state["kills_always"]:
            die(number)
    elif state["others_fail_once"] and not failed.exists():
        failed.touch()
        raise ConnectionError("Try again")
    return {"number": number}


def die(number):
    ledger.record("death", number=number)
    os.kill(os.getpid(), signal.SIGKILL)


@step(max_attempts=2, backoff=0)
def work_on_item(state, item):
    return work(state, item)


@step(max_attempts=2, backoff=0)
def work_on_state(state):
    return work(state, state["number"])


@step(backoff=0)
def wait_to_be_killed(state):
    ledger.record()
    if current_step().attempt == 1:
        ledger.gate()
    return {"attempt": current_step().attempt}


def errors_of_items(queuety, payload):
    builder = queuety.workflow("w").for_each("items", work_on_item, "out", mode="all_settled")
    outcome = queuety.result(builder.dispatch({**payload, "items": list(NUMBERS)}), timeout=60)["out"]
    return {entry["item"]: entry["error"].partition(":")[0] for entry in outcome["failures"]}


def errors_of_workflows(queuety, payload):
    builder = queuety.workflow("w").then(work_on_state)
    ids = builder.dispatch_many([{**payload, "number": number} for number in NUMBERS])
    wait_until(lambda: not queuety.list_workflows(status="running", limit=1), "all to end", timeout=60)
    failed = [each for each in queuety.list_workflows(status="failed") if each.workflow_id in ids]
    return {ids.index(each.workflow_id): each.error.type for each in failed}


@pytest.fixture(scope="module")
def one_child(make_module_cluster):
    cluster = make_module_cluster()
    cluster.start_worker(concurrency=1)
    return cluster


@pytest.fixture(params=[errors_of_items, errors_of_workflows], ids=["items", "workflows"])
def run_all(request, one_child, tmp_path):
    """Run a job for each number. Returns the killer's number, and the type of each final error by number."""

    def run_all(*, kills_always=False, others_fail_once=False):
        payload = {"kills_always": kills_always, "others_fail_once": others_fail_once}
        errors = request.param(one_child.queuety, {**payload, "folder": str(tmp_path)})
        assert ledger.count("death"), "The worker never claimed several jobs at once"
        assert {entry.number for entry in ledger.entries("run")} == set(NUMBERS)
        return ledger.entries("death")[0].number, errors

    return run_all


def test_jobs_that_shared_a_set_with_a_death_can_still_afford_an_error(run_all):
    _, errors = run_all(others_fail_once=True)

    assert errors == {}


def test_a_job_that_always_kills_its_process_fails_alone_and_costs_no_other_an_attempt(run_all):
    killer, errors = run_all(kills_always=True)

    assert errors == {killer: "WorkerLost"}
    assert {entry.attempt for entry in ledger.entries("run") if entry.number != killer} == {1}
    assert ledger.count("death") in (2, 3)  # Its two attempts, and perhaps a free death in the set.


@pytest.fixture(scope="module")
def default_periods(make_module_cluster):
    cluster = make_module_cluster(lease_seconds=30, reconcile_seconds=5)
    cluster.start_worker(concurrency=1)
    return cluster


@pytest.mark.parametrize("options", [{}, {"concurrency_limit": 1}], ids=["plain", "concurrency_limit"])
def test_a_killed_childs_step_restarts_long_before_its_lease_would_expire(default_periods, options):
    queuety = default_periods.queuety
    workflow_id = queuety.workflow("w").then(wait_to_be_killed, **options).dispatch()
    os.kill(ledger.wait_for("wait_to_be_killed", workflow_id=workflow_id).pid, signal.SIGKILL)

    ledger.wait_for("wait_to_be_killed", times=2, workflow_id=workflow_id, timeout=5)
    assert queuety.result(workflow_id, timeout=30) == {"attempt": 2}
