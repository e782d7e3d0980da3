"""What a real worker's reconciler does for operators: retention, and a line for each loss."""

from contextlib import closing

from queuety_celery import Queuety, step
from tests.support import history, ledger
from tests.support.waiting import wait_until


@step
def held(state):
    ledger.record()
    ledger.gate()


def test_retention_purges_what_has_finished_and_nothing_else(make_cluster):
    cluster = make_cluster(retention_days=1 / 86_400)
    cluster.start_worker()
    queuety = cluster.queuety
    waits = queuety.workflow("w").wait_for_signal("go")
    waiting, finishing = waits.dispatch_many([{}, {}])
    queuety.signal(finishing, "go")

    wait_until(lambda: [each.workflow_id for each in queuety.list_workflows()] == [waiting], "the purge")

    wait_until(lambda: not cluster.sql("SELECT 1 FROM queuety_history WHERE workflow_id = %s", [finishing]))
    assert queuety.health().reconciler_age < 30


def test_a_lost_hint_and_a_lost_lease_each_log_one_line(cluster):
    with closing(Queuety(database_url=cluster.queuety.settings.database_url)) as sends_no_hints:
        workflow_id = sends_no_hints.workflow("order\n\x1b[2J").then(held).dispatch()
    first = cluster.start_worker()
    ledger.wait_for("held")
    first.kill()
    ledger.open_gate()
    second = cluster.start_worker()
    cluster.queuety.result(workflow_id, timeout=30)

    prefix = rf"Workflow {workflow_id}, 'order\n\x1b[2J.held': "
    wait_until(lambda: prefix + "attempt 2 succeeded" in second.log, "the last line")
    assert first.log.count(prefix + "re-sending a lost hint") == 1
    assert second.log.count(prefix + "attempt 1 lost its lease") == 1
    assert [entry.attempt for entry in history.entries(cluster, workflow_id, "lease_lost")] == [1]
