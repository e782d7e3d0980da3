"""The tasks `queuety.dispatch` and `queuety.signal`, sent by a caller that has only Celery."""

import pytest

from tests.support.waiting import wait_until

FLOWS = """
from queuety_celery import app, queuety

queuety.register(queuety.workflow("order").wait_for_signal("paid"))
queuety.register(queuety.workflow("nightly").wait_for_signal("never"))

@app.task(name="load_order")
def load_order(order_id):
    return {"order_id": order_id}
"""


@pytest.fixture(scope="module")
def shop(make_module_cluster):
    cluster = make_module_cluster(own_mysql=True, imports=["flows"])
    cluster.config["result_backend"] = f"{cluster.redis.url}/2"
    (cluster.directory / "flows.py").write_text(FLOWS)
    cluster.worker = cluster.start_worker()
    return cluster


def send(cluster, task, *args, **options):
    return cluster.app.send_task(f"queuety.{task}", args, **options)


def test_a_redelivery_does_nothing(shop):
    def deliver(task, *args):
        result = send(shop, task, *args, task_id=f"{task}-1")
        value = result.get(timeout=30)
        result.forget()
        return value

    workflow_id = deliver("dispatch", "order", {"n": 1})
    deliver("signal", workflow_id, "paid", {"amount": 5})
    assert shop.results([workflow_id]) == [{"n": 1, "paid": {"amount": 5}}]

    assert deliver("dispatch", "order", {"n": 1}) == workflow_id
    assert deliver("signal", workflow_id, "paid", {"amount": 5}) is None
    assert shop.queuety.list_workflows(name="order")[0].workflow_id == workflow_id


def test_a_chain_passes_on_the_payload_and_the_id(shop):
    task = shop.app.signature
    sent = (
        task("load_order", [7]) | task("queuety.dispatch", ["order"]) | task("queuety.signal", ["paid"])
    )()
    sent.get(timeout=30)

    assert shop.results([sent.parent.get(timeout=30)]) == [{"order_id": 7, "paid": {}}]


def test_each_tick_of_a_beat_entry_starts_a_workflow(shop):
    entry = {"task": "queuety.dispatch", "args": ["nightly"], "schedule": 0.2}
    beat = shop.start_beat(celery={"beat_schedule": {"nightly": entry}})
    wait_until(lambda: len(shop.queuety.list_workflows(name="nightly")) >= 2, "two ticks")
    beat.kill()


def test_a_request_outlasts_a_database_fault(shop):
    shop.mysql.stop()
    sent = send(shop, "dispatch", "order", {"n": 2})
    wait_until(lambda: "Trying again" in shop.worker.log, "the task's own patience to begin")
    shop.mysql.start()

    assert shop.queuety.workflow_status(sent.get(timeout=30)).state == {"n": 2}
