"""The handlers of every scenario."""

import json
import os
import signal
import time
from functools import cache

import redis
from celery import shared_task

from queuety_celery import PermanentError, StreamingStep, current_step, step

NAP_SECONDS = 0.05
NAPS = "naps"


@step
def add_key(state):
    return {f"k{len(state)}": len(state)}


@step
def item(state, value):
    return {"v": value}


@step
def fail(state):
    raise PermanentError("The card was declined")


@step
def note_time(state):
    return {"noted_at": time.time()}


@step
def report(state):
    """The last step of whatever is timed. It reads the clock itself, so no polling is timed."""
    _reports().rpush(report_key(current_step().workflow_id), json.dumps([time.time(), os.getpid()]))
    return add_key(state)


@step
def die_once(state):
    """Reports each attempt. The first kills its own process, which the worker notices."""
    report(state)
    if current_step().attempt == 1:
        os.kill(os.getpid(), signal.SIGKILL)


@step
def hang_once(state):
    """Reports each attempt. The first lasts until its worker is killed."""
    report(state)
    if current_step().attempt == 1:
        signal.pause()


@step
def nap(state):
    """Counts its runs by process."""
    time.sleep(NAP_SECONDS)
    _reports().hincrby(NAPS, os.getpid())


@step
def count(state):
    passes = state.get("passes", 0) + 1
    return {"passes": passes, "enough": passes >= state["size"]}


@step
def rewrite(state):
    return {"text": state["text"][::-1]}


@step
class Clock(StreamingStep):
    """Each chunk is the time at which it was made."""

    def stream(self, state, existing_chunks):
        for _ in range(state["size"] - len(existing_chunks)):
            yield str(time.time())


@shared_task
def increment(number):
    return {"number": number + 1}


@shared_task
def echo(value):
    return value


def report_key(workflow_id):
    return f"report:{workflow_id}"


@cache
def _reports():
    return redis.Redis.from_url(os.environ["BENCH_REPORTS"])
