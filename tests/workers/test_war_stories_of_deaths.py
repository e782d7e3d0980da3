"""Processes that die or restart at the worst moment: nothing is lost, and nothing is done twice."""

import os
import signal
import sys
from contextlib import contextmanager

from queuety_celery import current_step, step
from tests.support import ledger
from tests.support.backlog import OWN_HINTS, hints_by_workflow, reserved_messages
from tests.support.processes import Process
from tests.support.waiting import wait_until

CHILDREN = 5_000
PUBLISHER = f"""
from queuety_celery import queuety
queuety.workflow("child").then("anything").dispatch_many([{{}}] * {CHILDREN})
"""


@step
def quick(state):
    ledger.record()


@step
def held(state):
    ledger.record()
    if current_step().attempt == 1:
        ledger.gate()


@step
def branch(state):
    ledger.record("branch")
    running = current_step()
    if (running.index, running.attempt) == (13, 1):
        os.kill(os.getpid(), signal.SIGKILL)  # As the kernel does when memory runs out.
    return {f"branch_{running.index}": running.attempt}


@step(backoff=2)
def declined(state):
    ledger.record()
    raise ConnectionError("try later")


@contextmanager
def stalled_at(cluster, workflow_id):
    """Stall the next transaction that writes this workflow's history. Yields a wait for that moment."""
    lock = f"'{cluster.database}.stall'"
    cluster.sql(f"""
        CREATE TRIGGER stall BEFORE INSERT ON queuety_history FOR EACH ROW
        IF NEW.workflow_id = {workflow_id} THEN SET @_ = GET_LOCK({lock}, 60) + RELEASE_LOCK({lock}); END IF
    """)
    stalled = "SELECT 1 FROM information_schema.processlist WHERE state = 'User lock' AND db = DATABASE()"
    with cluster.mysql.connect() as holder:
        holder.query(f"DO GET_LOCK({lock}, 0)")
        yield lambda: wait_until(lambda: cluster.sql(stalled), "a transaction to stall")


def count_children(cluster, isolation="READ COMMITTED"):
    with cluster.mysql.connect(cluster.database) as connection, connection.cursor() as cursor:
        cursor.execute(f"SET SESSION TRANSACTION ISOLATION LEVEL {isolation}")
        cursor.execute("SELECT COUNT(*) FROM queuety_workflows WHERE name = 'child'")
        return cursor.fetchone()[0]


