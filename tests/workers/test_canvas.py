"""Random canvases give the same results, and call the same tasks, on Celery and through from_canvas.

QUEUETY_TEST_CANVASES sets how many. With `-s`, the test lists the shapes that Celery cannot finish.
"""

import os
import subprocess
import sys
from collections import defaultdict

import pytest
from celery import shared_task
from celery.exceptions import ChordError
from celery.worker import state as worker_state

from examples import canvas as example
from queuety_celery import WorkflowFailed
from tests.support import ledger
from tests.support.canvases import ERRBACK, FAILED, Boom, Generator, evaluate, forks, shape
from tests.support.waiting import wait_until

SEEDS = range(int(os.environ.get("QUEUETY_TEST_CANVASES", "200")))


@shared_task
def tasks_run():
    counts = worker_state.total_count
    return sum(n for name, n in counts.items() if name.startswith(("celery.", "tests.support.")))


@pytest.fixture(scope="module")
def shop(make_module_cluster):
    cluster = make_module_cluster(imports=[__name__], lease_seconds=30)
    cluster.config["result_backend"] = f"{cluster.redis.url}/2"
    cluster.start_worker("--loglevel=CRITICAL", pool="solo", wait=False)
    return cluster


def drain(app):
    """The one worker takes tasks in order. So if none ran between two of these, none is left."""
    before = None
    while before != (before := app.send_task(tasks_run.name).get(timeout=120)):
        pass


def calls_in(entries):
    calls = defaultdict(dict)
    for entry in entries:
        calls[int(entry.label.partition(".")[0])][entry.label] = entry.args
    return calls


def on_celery(app):
    """By seed: the result, or the exception that stands for Celery's own trouble."""
    started = {}
    for seed in SEEDS:
        try:
            started[seed] = Generator(app, seed).canvas().apply_async()
        except Exception as error:
            started[seed] = error
    drain(app)
    return {seed: outcome_of(result) for seed, result in started.items()}


def outcome_of(result):
    if isinstance(result, Exception):
        return result
    try:
        return result.get(timeout=10) if result.ready() else TimeoutError("never finishes")
    except Exception as error:
        ours = isinstance(error, Boom) or (isinstance(error, ChordError) and "Boom" in str(error))
        return FAILED if ours else error


def on_queuety(shop):
    queuety = shop.queuety
    ids = {seed: queuety.from_canvas(Generator(shop.app, seed).canvas()).dispatch() for seed in SEEDS}
    wait_until(lambda: not shop.sql("SELECT 1 FROM queuety_jobs LIMIT 1"), "no jobs", timeout=60 + len(SEEDS))
    results = {}
    for seed, workflow_id in ids.items():
        try:
            results[seed] = queuety.result(workflow_id, timeout=1)["result"]
        except WorkflowFailed as error:
            results[seed] = FAILED if "Boom" in str(error) else error
    return results


def trouble_with(canvas, result, calls, due):
    """How Celery itself went wrong, if it did."""
    if isinstance(result, Exception):
        return f"{result!r:.80}"
    if forks(canvas) and calls != due:
        return "runs the rest of a chain once for each member"
    lost = {tag for tag in due.keys() - calls.keys() if tag.endswith(ERRBACK)}
    if result == FAILED and lost and calls == {tag: due[tag] for tag in due.keys() - lost}:
        return "loses an errback"
    return None


def test_random_canvases_behave_as_on_celery(shop):
    theirs = on_celery(shop.app)
    their_calls = calls_in(earlier := ledger.entries())
    ours = on_queuety(shop)
    our_calls = calls_in(ledger.entries()[len(earlier) :])

    wrong, unfinished = [], 0
    for seed in SEEDS:
        canvas = Generator(shop.app, seed).canvas()
        expected = {"the evaluator": evaluate(canvas), "Celery": (theirs[seed], their_calls[seed])}
        if trouble := trouble_with(canvas, *expected["Celery"], expected["the evaluator"][1]):
            print(f"Celery, seed {seed}: {trouble}: {shape(canvas)}")
            del expected["Celery"]
            unfinished += 1
        got = ours[seed], our_calls[seed]
        wrong += [
            f"seed {seed}: {shape(canvas)}\n  {source}: {outcome}\n  from_canvas: {got}"
            for source, outcome in expected.items()
            if outcome != got
        ]
    assert not wrong, "\n".join(wrong)
    assert unfinished < len(SEEDS) / 8


def test_the_example_gives_one_answer_before_and_after(shop):
    command = [sys.executable, "-m", example.__name__]
    done = subprocess.run(command, env=shop.environment(), capture_output=True, text=True, timeout=90)
    assert done.stdout == "Before: Invoice for 54.00 EUR\nAfter:  Invoice for 54.00 EUR\n", done.stderr
