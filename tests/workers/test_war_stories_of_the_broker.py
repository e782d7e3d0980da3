"""Long waits and long queues: the broker neither repeats work, nor fills up, nor is missed when emptied."""

import os
import time
from collections import defaultdict

from queuety_celery import step
from tests.support import ledger
from tests.support.backlog import OWN_HINTS, hints_by_workflow
from tests.support.waiting import wait_until

VISIBILITY_SECONDS = 0.2
LONG_SECONDS = 15 * VISIBILITY_SECONDS
JOBS = 20_000


@step
def quick(state):
    ledger.record()


@step
def long_running(state):
    ledger.record()
    time.sleep(LONG_SECONDS)


@step
def slow_while_the_file_exists(state):
    if os.path.exists(state["file"]):
        time.sleep(0.15)


def test_a_delay_and_a_step_far_longer_than_the_visibility_timeout_run_once(make_cluster):
    options = {"visibility_timeout": VISIBILITY_SECONDS}
    cluster = make_cluster(celery={"broker_transport_options": options, "task_acks_late": True})
    cluster.start_worker(concurrency=3)
    queuety, began = cluster.queuety, time.time()
    delayed = queuety.workflow("w").delay(LONG_SECONDS).then(quick).dispatch()
    running = queuety.workflow("w").then(long_running).then(quick).dispatch()

    with cluster.app.connection_for_read() as connection:

        def redeliver_until_both_are_done():
            # A worker does this only every 100 s or so.
            connection.default_channel.qos.restore_visible(interval=1)
            return ledger.count("quick") >= 2

        wait_until(redeliver_until_both_are_done)

    cluster.results([delayed, running])
    assert (ledger.labels(delayed), ledger.labels(running)) == (["quick"], ["long_running", "quick"])
    assert ledger.entries("quick", delayed)[0].time - began >= LONG_SECONDS


def test_20000_jobs_behind_a_slow_worker_do_not_flood_the_broker_and_outlive_its_emptying(cluster, tmp_path):
    (slow := tmp_path / "slow").touch()
    builder = cluster.queuety.workflow("w").then(slow_while_the_file_exists)
    workflow_ids = builder.dispatch_many([{"file": str(slow)}] * JOBS)
    assert hints_by_workflow(cluster) == dict.fromkeys([*workflow_ids[:OWN_HINTS], None], 1)
    cluster.start_worker("--loglevel=WARNING", pool="solo", wait=False)

    def last_pass():
        return tuple(cluster.sql("SELECT ran_at FROM queuety_reconciler"))

    def jobs_left():
        return cluster.sql("SELECT COUNT(*) FROM queuety_jobs")[0][0]

    for _ in range(10):
        seen = last_pass()
        wait_until(lambda seen=seen: last_pass() != seen, "a pass")
        hints, left = hints_by_workflow(cluster), jobs_left()
        assert left > JOBS * 0.9
        assert hints.pop(None, 0) <= JOBS - left + 2  # A slow job may leave one backlog hint behind it.
        assert 0 < len(hints) < JOBS * 0.1
        assert max(hints.values()) <= 2

    cluster.redis.flushall()
    slow.unlink()
    passes_by_jobs_left = defaultdict(set)

    def a_tenth_is_done():  # Several rounds of re-sending. The rest would only take longer.
        left = jobs_left()
        passes_by_jobs_left[left].add(last_pass())
        assert len(passes_by_jobs_left[left]) - 1 <= 3, f"The worker is idle, with {left} jobs left"
        return left <= JOBS * 0.9

    wait_until(a_tenth_is_done, timeout=90, interval=0.1)
    unfinished = "SELECT id FROM queuety_workflows WHERE status != 'completed'"
    assert cluster.sql(f"{unfinished} AND id NOT IN (SELECT workflow_id FROM queuety_jobs)") == []
