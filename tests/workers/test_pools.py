"""The same workflows on every pool and on both brokers, and what a warm shutdown does to them."""

import asyncio
import contextlib
import socketserver
import subprocess
import sys
import threading
import time

import pytest
from celery import signals
from sqlalchemy import text

from queuety_celery import StreamingStep, WorkflowFailed, current_step, step
from tests.support import ledger
from tests.support.backlog import reserved_messages
from tests.support.rabbitmq import RabbitMQServer
from tests.support.servers import HOST
from tests.support.waiting import wait_until

every_pool = pytest.mark.parametrize("pool", ["prefork", "threads", "solo", "gevent"])
on_rabbitmq = pytest.mark.rabbitmq

DISPATCH_UNDER_GEVENT = """
from gevent import monkey; monkey.patch_all()
import time
from queuety_celery import queuety

for queue in ("first", "second"):  # A new queue is declared, which waits for the broker's answer.
    started = time.monotonic()
    queuety.workflow("w").then("count", queue=queue).dispatch()
    print(time.monotonic() - started, flush=True)
    input()
"""

client = {}


@step
async def connect(state):
    client["streams"] = await asyncio.open_connection(HOST, state["port"])


@step
async def ask(state):
    reader, writer = client["streams"]
    writer.write(f"{current_step().name}\n".encode())
    return {"echo": (await reader.readline()).decode().strip()}


@step
def own_loop(state):
    """asyncio.run, like Django's ORM, refuses to work where it sees a running loop."""
    return {"own_loop": asyncio.run(asyncio.sleep(0, "ran"))}


@step
def square(state, item):
    return item * item


@step
def total(state, outcome):
    return {"total": sum(result["output"] for result in outcome["results"])}


@step
class Narrate(StreamingStep):
    async def stream(self, state, existing_chunks):
        for word in ("one", "two"):
            yield word

    def on_complete(self, chunks, state):
        return {"story": " ".join(chunks)}


@step(backoff=0)
def pay(state):
    attempt = current_step().attempt
    current_step().connection.execute(text("INSERT INTO payments VALUES (:attempt)"), {"attempt": attempt})
    if attempt == 1:
        raise ConnectionError("gateway down")


@step
def linger(state):
    ledger.record()
    ledger.gate("renewed")
    return {"attempt": current_step().attempt}


@step(timeout=0.1, max_attempts=1)
def hang(state):
    ledger.gate()


@step(timeout=0.1, max_attempts=1)
async def hang_async(state):
    await asyncio.Event().wait()


@step
async def block_the_loop(state):
    ledger.record()
    ledger.gate()


@step
def count(state):
    ledger.record()
    if state["n"] == state.get("hold_at"):
        ledger.note("holding", workflow_id=current_step().workflow_id)
        ledger.gate()
    return {"n": state["n"] + 1}


@signals.worker_shutting_down.connect
def note_shutdown(**_):
    ledger.note("shutting down")


class Echo(socketserver.StreamRequestHandler):
    def handle(self):
        with contextlib.suppress(ConnectionError):
            self.wfile.writelines(self.rfile)


@pytest.fixture(scope="module")
def echo_port():
    with socketserver.ThreadingTCPServer((HOST, 0), Echo) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server.server_address[1]
        server.shutdown()


@pytest.fixture(scope="module")
def rabbitmq():
    with RabbitMQServer() as server:
        yield server


@pytest.fixture(params=["redis", pytest.param("rabbitmq", marks=on_rabbitmq)])
def broker(request):
    """Celery's configuration. Tests share one RabbitMQ, so each has a queue of its own."""
    if request.param == "redis":
        return {}
    return {"broker_url": request.getfixturevalue("rabbitmq").url, "task_default_queue": request.node.name}


