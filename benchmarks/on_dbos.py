"""DBOS on PostgreSQL: a client enqueues, and worker processes poll every 20 ms (its default is 1 s)."""

import sys
import threading

from dbos import DBOS, DBOSClient

from benchmarks import load
from benchmarks.figures import WORKERS


@DBOS.step()
def step(state, i, last):
    if last:
        load.done()
    return {f"k{i}": i}


@DBOS.workflow(name="chain")
def chain(steps):
    state = {"user": 1}
    for i in range(steps):
        state.update(step(state, i, i == steps - 1))
    return state


@DBOS.workflow(name="item")
def item(i):
    return {"v": i}


@DBOS.workflow(name="fan_out")
def fan_out(items):
    handles = [DBOS.enqueue_workflow("q", item, i) for i in range(items)]
    results = [handle.get_result(polling_interval_sec=0.02) for handle in handles]
    step({}, len(results), True)


def launch(executor_id):
    settings = {"name": "bench", "system_database_url": load.DATABASE, "log_level": "ERROR"}
    DBOS(config={**settings, "executor_id": executor_id})
    DBOS.launch()
    DBOS.register_queue("q", polling_interval_sec=0.02)


def serve(executor_id):
    launch(executor_id)
    threading.Event().wait()


def measure():
    launch("setup")  # Creates the tables before the workers race to.
    DBOS.destroy()
    client = DBOSClient(system_database_url=load.DATABASE)
    load.measure(
        [[sys.executable, "-m", "benchmarks.on_dbos", f"worker{n}"] for n in range(WORKERS)],
        chain=lambda steps: client.enqueue({"queue_name": "q", "workflow_name": "chain"}, steps),
        fan_out=lambda items: client.enqueue({"queue_name": "q", "workflow_name": "fan_out"}, items),
    )
    client.destroy()


if __name__ == "__main__":
    if len(sys.argv) > 1:
        serve(sys.argv[1])
    else:
        measure()
