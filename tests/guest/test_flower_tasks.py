"""With task events on, each attempt is a row of its own on Flower's Tasks page."""

import base64
import json
import re
import urllib.error
import urllib.request

import pytest

from tests.guest import shop
from tests.guest.shop import acting_for, broken, each, flaky, look, look_too
from tests.guest.support import backlog, settle, start_worker, wait_until_ready
from tests.support import ledger
from tests.support.servers import HOST, free_port
from tests.support.waiting import wait_until

ENDED = {"SUCCESS", "RETRY", "FAILURE"}


class Flower:
    def __init__(self, cluster, *arguments):
        self._cluster, self._port = cluster, free_port()
        address = f"--address={HOST}", f"--port={self._port}"
        cluster.start_celery("flower", *address, *arguments, env={"FLOWER_UNAUTHENTICATED_API": "1"})

    def rows(self):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(f"http://{HOST}:{self._port}/api/tasks", timeout=30) as response:
                return list(json.load(response).values())
        except urllib.error.URLError:  # It has not started yet.
            return []

    def catch_up(self):
        """Wait until Flower shows an ordinary task that is sent now, and so all that came before."""
        sent = set()

        def shown():
            if any(row["uuid"] in sent and row["state"] == "SUCCESS" for row in self.rows()):
                return True
            sent.add(self._cluster.app.send_task("shop.ordinary").id)
            return False

        wait_until(shown, "Flower to show an ordinary task", interval=0.1)

    def attempts(self, workflow_ids, count):
        """The rows that name these workflows, oldest first, once `count` of them have ended."""
        pattern = re.compile(rf"workflow_id=({'|'.join(map(str, workflow_ids))})\b")

        def ended():
            rows = [row for row in self.rows() if pattern.search(f"{row['args']} {row['kwargs']}")]
            return len(rows) >= count and all(row["state"] in ENDED for row in rows) and rows

        self.catch_up()
        rows = wait_until(ended, f"{count} attempts in Flower", timeout=5)
        return sorted(rows, key=lambda row: row["timestamp"])


@pytest.fixture(scope="module")
def clusters(make_shop):
    """Both start at once, since Flower takes five seconds to switch events on."""
    switched, flagged = make_shop(), make_shop()
    switched.flower, flagged.flower = Flower(switched), Flower(flagged, "--enable_events=False")
    workers = start_worker(switched, "shop", wait=False), start_worker(flagged, "shop", "-E", wait=False)
    for worker in workers:
        wait_until_ready(worker)
    with ledger.fresh_page():  # Its pool process has run a step before the events are switched on.
        switched.results([switched.queuety.workflow("early").then(look).dispatch()])
    return {"-E": flagged, "switched on by Flower": switched}


@pytest.fixture(params=["-E", "switched on by Flower"], scope="module")
def watched(request, clusters):
    cluster = clusters[request.param]
    with ledger.fresh_page():
        cluster.flower.catch_up()
    return cluster


def summary(rows):
    return [(row["name"], row["state"]) for row in rows]


def test_each_step_is_a_row_and_the_carrier_is_none(watched):
    before = {row["uuid"] for row in watched.flower.rows()}
    workflow_id = watched.queuety.workflow("order").then(look).then("shop.price").then(look_too).dispatch()
    watched.results([workflow_id])

    rows = watched.flower.attempts([workflow_id], 3)

    assert summary(rows) == [(name, "SUCCESS") for name in ("order.look", "shop.price", "order.look_too")]
    assert all(row["worker"] and row["started"] and row["runtime"] is not None for row in rows)
    others = {row["name"] for row in watched.flower.rows() if row["uuid"] not in before and row not in rows}
    assert others <= {"shop.ordinary", "queuety.marker", "queuety.reconcile"}


@pytest.mark.parametrize(
    ("handler", "name", "states", "error"),
    [
        (flaky, "order.flaky", ["RETRY", "RETRY", "SUCCESS"], "ConnectionError: The reply was lost"),
        ("shop.flaky", "shop.flaky", ["RETRY", "RETRY", "SUCCESS"], "ConnectionError: The reply was lost"),
        (broken, "order.broken", ["RETRY", "FAILURE"], "OutOfStock: Order 7 cannot be filled"),
        ("shop.broken", "shop.broken", ["RETRY", "FAILURE"], "ConnectionError: Order 7 cannot be sent"),
    ],
    ids=["retried step", "retried task", "failed step", "failed task"],
)
def test_each_attempt_is_a_row_with_its_traceback(watched, handler, name, states, error):
    workflow_id = watched.queuety.workflow("order").then(handler).dispatch({"number": 7})
    settle(watched, [workflow_id])

    rows = watched.flower.attempts([workflow_id], len(states))

    assert summary(rows) == [(name, state) for state in states]
    for row in rows:
        if row["state"] != "SUCCESS":
            assert error in row["traceback"]
            assert f", in {name.split('.')[1]}\n" in row["traceback"]


def test_behind_a_backlog_each_attempt_is_still_a_row(watched):
    flow = watched.queuety.workflow("order").then(look).for_each("items", each, name="pick")
    with backlog(watched):
        ids = flow.dispatch_many(20 * [{"items": [{}, {}]}])
    watched.results(ids)

    rows = watched.flower.attempts(ids, 60)

    assert sorted(summary(rows)) == 20 * [("order.look", "SUCCESS")] + 40 * [("order.pick", "SUCCESS")]
    for workflow_id in ids:
        assert sum(bool(re.search(rf"workflow_id={workflow_id}\b", str(row))) for row in rows) == 3


def test_no_state_argument_result_or_header_reaches_flower_or_the_broker(watched):
    secrets = card, tenant, number, price = "card-4111", "tenant-4222", 43334333433, 866686668660
    flow = watched.queuety.workflow("order").then(look).then("shop.price")
    with watched.redis.client() as redis, redis.pubsub() as events:
        events.psubscribe("*")
        assert events.get_message(timeout=30)["type"] == "psubscribe"
        with shop.publishing(), acting_for(tenant):
            workflow_id = flow.dispatch({"card": card, "number": number})
        assert watched.results([workflow_id])[0]["price"] == price

        rows = watched.flower.attempts([workflow_id], 2)
        sent = [json.loads(message["data"]) for message in iter(lambda: events.get_message(timeout=0), None)]

    everything = f"{watched.flower.rows()} {sent} {[base64.b64decode(each['body']) for each in sent]}"
    assert everything.count(rows[0]["uuid"]) > 2  # The events were overheard.
    assert [secret for secret in secrets if str(secret) in everything] == []
