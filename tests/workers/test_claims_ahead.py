"""A worker claims quick first steps of many workflows at once. That changes the cost, and no outcome."""

import inspect
import os
import signal
from pathlib import Path

import pytest

import queuety_celery
from queuety_celery import WorkflowCancelled, step
from queuety_celery.worker.runner import Runner
from tests.support import ledger
from tests.support.waiting import wait_until

COUNT = 200


def claimed_ahead():
    """Their workflows' ids. Nothing public shows them, and without them these tests would prove nothing."""
    frame = inspect.currentframe()
    while frame.f_code is not Runner.run.__code__:
        frame = frame.f_back
    return [claim.job.workflow_id for claim in frame.f_locals["lineup"]._ahead]


@step
def charge(state):
    ahead = claimed_ahead()
    ledger.record("charge", ahead=ahead)
    if ahead and "oddity" in state and not (chosen := Path(state["chosen"])).exists():
        chosen.touch()
        ledger.record("odd", ahead=ahead)
        ODDITIES[state["oddity"]](ahead)
    return {"size": len(state.get("text", ""))}


@step
def ship(state):
    ledger.record("ship")


ODDITIES = {
    "block": lambda ahead: ledger.gate(),
    "die": lambda ahead: os.kill(os.getpid(), signal.SIGKILL),
    "freeze": lambda ahead: os.killpg(0, signal.SIGSTOP),
    "cancel": lambda ahead: queuety_celery.queuety.cancel_workflow(ahead[-1]),
    "pause": lambda ahead: queuety_celery.queuety.pause_workflow(ahead[-1]),
}


@pytest.fixture
def start(cluster, tmp_path):
    """Dispatch many, and start one process. Returns the ids, the worker, and the odd step's entry."""

    def start(oddity, pool="solo"):
        builder = cluster.queuety.workflow("order").then(charge).then(ship)
        ids = builder.dispatch_many([{"oddity": oddity, "chosen": str(tmp_path / "chosen")}] * COUNT)
        worker = cluster.start_worker(pool=pool, concurrency=1, wait=False)
        return ids, worker, ledger.wait_for("odd")

    return start


def runs(label):
    return sorted(entry.workflow_id for entry in ledger.entries(label))


def test_a_step_that_blocks_holds_up_no_other_and_costs_none_an_attempt(cluster, start):
    ids, _, odd = start("block")
    cluster.start_worker(pool="solo")
    cluster.results(odd.ahead)
    ledger.open_gate()

    cluster.results(ids)
    assert runs("charge") == runs("ship") == ids
    assert {entry.attempt for entry in ledger.entries()} == {1}


def test_after_a_death_only_the_running_step_runs_twice(cluster, start):
    ids, _, odd = start("die", pool="prefork")

    cluster.results(ids)
    assert runs("charge") == sorted([*ids, odd.workflow_id])
    assert runs("ship") == ids
    second_attempts = [entry.workflow_id for entry in ledger.entries("charge") if entry.attempt == 2]
    assert sorted(second_attempts) == sorted([odd.workflow_id, *odd.ahead])


def test_a_worker_that_thaws_starts_none_of_the_jobs_that_it_has_lost(cluster, start):
    ids, frozen, odd = start("freeze")
    other = cluster.start_worker(pool="solo")
    cluster.results([odd.workflow_id, *odd.ahead])
    frozen.thaw()
    cluster.results(ids)
    frozen.stop()

    assert runs("charge") == sorted([*ids, odd.workflow_id])
    assert {entry.pid for entry in ledger.entries() if entry.workflow_id in odd.ahead} == {other.pid}


def test_a_workflow_that_is_cancelled_after_its_claim_gets_no_further(cluster, start):
    ids, _, odd = start("cancel")
    others = [each for each in ids if each != odd.ahead[-1]]

    cluster.results(others)
    with pytest.raises(WorkflowCancelled):
        cluster.results([odd.ahead[-1]])
    wait_until(lambda: not cluster.sql("SELECT 1 FROM queuety_jobs"), "the last job to end")
    assert runs("ship") == others


def test_a_workflow_that_is_paused_after_its_claim_goes_on_at_the_resume(cluster, start):
    ids, _, odd = start("pause")
    others = [each for each in ids if each != odd.ahead[-1]]

    cluster.results(others)
    assert runs("ship") == others
    cluster.queuety.resume_workflow(odd.ahead[-1])
    cluster.results(ids)
    assert runs("charge") == runs("ship") == ids