@every_pool
def test_smoke(make_cluster, broker, pool, echo_port):
    cluster = make_cluster(celery=broker)
    cluster.sql("CREATE TABLE payments (attempt INTEGER)")
    # An async client belongs to one process.
    worker = cluster.start_worker(pool=pool, concurrency=1 if pool == "prefork" else 4)
    queuety = cluster.queuety

    workflow_id = (
        queuety.workflow("smoke")
        .then(connect)
        .then(own_loop)
        .then(ask)
        .for_each("numbers", square, reducer=total)
        .wait_for_signal("go")
        .delay(0.1)
        .then(Narrate)
        .then(pay)
        .then(linger)
        .dispatch({"port": echo_port, "numbers": [1, 2, 3]})
    )
    wait_until(lambda: queuety.workflow_status(workflow_id).status != "running", "the wait")
    assert queuety.workflow_status(workflow_id).error is None
    queuety.signal(workflow_id, "go", {"by": "reviewer"})

    assert [chunk.text for chunk in queuety.stream(workflow_id)] == ["one", "two"]
    ledger.wait_for("linger")
    lease_ends = "SELECT MAX(lease_until) FROM queuety_jobs"
    at_first = cluster.sql(lease_ends)
    wait_until(lambda: cluster.sql(lease_ends) > at_first, "the lease to be renewed")
    ledger.open_gate("renewed")
    assert queuety.result(workflow_id, timeout=30) == {
        "port": echo_port,
        "numbers": [1, 2, 3],
        "own_loop": "ran",
        "echo": "ask",
        "total": 14,
        "go": {"by": "reviewer"},
        "story": "one two",
        "attempt": 1,
    }
    assert cluster.sql("SELECT attempt FROM payments") == [(2,)]
    for handler in (hang_async, hang):
        with pytest.raises(WorkflowFailed, match="past its timeout"):
            queuety.result(queuety.workflow("late").then(handler).dispatch(), timeout=30)
    assert "setup plugin" not in worker.log

    if pool in ("threads", "gevent"):
        queuety.workflow("blocking").then(block_the_loop).dispatch()
        ledger.wait_for("block_the_loop")
        beside_it = queuety.workflow("beside").then(own_loop, max_attempts=1).dispatch()
        assert queuety.result(beside_it, timeout=30) == {"own_loop": "ran"}


def has_prefetched(cluster):
    if cluster.config["broker_url"].startswith("redis"):
        return reserved_messages(cluster)
    return any((cluster.app.control.inspect(limit=1).reserved() or {}).values())


@every_pool
def test_a_warm_shutdown_finishes_the_step_in_hand_and_starts_no_other(make_cluster, broker, pool):
    cluster = make_cluster(celery=broker, burst_seconds=60, lease_seconds=30)
    chain = cluster.queuety.workflow("sum").then(count).then(count).then(count)
    # Enough for a backlog. By the second half, the worker knows that the handler is quick, and claims sets.
    workflow_ids = chain.dispatch_many([{"n": 0}] * 30 + [{"n": 0, "hold_at": 1}] * 30)
    worker = cluster.start_worker(pool=pool, concurrency=1, wait=False)
    in_hand = ledger.wait_for("holding").workflow_id
    leased = "SELECT 1 FROM queuety_jobs WHERE phase = 'leased'"
    assert len(cluster.sql(leased)) > 1
    started = ledger.labels()[:-1]
    if pool != "solo":  # It reads no message while it works.
        wait_until(lambda: has_prefetched(cluster), "a prefetched hint")

    worker.terminate()
    ledger.wait_for("shutting down")
    ledger.open_gate()
    wait_until(lambda: not worker.running, "the worker to exit")

    assert ledger.labels() == [*started, "holding", "shutting down"]
    assert not cluster.sql(leased)
    assert cluster.queuety.workflow_status(in_hand).state["n"] == 2
    assert cluster.queuety.run_until_idle() == 3 * len(workflow_ids) - len(started)
    assert {entry.attempt for entry in ledger.entries() if entry.label.startswith("count")} == {1}


@on_rabbitmq
@pytest.mark.parametrize("confirm", [False, True], ids=["unconfirmed", "confirmed"])
@pytest.mark.parametrize(("fault", "repair"), [("stop", "start"), ("freeze", "thaw")])
def test_dispatch_is_prompt_without_rabbitmq(make_cluster, rabbitmq, fault, repair, confirm):
    cluster = make_cluster(
        celery={"broker_url": rabbitmq.url, "broker_transport_options": {"confirm_publish": confirm}}
    )
    cluster.start_worker()
    chain = cluster.queuety.workflow("sum").then(count)
    workflow_ids = [chain.dispatch({"n": 0})]
    cluster.results(workflow_ids)

    getattr(rabbitmq, fault)()
    waits, outage_ends = [], time.monotonic() + 3
    try:
        while (started := time.monotonic()) < outage_ends:
            workflow_ids.append(chain.dispatch({"n": 0}))
            waits.append(time.monotonic() - started)
            if len(waits) == 3:
                cluster.queuety.close()  # So that a fresh connection meets the outage too.
            time.sleep(0.2)
    finally:
        getattr(rabbitmq, repair)()

    print(f"The longest dispatch took {max(waits):.2f} s")
    assert max(waits) < 1
    assert cluster.results(workflow_ids) == [{"n": 1}] * len(workflow_ids)


@on_rabbitmq
def test_dispatch_under_gevent_is_prompt_with_a_frozen_rabbitmq(make_cluster, rabbitmq):
    environment = make_cluster(celery={"broker_url": rabbitmq.url}).environment()
    command, pipe = [sys.executable, "-c", DISPATCH_UNDER_GEVENT], subprocess.PIPE
    with subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, text=True) as caller:
        caller.stdout.readline()
        rabbitmq.freeze()
        try:
            seconds, _ = caller.communicate("\n\n", timeout=10)
        finally:
            rabbitmq.thaw()

    assert float(seconds) < 1
