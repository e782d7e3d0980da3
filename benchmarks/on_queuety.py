"""queuety_celery at its default settings, with PyMySQL, and no beat."""

import asyncio
from functools import cache

from celery import Celery

from benchmarks import load
from benchmarks.figures import IO_SECONDS, WORKERS
from queuety_celery import Queuety, step

app = Celery("on_queuety", broker=load.BROKER)
queuety = Queuety(app, database_url=load.DATABASE)


@step
def add_key(state):
    i = len(state) - 1
    return {f"k{i}": i}


@step
def add_last_key(state):
    load.done()
    return add_key(state)


@step
async def wait_and_add_key(state):
    await asyncio.sleep(IO_SECONDS)
    return add_key(state)


@step
async def wait_and_add_last_key(state):
    await asyncio.sleep(IO_SECONDS)
    return add_last_key(state)


@step
def item(state, i):
    return {"v": i}


@step
def join(state):
    load.done()


fan_out = queuety.workflow("fan_out").for_each("items", item).then(join)


@cache
def chain(steps):
    each, last = (wait_and_add_key, wait_and_add_last_key) if load.SETUP == "io" else (add_key, add_last_key)
    builder = queuety.workflow(f"chain{steps}")
    for _ in range(steps - 1):
        builder = builder.then(each)
    return builder.then(last)


def workers():
    module = "benchmarks.on_queuety"
    if load.SETUP == "io":
        return [
            load.celery_worker(module, "-P", "threads", "-n", f"io{n}", slots=200) for n in range(WORKERS)
        ]
    return [load.celery_worker(module)]


if __name__ == "__main__":
    load.measure(
        workers(),
        chain=lambda steps: chain(steps).dispatch({"user": 1}),
        fan_out=lambda items: fan_out.dispatch({"items": list(range(items))}),
        many=lambda steps, workflows: chain(steps).dispatch_many([{"user": 1}] * workflows),
    )
