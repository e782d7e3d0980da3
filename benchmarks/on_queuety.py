"""queuety_celery at its default settings, with PyMySQL, on one prefork worker and no beat."""

from functools import cache

from celery import Celery

from benchmarks import load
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
def item(state, i):
    return {"v": i}


@step
def join(state):
    load.done()


fan_out = queuety.workflow("fan_out").for_each("items", item).then(join)


@cache
def chain(steps):
    builder = queuety.workflow(f"chain{steps}")
    for _ in range(steps - 1):
        builder = builder.then(add_key)
    return builder.then(add_last_key)


if __name__ == "__main__":
    load.measure(
        [load.celery_worker("benchmarks.on_queuety")],
        chain=lambda steps: chain(steps).dispatch({"user": 1}),
        fan_out=lambda items: fan_out.dispatch({"items": list(range(items))}),
        many=lambda steps, workflows: chain(steps).dispatch_many([{"user": 1}] * workflows),
    )
