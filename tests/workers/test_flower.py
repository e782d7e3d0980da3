"""What an unchanged Flower, and the broker, see of a workflow."""

import base64
import json
import urllib.error
import urllib.request

import pytest

from queuety_celery import WorkflowFailed, step
from tests.support import ledger
from tests.support.servers import free_port
from tests.support.waiting import wait_until

SECRET = "4111-1111-1111-1111"


@step
def reserve(state):
    return {"receipt": state.get("card")}


@step
def ship(state):
    ledger.record()


@step(max_attempts=1)
def charge(state):
    raise ConnectionError("the gateway is down")


@step
def occupy(state):
    ledger.record()
    ledger.gate()


class Flower:
    def __init__(self, cluster):
        self._port = free_port()
        process = cluster.start_celery(
            "flower", "--address=127.0.0.1", f"--port={self._port}", env={"FLOWER_UNAUTHENTICATED_API": "1"}
        )
        process.wait_until_ready(self._answers)

    def _answers(self):
        try:
            return self.tasks() is not None
        except urllib.error.URLError:
            return False

    def tasks(self):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://127.0.0.1:{self._port}/api/tasks", timeout=30) as response:
            return list(json.load(response).values())

    def finished(self, workflow_id):
        """The workflow's finished tasks, by name."""
        return {
            task["name"]: task
            for task in self.tasks()
            if task["args"] == f"(workflow_id={workflow_id})" and task["state"] in ("SUCCESS", "FAILURE")
        }

    def wait_for(self, workflow_id, name):
        return wait_until(lambda: self.finished(workflow_id).get(name), f"Flower to show {name}")


@pytest.fixture(scope="module")
def shop(make_module_cluster):
    cluster = make_module_cluster(celery={"worker_send_task_events": True}, burst_seconds=0)
    cluster.start_worker(pool="solo", wait=False)
    cluster.start_worker(pool="solo", queues=["bursts"], burst_seconds=1, wait=False)
    cluster.flower = Flower(cluster)
    # Events sent before Flower has subscribed are lost, and its API answers before that.
    probe = cluster.queuety.workflow("probe").then(reserve)
    probes = []

    def seen():
        probes.append(probe.dispatch())
        return any(map(cluster.flower.finished, probes))

    wait_until(seen, "Flower to hear of a task", interval=0.2)
    return cluster


def test_steps_show_by_name_with_the_workflows_id(shop):
    workflow_id = shop.queuety.workflow("order").then(reserve).then(ship).dispatch()
    for name in "order.reserve", "order.ship":
        assert shop.flower.wait_for(workflow_id, name)["state"] == "SUCCESS"


def test_a_failed_attempt_shows_as_a_failure_with_its_traceback(shop):
    workflow_id = shop.queuety.workflow("order").then(charge).dispatch()
    with pytest.raises(WorkflowFailed):
        shop.queuety.result(workflow_id, timeout=30)
    task = shop.flower.wait_for(workflow_id, "order.charge")
    assert task["state"] == "FAILURE"
    assert "ConnectionError: the gateway is down" in task["exception"]
    assert ', in charge\n    raise ConnectionError("the gateway is down")' in task["traceback"]


def test_a_burst_is_one_task_whose_result_names_its_steps(shop):
    flow = shop.queuety.workflow("order").then(reserve, queue="bursts").then(ship, queue="bursts")
    shop.results([flow.dispatch()])  # The worker learns that both steps are quick.
    shop.queuety.workflow("busy").then(occupy, queue="bursts").dispatch()
    ledger.wait_for("occupy")
    workflow_id = flow.dispatch()
    late = "SELECT 1 FROM queuety_jobs WHERE workflow_id = %s AND due_at / 1e6 < UNIX_TIMESTAMP(NOW(6)) - 1.2"
    wait_until(lambda: shop.sql(late, [workflow_id]), "its job to be late")
    ledger.open_gate()
    names = f"order.reserve #{workflow_id}, order.ship #{workflow_id}"
    wait_until(lambda: any(names in (task["result"] or "") for task in shop.flower.tasks()), names)
    assert "order.ship" not in shop.flower.finished(workflow_id)


def test_no_state_reaches_the_broker_or_flower(shop):
    flow = shop.queuety.workflow("order").then(reserve).then(ship, queue="unserved")
    workflow_id = flow.dispatch({"card": SECRET})
    (raw, *_) = wait_until(lambda: shop.redis.client(0).lrange("unserved", 0, -1), "the next step's hint")
    message = json.loads(raw)
    assert message["headers"]["shadow"] == "order.ship"
    assert SECRET not in f"{message} {base64.b64decode(message['body'])}"
    assert SECRET not in str(shop.flower.wait_for(workflow_id, "order.reserve"))
    assert shop.queuety.workflow_status(workflow_id).state["receipt"] == SECRET
