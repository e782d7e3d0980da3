"""DBOS on PostgreSQL: a client enqueues, and worker processes poll far more often than its default of 1 s."""

import asyncio
import os
import sys
import threading
from functools import cache

from dbos import DBOS, DBOSClient

from benchmarks import load
from benchmarks.figures import IO_SECONDS, WORKERS

TUNED = os.environ.get("BENCH_TUNED")

# None is DBOS's default: no limit.
POLLING_SECONDS, WORKER_CONCURRENCY, EXECUTOR_THREADS = {
    "shared": (0.05, 100, 4) if TUNED else (0.02, None, None),
    "remote": (0.02, None, None),
    "io": (0.1, 200, 8),
    "backlog": (0.02, 50, 4),
}[load.SETUP]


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


@DBOS.step()
async def io_step(state, i, last):
    await asyncio.sleep(IO_SECONDS)
    if last:
        load.done()
    return {f"k{i}": i}


@DBOS.workflow(name="io_chain")
async def io_chain(steps):
    state = {"user": 1}
    for i in range(steps):
        state.update(await io_step(state, i, i == steps - 1))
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
    DBOS(config={**settings, "executor_id": executor_id, "max_executor_threads": EXECUTOR_THREADS})
    DBOS.launch()
    DBOS.register_queue("q", polling_interval_sec=POLLING_SECONDS, worker_concurrency=WORKER_CONCURRENCY)


def serve(executor_id):
    launch(executor_id)
    threading.Event().wait()


@cache
def client_of(pid):
    """A forked process must not share its parent's connections."""
    return DBOSClient(system_database_url=load.DATABASE)


def enqueue(workflow, size):
    client_of(os.getpid()).enqueue({"queue_name": "q", "workflow_name": workflow}, size)


def measure():
    launch("setup")  # Creates the tables before the workers race to.
    DBOS.destroy()
    load.measure(
        [[sys.executable, "-m", "benchmarks.on_dbos", f"worker{n}"] for n in range(WORKERS)],
        chain=lambda steps: enqueue("io_chain" if load.SETUP == "io" else "chain", steps),
        fan_out=lambda items: enqueue("fan_out", items),
    )
    client_of(os.getpid()).destroy()


if __name__ == "__main__":
    if len(sys.argv) > 1:
        serve(sys.argv[1])
    else:
        measure()
