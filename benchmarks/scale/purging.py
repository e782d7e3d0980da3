"""What a large purge costs, and what it does to the workflows that run meanwhile."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import closing
from typing import NamedTuple

from benchmarks.scale.figure import Figure
from benchmarks.scale.site import DATABASE, megabytes
from benchmarks.scale.stopwatch import timing_relay
from queuety_celery import Queuety
from tests.support.servers import HOST

TRAFFIC_PAUSE = 0.02
EARLY = 0.1


class Purged(NamedTuple):
    count: int
    seconds: float
    early_growth: float
    late_growth: float


def purge_under_traffic(site, older_than, expected):
    chain, trips = site.chain(3), []
    spawn = multiprocessing.get_context("spawn")
    with timing_relay(site.mysql) as (port, transactions), ProcessPoolExecutor(1, spawn) as process:
        url = f"mysql://root@{HOST}:{port}/{DATABASE}?ssl_disabled=true"  # The relay reads the statements.
        purge = process.submit(_purge, url, older_than, expected)
        while wait([purge], TRAFFIC_PAUSE).not_done:
            trips.append(site.time(chain))
    purged = purge.result()
    assert purged.count == expected, f"{purged.count:,} of {expected:,} were purged"
    left = "SELECT COUNT(*) FROM {} WHERE workflow_id NOT IN (SELECT id FROM queuety_workflows)"
    for table in ("queuety_history", "queuety_keys"):
        assert not site.value(left.format(table)), f"The purge left rows in {table}"
    yield Figure("Purge", purged.count / purged.seconds, "{:,.0f} workflows/s")
    longest = f"Longest of its {len(transactions):,} locking transactions"
    yield Figure(longest, max(transactions) * 1000, "{:.0f} ms", at_most=200)
    yield Figure(f"Slowest of {len(trips):,} 3-step workflows during the purge", max(trips), "{:.3f} s")
    yield Figure(
        f"Growth of the purging process over the first {EARLY:.0%}", purged.early_growth, "{:.1f} MB"
    )
    yield Figure("Its further growth over the rest", purged.late_growth, "{:.1f} MB", at_most=2)


def _purge(database_url, older_than, expected):
    """Runs in a process of its own, so that its memory is the purge's alone."""
    with closing(Queuety(database_url=database_url)) as queuety:
        queuety.list_workflows(limit=1)
        before = early = peak = megabytes("self", "VmRSS")

        def note_memory(purged):
            nonlocal early, peak
            peak = max(peak, megabytes("self", "VmRSS"))
            if purged <= expected * EARLY:
                early = peak

        start = time.perf_counter()
        count = queuety.purge(older_than, progress=note_memory)
        return Purged(count, time.perf_counter() - start, early - before, peak - early)
