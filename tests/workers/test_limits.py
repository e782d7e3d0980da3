"""Rate and concurrency limits hold across worker processes."""

import time
from itertools import pairwise

from queuety_celery import current_step, step
from tests.support import ledger
from tests.support.waiting import wait_until


@step(rate_limit="20/s", limit_by="tenant", max_attempts=1)
def call_api(state):
    ledger.record(state["tenant"])


@step(concurrency_limit=1)
def exclusive(state):
    ledger.record("in")
    if state.get("stuck") and current_step().attempt == 1:
        ledger.gate()
    time.sleep(0.01)  # Long enough for an overlap to show.
    ledger.record("out")


def busiest_second(label):
    times = [entry.time for entry in ledger.entries(label)]
    return max(sum(start <= other < start + 1 for other in times) for start in times)


def test_a_tenant_keeps_to_its_rate_and_its_backlog_delays_no_other(make_cluster):
    cluster = make_cluster(lease_seconds=10)
    cluster.start_worker(concurrency=4)
    workflow = cluster.queuety.workflow("w").then(call_api)
    workflow.dispatch_many([{"tenant": "busy"}] * 2_100)
    unseen = "SELECT COUNT(*) FROM queuety_jobs WHERE reason IS NULL"
    wait_until(lambda: not cluster.sql(unseen)[0][0], "all to be in line", timeout=120, interval=0.2)

    cluster.results([workflow.dispatch({"tenant": "quiet"})])
    assert cluster.sql("SELECT COUNT(*) FROM queuety_jobs")[0][0] > 1_000, "it waited for the busy tenant"

    ledger.wait_for("busy", ledger.count("busy") + 21)
    assert busiest_second("busy") <= 20
    assert len({entry.pid for entry in ledger.entries("busy")}) > 1


def test_a_limit_of_one_never_overlaps_and_outlives_its_holder(cluster):
    doomed = cluster.start_worker(pool="solo")
    workflow = cluster.queuety.workflow("w").then(exclusive)
    ids = [workflow.dispatch({"stuck": True})]
    ledger.wait_for("in")
    cluster.start_worker(concurrency=4)
    ids += workflow.dispatch_many([{}] * 20)
    wait_until(lambda: all(cluster.queuety.workflow_status(id).wait_type == "limit" for id in ids[1:]))
    assert ledger.labels() == ["in"]

    doomed.kill()
    cluster.results(ids)

    entries = ledger.entries()[1:]
    assert [entry.label for entry in entries] == ["in", "out"] * 21
    assert all(a.workflow_id == b.workflow_id for a, b in pairwise(entries) if a.label == "in")


def test_an_admission_whose_reply_is_lost_counts_once(cluster):
    proxy = cluster.start_proxy()
    queuety = cluster.queuety
    workflow_id = queuety.workflow("w").then(call_api, rate_limit="1/h").dispatch({"tenant": "a"})
    proxy.lose_next_commit_reply(containing=b"arrivals = ")

    queuety.run_until_idle()

    assert (proxy.faults_fired, queuety.workflow_status(workflow_id).status) == (1, "completed")