def test_a_step_with_one_attempt_is_never_claimed_ahead_even_among_its_namesakes(cluster):
    order = cluster.queuety.workflow("order")
    usual, once = order.then(charge), order.then(charge, max_attempts=1)
    ids = {builder: builder.dispatch_many([{}] * COUNT) for builder in (usual, once)}
    cluster.redis.flushall()
    for first in range(0, COUNT, 20):
        mixed = [each for builder in (usual, once) for each in ids[builder][first : first + 20]]
        cluster.app.send_task("queuety.run", [[each, -1, 0] for each in mixed])
    cluster.sql("CREATE TABLE claims (workflow_id BIGINT, attempts INT)")
    cluster.sql(
        "CREATE TRIGGER note_claim AFTER UPDATE ON queuety_jobs FOR EACH ROW "
        "INSERT INTO claims SELECT NEW.workflow_id, NEW.attempts FROM DUAL WHERE NEW.attempts > OLD.attempts"
    )
    cluster.start_worker(pool="solo")

    cluster.results([*ids[usual], *ids[once]])
    claimed = [each for (each,) in cluster.sql("SELECT workflow_id FROM claims ORDER BY workflow_id")]
    assert [each for each in claimed if each in ids[once]] == ids[once]  # None was claimed and handed back.
    ahead = {each for entry in ledger.entries() for each in entry.ahead}
    assert ahead
    assert ahead <= set(ids[usual])
    assert runs("charge") == [*ids[usual], *ids[once]]
    assert {entry.attempt for entry in ledger.entries()} == {1}


def test_a_locked_job_holds_up_none_that_is_ahead_of_it(cluster):
    ids = cluster.queuety.workflow("order").then(charge).dispatch_many([{}] * COUNT)
    with cluster.mysql.connect(cluster.database, autocommit=False) as frozen:
        frozen.cursor().execute(
            "SELECT 1 FROM queuety_jobs WHERE workflow_id = %s AND slot = -1 FOR UPDATE", ids[-1:]
        )
        cluster.start_worker(pool="threads")
        waiting = "SELECT trx_query FROM information_schema.innodb_trx WHERE trx_state = 'LOCK WAIT'"
        # The server refreshes that table only when it has not been read for 0.1 s.
        statements = wait_until(lambda: cluster.sql(waiting), "a claim of the locked job", interval=0.15)
        assert all(f"workflow_id = {ids[-1]} " in statement for (statement,) in statements)
        cluster.results(ids[-40:-1])

    cluster.results(ids)
    assert runs("charge") == ids


def test_a_locked_workflow_does_not_keep_the_others_from_being_handed_back(cluster, start):
    cluster.settings["burst_seconds"] = 0.25  # The lock must come before the watchdog.
    ids, _, odd = start("block")
    with cluster.mysql.connect(cluster.database, autocommit=False) as frozen:
        frozen.cursor().execute("SELECT 1 FROM queuety_workflows WHERE id = %s FOR UPDATE", odd.ahead[:1])
        cluster.start_worker(pool="threads")
        cluster.results(odd.ahead[1:])
    ledger.open_gate()

    cluster.results(ids)
    assert {entry.attempt for entry in ledger.entries()} == {1}


def test_a_large_state_among_small_ones_arrives_whole(cluster):
    sizes = [70_000 if n % 5 == 4 else n for n in range(COUNT)]
    ids = cluster.queuety.workflow("order").then(charge).dispatch_many([{"text": '"' * n} for n in sizes])
    cluster.start_worker(pool="solo")

    assert [(len(state["text"]), state["size"]) for state in cluster.results(ids)] == [(n, n) for n in sizes]
    assert {each for entry in ledger.entries() for each in entry.ahead} & set(ids[4::5])


@pytest.mark.parametrize("landing_delay", [0, 0.1])
def test_a_claim_whose_reply_is_lost_is_found_again(cluster, landing_delay):
    proxy = cluster.start_proxy()
    proxy.landing_delay = landing_delay
    ids = cluster.queuety.workflow("order").then(charge).dispatch_many([{}] * COUNT)
    proxy.lose_next_commit_reply(containing=b"- workflow_id")
    cluster.start_worker(pool="solo")

    cluster.results(ids)
    assert proxy.faults_fired == 1
    assert runs("charge") == ids
    assert {entry.attempt for entry in ledger.entries()} == {1}
