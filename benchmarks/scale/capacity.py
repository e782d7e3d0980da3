"""How throughput grows with worker slots, and what a step costs the database server. Linux only."""

import os
import time
from contextlib import suppress
from pathlib import Path

from benchmarks.figures import CHAINS
from benchmarks.scale import steps
from benchmarks.scale.figure import Figure
from benchmarks.scale.site import open_site
from tests.support.waiting import wait_until

SLOTS = (2, 8, 32, 64)
LENGTH, WORKFLOWS_PER_SLOT = 10, 40
WINDOW_MS = 3_000
WARM_UP_SECONDS = 10
FULL = 0.9
ROUNDS = 2


def slots(scaled):
    for count in SLOTS:
        with open_site(count) as site:
            rate, load = _steady_rate(site, count, scaled(WINDOW_MS) / 1000)
        share = rate / (count / steps.NAP_SECONDS)
        yield Figure(f"{count} slots", rate, "{:,.0f} steps/s")
        yield Figure(f"{count} slots, of linear", share, "{:.0%}", at_least=0.8 if load <= FULL else None)
        yield Figure(f"{count} slots, the processors' load", load, "{:.0%}")


def database_cpu(scaled):
    length, workflows = CHAINS["chain10"]
    for setup, variables in {"in bursts": {}, "`burst_seconds = 0`": {"QUEUETY_BURST_SECONDS": "0"}}.items():
        with open_site(**variables) as site:
            before = _cpu_seconds(site.mysql.process.pid)
            seconds = sum(site.time(site.chain(length), scaled(workflows)) for _ in range(ROUNDS))
            spent = _cpu_seconds(site.mysql.process.pid) - before
        count = ROUNDS * length * scaled(workflows)
        yield Figure(f"The database's CPU time per step, {setup}", spent / count * 1000, "{:.3f} ms")
        yield Figure(f"`chain10` meanwhile, {setup}", count / seconds, "{:,.0f} steps/s")


def _steady_rate(site, count, seconds):
    """Steps per second and the processors' load, while every slot has work waiting."""
    builder = site.queuety.workflow("naps")
    for _ in range(LENGTH):
        builder = builder.then(steps.nap)
    backlog = len(builder.dispatch_many([{}] * count * WORKFLOWS_PER_SLOT))
    with site.redis.client(1) as reports:

        def read():
            return sum(map(int, reports.hvals(steps.NAPS))), time.perf_counter(), *_machine_ticks()

        with suppress(AssertionError):  # On few cores, Celery's parent may never feed every slot.
            wait_until(lambda: reports.hlen(steps.NAPS) >= count, timeout=WARM_UP_SECONDS, interval=0.1)
        before = read()
        time.sleep(seconds)
        after = read()
    assert after[0] < (backlog - count) * LENGTH, "The backlog ran out before the count ended"
    naps, elapsed, idle, total = (end - start for start, end in zip(before, after, strict=True))
    return naps / elapsed, 1 - idle / total


def _machine_ticks():
    """Idle (with waiting for the disk), and in all."""
    ticks = [int(word) for word in Path("/proc/stat").read_text().split()[1:9]]
    return sum(ticks[3:5]), sum(ticks)


def _cpu_seconds(pid):
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
