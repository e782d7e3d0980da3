"""Whether a large fan-out costs more per item than a small one, and what it does to its neighbours."""

import time
from statistics import median
from typing import NamedTuple

from benchmarks.scale import steps
from benchmarks.scale.figure import Figure
from benchmarks.scale.site import PATIENCE, open_site
from tests.support.waiting import wait_until

SMALL, MANY_ITEMS, MANY_CHILDREN = 1_000, 50_000, 10_000
SMALL_RUNS = 3
PROBE_PAUSE = 0.1


class Run(NamedTuple):
    ms_per_item: float
    trips: list[float]


def for_each(scaled):
    small, large = scaled(SMALL), scaled(MANY_ITEMS)
    with open_site() as site:
        builder = site.queuety.workflow("for_each").for_each("items", steps.item, "results")
        builder = builder.then(steps.report)
        before = site.memory("VmRSS")

        def run(size):
            return _run(site, builder, size, lambda state: state["results"]["results"], probe=site.chain(3))

        base, measured = median(run(small).ms_per_item for _ in range(SMALL_RUNS)), run(large)
        peaks = site.memory("VmHWM")
    yield from _costs("`for_each`", "item", "items", (small, base), (large, measured.ms_per_item))
    trips = f"Slowest of {len(measured.trips):,} 3-step workflows during the {large:,} items"
    yield Figure(trips, max(measured.trips), "{:.3f} s", at_most=1)
    growth = max(peaks[pid] - size for pid, size in before.items())
    yield Figure("Peak growth of any worker process", growth, "{:.0f} MB", at_most=150)


def children(scaled):
    small, large = scaled(SMALL), scaled(MANY_CHILDREN)
    with open_site() as site:
        child = site.queuety.workflow("child").then(steps.add_key)
        builder = site.queuety.workflow("parent").start_workflows("items", child, "ids")
        builder = builder.wait_for_workflows("ids", result_key="results").then(steps.report)

        def cost(size):
            return _run(site, builder, size, lambda state: state["results"]).ms_per_item

        base, measured = median(cost(small) for _ in range(SMALL_RUNS)), cost(large)
    yield from _costs("Starting and waiting", "child", "children", (small, base), (large, measured))


def _run(site, builder, size, results_in, probe=None):
    """Time one workflow over `size` items, and meanwhile one `probe` after another."""
    trips = []
    start = time.time()
    workflow_id = builder.dispatch({"items": list(range(size))})

    def probe_and_look():
        trips.append(site.time(probe))
        return site.report_of(workflow_id, PROBE_PAUSE)

    if probe:
        report = wait_until(probe_and_look, f"{size:,} items", timeout=PATIENCE, interval=0)
    else:
        report = site.wait_for(workflow_id)
    results = results_in(site.queuety.result(workflow_id, timeout=PATIENCE))
    assert len(results) == size, f"{size:,} items gave {len(results):,} results"
    return Run((report.at - start) / size * 1000, trips)


def _costs(subject, unit, units, small, large):
    for size, cost in (small, large):
        yield Figure(f"{subject}, per {unit}, with {size:,} {units}", cost, "{:.2f} ms")
    ratio = large[1] / small[1]
    yield Figure(f"{subject}, per {unit}, {large[0]:,} against {small[0]:,}", ratio, "{:.2f}x", at_most=1.5)
