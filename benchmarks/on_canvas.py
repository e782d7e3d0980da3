"""Celery's own chain and chord on Redis: no durable state."""

from celery import Celery, chain, chord

from benchmarks import load

app = Celery("on_canvas", broker=load.BROKER, backend=load.BROKER)


@app.task(name="step", ignore_result=True)
def step(state, i, last):
    if last:
        load.done()
    return {**state, f"k{i}": i}


@app.task(name="item")
def item(i):
    return {"v": i}


@app.task(name="join", ignore_result=True)
def join(results):
    load.done()


if __name__ == "__main__":
    load.measure(
        [load.celery_worker("benchmarks.on_canvas")],
        chain=lambda steps: chain(*[step.s(i, i == steps - 1) for i in range(steps)]).delay({"user": 1}),
        fan_out=lambda items: chord([item.s(i) for i in range(items)], join.s()).delay(),
    )
