"""The work that every system is timed on, and the clock that times it.

A step adds one key to the state. The last step of a workflow pushes to a Redis list, so every
system reports completion the same way and no system's own polling is timed.

Each `on_*.py` gives `measure` its workers and its ways to start the work. `python -m benchmarks` runs
them one at a time, each in a process of its own, and describes the run in BENCH_* variables.
"""

import json
import multiprocessing
import os
import statistics
import sys
import time
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import redis

from benchmarks.figures import (
    BACKLOG,
    CHAINS,
    FAN_OUT_ITEMS,
    IO,
    LATENCY_TRIPS,
    SLOW_CLIENT_PAUSE,
    SLOW_CLIENTS,
    WORKERS,
)
from tests.support.processes import Process
from tests.support.waiting import wait_until

BROKER = os.environ["BENCH_REDIS"] + "/0"
DATABASE = os.environ["BENCH_DATABASE"]
FOLDER = Path(os.environ["BENCH_FOLDER"])
SETUP = os.environ["BENCH_SETUP"]
FIGURES = os.environ["BENCH_FIGURES"].split(",")
SCALE = float(os.environ["BENCH_SCALE"])
PATIENCE = 240

flags = redis.Redis.from_url(os.environ["BENCH_REDIS"] + "/1", socket_timeout=PATIENCE + 1)


def done():
    flags.rpush("done", os.getpid())


def celery_worker(module, *options, slots=WORKERS):
    return [sys.executable, "-m", "celery", "-A", module, "worker", "-c", slots, *options]


def measure(workers, chain, fan_out, many=None):
    """Start `workers` (command lines), time chain(steps) and fan_out(items), and write figures.json.

    many(steps, workflows) dispatches them all in one call, where the system can. When SETUP is "io", the
    steps of `chain` must each await IO_SECONDS. When it is "backlog", `chain` is called in forked processes.
    """
    processes = []
    clocks = {name: lambda work=work: _time_chains(chain, *work) for name, work in CHAINS.items()}
    clocks["chain1_many"] = lambda: _time_many(many, *CHAINS["chain1"]) if many else clocks["chain1"]()
    clocks["latency_ms"] = lambda: _time_latency(chain)
    clocks["fan_out"] = lambda: _time_fan_out(fan_out)
    clocks["remote"] = clocks["chain10"]
    clocks["io"] = lambda: _time_chains(chain, *IO)
    clocks["backlog"] = lambda: _time_backlog(processes, chain, *BACKLOG)
    clocks = {name: cache(clock) for name, clock in clocks.items()}
    with ExitStack() as running:
        for command in workers:
            processes.append(Process(command, FOLDER / "output.log"))
            running.callback(processes[-1].kill)
        _warm_up(chain)
        figures = {name: clocks[name]() for name in FIGURES}
    (FOLDER / "figures.json").write_text(json.dumps(figures))


def _warm_up(chain):
    """Run untimed workflows until every worker process has finished one, so no start-up is timed."""
    warm = set()

    def all_are_warm():
        for _ in range(20):
            chain(3)
        warm.update(_wait_for(20, timeout=60))
        return len(warm) >= WORKERS

    wait_until(all_are_warm, f"{WORKERS} worker processes to take work", timeout=60)


def _time_chains(chain, steps, workflows):
    def one_by_one(steps, workflows):
        for _ in range(workflows):
            chain(steps)

    return _time_many(one_by_one, steps, workflows)


def _time_many(many, steps, workflows):
    workflows = _scaled(workflows)
    start = time.perf_counter()
    many(steps, workflows)
    _wait_for(workflows)
    return workflows * steps / (time.perf_counter() - start)


def _time_backlog(workers, chain, steps, workflows):
    def dispatch_slowly(share):
        for _ in share:
            chain(steps)
            time.sleep(SLOW_CLIENT_PAUSE)

    workflows = _scaled(workflows)
    time.sleep(0.5)  # Lets the warm-up's last steps commit, so that no worker is stopped holding a lock.
    for worker in workers:
        worker.freeze()
    shares = [range(first, workflows, SLOW_CLIENTS) for first in range(SLOW_CLIENTS)]
    fork = multiprocessing.get_context("fork")
    clients = [fork.Process(target=dispatch_slowly, args=[share], daemon=True) for share in shares]
    for client in clients:
        client.start()
    for client in clients:
        client.join(PATIENCE)
        if client.exitcode != 0:
            raise RuntimeError("A client failed to dispatch its share of the backlog")
    start = time.perf_counter()
    for worker in workers:
        worker.thaw()
    _wait_for(workflows)
    return workflows * steps / (time.perf_counter() - start)


def _time_fan_out(fan_out):
    items = _scaled(FAN_OUT_ITEMS)
    start = time.perf_counter()
    fan_out(items)
    _wait_for(1)
    return items / (time.perf_counter() - start)


def _time_latency(chain):
    trips = []
    for _ in range(_scaled(LATENCY_TRIPS)):
        start = time.perf_counter()
        chain(3)
        if not flags.blpop("done", PATIENCE):
            raise TimeoutError(f"A workflow did not finish in {PATIENCE} s")
        trips.append(time.perf_counter() - start)
        time.sleep(0.023)  # Lets the workers go idle, out of step with anyone's 20 ms poll.
    return statistics.median(trips) * 1000


def _wait_for(workflows, timeout=PATIENCE):
    """Wait until that many workflows have finished; return the ids of the processes that finished them."""
    wait_until(
        lambda: flags.llen("done") >= workflows, f"{workflows} workflows", timeout=timeout, interval=0.01
    )
    return flags.lpop("done", workflows)


def _scaled(count):
    return max(1, round(count * SCALE))
