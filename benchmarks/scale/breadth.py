"""Every feature at a usual size and at ten times it, to find what is slow or grows faster than its input."""

import asyncio
import time
import traceback
from contextlib import suppress
from functools import partial
from statistics import median, quantiles

from benchmarks.scale import features, steps
from benchmarks.scale.features import PATIENCE
from benchmarks.scale.figure import Failure, Figure
from benchmarks.scale.million import load_page
from benchmarks.scale.site import open_site
from queuety_celery import InvalidTransition

RUNS, GROWTH = 3, 10
CHUNKS = 200
WAKE_UPS = {0.1: 10, 1: 3}  # Samples, by the seconds that the caller has waited.


def breadth(scaled):
    items = [(name, partial(_growth, name, *rest)) for name, *rest in features.FEATURES]
    items += [
        ("Streams", _streams),
        ("The wake-up of `result`", partial(_wake_ups, "result", _result)),
        ("The wake-up of `aio.result`", partial(_wake_ups, "aio.result", _aio_result)),
        ("Flower", _pages),
        ("The import", _import),
        ("A worker's start-up", _start_up),
    ]
    with open_site() as site:
        for name, measure in items:
            try:
                yield from measure(site, scaled)
            except Exception as error:
                traceback.print_exc()
                yield Failure(name, error)
                _clear(site)


def _clear(site):
    """Keep what a failed item left behind from slowing or failing the next."""
    for each in site.queuety.list_workflows(status="running", limit=1_000):
        with suppress(InvalidTransition):
            site.queuety.cancel_workflow(each.workflow_id)
    site.failures_expected_up_to = site.value("SELECT MAX(id) FROM queuety_workflows")


def _growth(name, unit, usual, work, site, scaled):
    size = scaled(usual)
    small, large = median(work(site, size) for _ in range(RUNS)), work(site, size * GROWTH)
    times = f"{size:,} {unit} in {small * 1000:,.1f} ms, {size * GROWTH:,} in {large * 1000:,.1f} ms"
    yield Figure(f"{name}: {times}; per unit", large / GROWTH / small, "{:.2f}x", at_most=1.5)


def _streams(site, scaled):
    lags, rates = [], []

    def stream(site, size):
        def read(workflow_id):
            lags[:] = [time.time() - float(chunk.text) for chunk in site.queuety.stream(workflow_id)]
            assert len(lags) == size, f"{len(lags):,} of {size:,} chunks were read"

        builder = site.queuety.workflow("stream").then(steps.Clock)
        seconds = features.run(site, builder, {"size": size}, meanwhile=read)[1]
        rates.append(size / seconds)
        return seconds

    yield from _growth("A stream", "chunks", CHUNKS, stream, site, scaled)
    yield Figure("The longer stream", rates[-1], "{:,.0f} chunks/s", at_least=1_000)
    yield Figure("Its reader's lag, median", median(lags) * 1000, "{:.0f} ms")
    slow = quantiles(lags, n=100, method="inclusive")[-1]
    yield Figure("Its reader's lag, 99th percentile", slow * 1000, "{:.0f} ms", at_most=100)


def _result(queuety, workflow_id):
    return queuety.result(workflow_id, PATIENCE)


def _aio_result(queuety, workflow_id):
    return asyncio.run(queuety.aio.result(workflow_id, PATIENCE))


def _wake_ups(name, wait, site, scaled):
    for seconds, samples in WAKE_UPS.items():
        lags, count = [], scaled(samples)
        for number in range(count):
            # The waits differ, so that they do not all end at one point between two polls.
            builder = site.queuety.workflow("wake").delay(seconds * (0.75 + number / count / 2))
            state = wait(site.queuety, builder.then(steps.note_time).dispatch())
            lags.append((time.time() - state["noted_at"]) * 1000)
        subject = (
            f"`{name}` wakes after a wait of {seconds} s, median of {count} (slowest {max(lags):.0f} ms)"
        )
        yield Figure(subject, median(lags), "{:.0f} ms")


def _pages(site, scaled):
    with site.flower() as address:
        load_page(f"{address}/workflows")
        for name, unit, page in [
            ("Flower's `/workflows`", "workflows", features.list_page),
            ("Flower's `/workflows/<id>`", "passes", features.workflow_page),
        ]:
            yield from _growth(name, unit, 50, partial(page, address), site, scaled)


def _import(site, scaled):
    for statement in ("from celery import Celery", "from queuety_celery import Queuety, step"):
        seconds = median(features.seconds_of(site.python, "-c", statement) for _ in range(scaled(RUNS)))
        yield Figure(f"Starting Python and `{statement}`", seconds * 1000, "{:.0f} ms")


def _start_up(site, scaled):
    def first_step(queue):
        workflow_id = site.chain(1).on_queue(queue).dispatch()
        start = time.time()
        with site.extra_worker(queue):
            seconds = site.wait_for(workflow_id, PATIENCE).at - start
            site.queuety.result(workflow_id, PATIENCE)
        return seconds

    seconds = median(first_step(f"new{number}") for number in range(scaled(RUNS)))
    yield Figure("Starting a worker, until its first step", seconds, "{:.2f} s")
