"""The handlers of every scenario."""

import json
import os
import signal
import time
from functools import cache

import redis

from queuety_celery import PermanentError, current_step, step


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
    """Reports each attempt. The first is killed as it starts, with the whole of its lease still to run."""
    report(state)
    if current_step().attempt == 1:
        os.kill(os.getpid(), signal.SIGKILL)


def report_key(workflow_id):
    return f"report:{workflow_id}"


@cache
def _reports():
    return redis.Redis.from_url(os.environ["BENCH_REPORTS"])
