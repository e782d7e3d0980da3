"""What sleeping workflows cost, and how punctually they wake."""

import time
from statistics import median

from benchmarks.figures import CHAINS
from benchmarks.scale import steps
from benchmarks.scale.copies import multiply
from benchmarks.scale.figure import Figure
from benchmarks.scale.site import open_site
from tests.support.waiting import wait_until

SLEEPERS, ORIGINAL_TRIOS = 100_000, 100
ROUNDS = 7
DELAY, DELAY_SAMPLES = 2, 20
STAGGER = 0.27  # Leaves the workers idle between samples, and spreads those over a reconciler's period.
DAY = 86_400


def sleepers(scaled):
    with open_site() as empty, open_site() as crowded:
        last_signal_wait, its_waiter = _put_to_sleep(crowded, scaled(SLEEPERS))
        asleep = crowded.value("SELECT COUNT(*) FROM queuety_workflows WHERE finished_at IS NULL")
        yield Figure("Workflows asleep in delays, signal waits and workflow waits", asleep)
        yield from _what_they_hold(crowded)
        without, beside = _chain10_by_turns([empty, crowded], scaled)
        # A copy that could not wake would be no sleeper.
        crowded.queuety.signal(last_signal_wait, "wake")
        crowded.wait_for(its_waiter, timeout=30)
    yield Figure("`chain10` without them", without, "{:,.0f} steps/s")
    yield Figure("`chain10` beside them", beside, "{:,.0f} steps/s")
    yield Figure("`chain10` slowed by", 1 - beside / without, "{:.1%}", at_most=0.15)


def delay(scaled):
    with open_site() as site:
        builder = site.queuety.workflow("delay").then(steps.note_time).delay(DELAY).then(steps.report)
        ids = []
        for _ in range(scaled(DELAY_SAMPLES)):
            ids.append(builder.dispatch())
            time.sleep(STAGGER)
        ends = {each: site.wait_for(each).at for each in ids}
        samples = [end - site.queuety.result(each, timeout=30)["noted_at"] for each, end in ends.items()]
    subject = f"A {DELAY} s delay, {{}} of {len(samples)}"
    yield Figure(subject.format("shortest"), min(samples), "{:.3f} s", at_least=DELAY)
    yield Figure(subject.format("longest"), max(samples), "{:.3f} s", at_most=DELAY + 0.2)


def _put_to_sleep(site, count):
    """Dispatch a few trios and copy them, up to `count` or just over. Return the last copy's two waits."""
    workflow = site.queuety.workflow
    in_delay = workflow("in_delay").delay(DAY).then(steps.report)
    in_signal_wait = workflow("in_signal_wait").wait_for_signal("wake", timeout=DAY).then(steps.report)
    in_workflow_wait = workflow("in_workflow_wait").wait_for_workflow("target").then(steps.report)
    ids = []
    while len(ids) < min(count, 3 * ORIGINAL_TRIOS):
        ids += [in_delay.dispatch(), target := in_signal_wait.dispatch()]
        ids.append(in_workflow_wait.dispatch({"target": target}))
    for each in ids:
        wait_until(lambda each=each: site.queuety.workflow_status(each).wait_type, f"workflow {each} to wait")
    offsets = multiply(site, ids[0], ids[-1], sets=-(-count // len(ids)))
    return [each + offsets[-1] for each in ids[-2:]]


def _what_they_hold(site):
    """Watch the broker and the leases until a whole pass of the reconciler has gone by."""
    passes, leased = set(), []

    def a_whole_pass_is_over():
        leased.append(site.value("SELECT COUNT(*) FROM queuety_jobs WHERE phase = 'leased'"))
        passes.add(site.value("SELECT MAX(ran_at) FROM queuety_reconciler"))
        return len(passes) > 2

    with site.redis.client() as broker:

        def published():
            return broker.info("commandstats")["cmdstat_lpush"]["calls"]

        before = published()
        wait_until(a_whole_pass_is_over, "the reconciler's passes", timeout=60, interval=0.1)
        sent = published() - before
        held = sum(broker.llen(queue) for queue in broker.scan_iter(_type="list")) + broker.hlen("unacked")
    yield Figure("Broker messages that they hold or cause", held + sent, at_most=0)
    yield Figure("Jobs that they keep leased", max(leased), at_most=0)


def _chain10_by_turns(sites, scaled):
    """Each site's median steps per second. One worker runs at a time, so each pays for its own reconciler."""
    length, workflows = CHAINS["chain10"]
    rates = {site: [] for site in sites}
    for site in sites:
        site.worker.freeze()
    for number in range(ROUNDS):
        for site in reversed(sites) if number % 2 else sites:
            site.worker.thaw()
            rates[site].append(length * scaled(workflows) / site.time(site.chain(length), scaled(workflows)))
            site.worker.freeze()
    for site in sites:
        site.worker.thaw()
    return [median(rates[site]) for site in sites]