def kill_halfway_through_the_children(cluster, start_publisher):
    with stalled_at(cluster, CHILDREN // 2) as wait_for_the_stall:
        publisher = start_publisher()
        wait_for_the_stall()
        assert CHILDREN * 0.4 < count_children(cluster, "READ UNCOMMITTED") < CHILDREN * 0.6
        publisher.kill()
    wait_until(lambda: count_children(cluster, "READ UNCOMMITTED") == 0, "the rollback")


def test_a_child_killed_in_one_of_20_branches_reruns_that_branch_alone_and_joins_once(cluster):
    cluster.start_worker()
    workflow_id = cluster.queuety.workflow("w").parallel([branch] * 20).then(quick).dispatch()

    assert cluster.results([workflow_id]) == [{f"branch_{n}": 2 if n == 13 else 1 for n in range(20)}]
    assert sorted(entry.index for entry in ledger.entries("branch")) == sorted([*range(20), 13])
    assert ledger.labels() == ["branch"] * 21 + ["quick"]


def test_a_worker_killed_halfway_through_starting_5000_children_starts_none_and_then_all(cluster):
    child = cluster.queuety.workflow("child").on_queue("children").then(quick)
    parent = cluster.queuety.workflow("parent").start_workflows("items", child, result_key="ids")
    parent_id = parent.dispatch({"items": list(range(CHILDREN))})

    kill_halfway_through_the_children(cluster, lambda: cluster.start_worker(pool="solo", wait=False))
    assert hints_by_workflow(cluster, "children").keys() <= {parent_id}

    cluster.start_worker(pool="solo")
    [result] = cluster.results([parent_id])
    assert count_children(cluster) == len(set(result["ids"])) == CHILDREN
    waiting = cluster.sql("SELECT workflow_id FROM queuety_jobs WHERE phase IN ('hinted', 'timed')")
    assert sorted(each for (each,) in waiting) == result["ids"]
    hinted = {*result["ids"][:OWN_HINTS], None}
    wait_until(lambda: hints_by_workflow(cluster, "children").keys() >= hinted, "every hint")


def test_a_script_killed_halfway_through_dispatching_5000_starts_none(cluster):
    def start_script():
        command, log = [sys.executable, "-c", PUBLISHER], cluster.directory / "publisher.log"
        return cluster.adopt(Process(command, log, cwd=cluster.directory, env=cluster.environment()))

    cluster.queuety.migrate()
    kill_halfway_through_the_children(cluster, start_script)

    assert cluster.sql("SELECT COUNT(*) FROM queuety_jobs") == [(0,)]
    assert not hints_by_workflow(cluster)


def test_after_a_cancel_in_a_backoff_restarted_workers_start_nothing(cluster):
    queuety, worker = cluster.queuety, cluster.start_worker(pool="solo")
    cancelled, control = (queuety.workflow("w").then(declined).then(quick).dispatch() for _ in range(2))
    wait_until(lambda: queuety.workflow_status(cancelled).wait_type == "retry", "the backoff")
    queuety.cancel_workflow(cancelled)
    ledger.wait_for("declined", workflow_id=control)
    worker.stop()
    cluster.start_worker(pool="solo")

    ledger.wait_for("declined", 2, workflow_id=control)  # Its backoff began later, and is over.
    assert ledger.labels(cancelled) == ["declined"]
    assert queuety.workflow_status(cancelled).status == "cancelled"
    assert cluster.sql("SELECT * FROM queuety_jobs WHERE workflow_id = %s", [cancelled]) == []


def test_the_next_pass_finishes_one_that_a_database_restart_cut_short(make_cluster):
    cluster = make_cluster(own_mysql=True)
    doomed = cluster.start_worker(pool="threads", concurrency=10)
    workflow_ids = [cluster.queuety.workflow("w").then(held).then(quick).dispatch() for _ in range(10)]
    ledger.wait_for("held", 10)
    doomed.kill()

    with stalled_at(cluster, workflow_ids[5]) as wait_for_the_stall:
        survivor = cluster.start_worker(pool="solo")
        wait_for_the_stall()
        assert survivor.log.count("lost its lease") < 10
        cluster.mysql.kill()
    wait_until(lambda: "could not make its pass" in survivor.log, "the pass to be given up")
    cluster.mysql.start()

    cluster.results(workflow_ids)
    assert [ledger.count("quick", each) for each in workflow_ids] == [1] * 10
    assert [entry.attempt for entry in ledger.entries("held", workflow_ids[5])] == [1, 2]


def test_a_draining_worker_and_a_replacement_of_the_same_name_strand_nothing(cluster):
    queuety = cluster.queuety
    draining = cluster.start_worker("--hostname=same@test", concurrency=1)
    running = queuety.workflow("w").then(held).then(quick).dispatch()
    old_pid = ledger.wait_for("held").pid
    queued = [queuety.workflow("w").then(quick).dispatch() for _ in range(10)]
    wait_until(lambda: reserved_messages(cluster) >= 2, "it to reserve some hints")
    draining.terminate()
    wait_until(lambda: "Warm shutdown" in draining.log, "it to begin draining")
    cluster.start_worker("--hostname=same@test", concurrency=1)

    cluster.results(queued)  # Also those whose hints the draining worker has reserved.
    assert draining.running
    ledger.open_gate()
    cluster.results([running])
    wait_until(lambda: not draining.running, "it to exit")

    assert ledger.count("held") == 1
    assert sorted(entry.workflow_id for entry in ledger.entries("quick")) == [running, *queued]
    assert old_pid not in {entry.pid for entry in ledger.entries("quick")}
