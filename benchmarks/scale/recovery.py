"""How long work stands still after a death or a lost hint, at the default settings."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial

from benchmarks.scale import steps
from benchmarks.scale.figure import Figure
from benchmarks.scale.site import DATABASE, open_site
from queuety_celery import Queuety
from tests.support.waiting import wait_until

SAMPLES = 10
PROCESS_SECONDS, WORKER_SECONDS, RESEND_SECONDS = 5, 40, 15
DOOMED = "doomed"


def recovery(scaled):
    samples = scaled(SAMPLES)
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        measuring = {
            name: threads.submit(_on_its_own_site(stack, setup, samples)) for name, setup in SETUPS.items()
        }
        measured = {name: future.result() for name, future in measuring.items()}
    for setup, (processes, workers, resends) in measured.items():
        for subject, seconds, target in [
            ("A killed pool process's step restarts", processes, PROCESS_SECONDS),
            ("A killed worker's step restarts", workers, WORKER_SECONDS),
            ("A step whose hint was lost starts", resends, RESEND_SECONDS),
        ]:
            yield Figure(f"{subject}, {setup}, soonest of {samples}", min(seconds), "{:.1f} s")
            yield Figure(f"{subject}, {setup}, latest of {samples}", max(seconds), "{:.1f} s", at_most=target)


def _on_its_own_site(stack, setup, samples):
    """`doomed` holds a second worker, with a slot for each sample. Closing it kills that worker."""
    site, doomed = stack.enter_context(open_site()), stack.enter_context(ExitStack())
    doomed.enter_context(site.extra_worker(DOOMED, samples))
    site.queuety.result(site.chain(1).on_queue(DOOMED).dispatch(), timeout=60)
    return partial(setup, site, doomed, samples)


def _with_beat(site, doomed, samples):
    with site.beat():
        _wait_for_a_pass_by_beat(site)
        return _measure(site, doomed, samples)


def _as_beat_dies(site, doomed, samples):
    """The longest gap between two passes: the workers have yet to notice that they must stand in."""
    with site.beat():
        _wait_for_a_pass_by_beat(site)
    return _measure(site, doomed, samples)


def _wait_for_a_pass_by_beat(site):
    wait_until(lambda: site.queuety.health().reconciled_by_beat, "a pass by beat", interval=0.1, timeout=30)


def _measure(site, doomed, samples):
    """Spread deaths and lost hints over one period of the reconciler. Return the seconds that each cost."""
    dying = site.queuety.workflow("dying").then(steps.die_once)
    hanging = site.queuety.workflow("hanging").then(steps.hang_once, queue=DOOMED)
    hung, lost_at = [], {}
    # A client without a Celery app commits like any other, and sends no hint.
    with closing(Queuety(database_url=site.mysql.url(DATABASE))) as mute:
        unhinted = mute.workflow("unhinted").then(steps.report)
        for _ in range(samples):
            hung.append(hanging.dispatch())
            start = time.time()
            lost_at[unhinted.dispatch()] = start
            time.sleep(mute.settings.reconcile_seconds / samples)
    hung_at = _next_reports(site, hung)
    doomed.close()  # Too soon for a renewal, so each lease runs its whole length from its step's start.
    with site.extra_worker(DOOMED):
        resends = _seconds_since(site, lost_at)
        # Only now: a restarted step is late, and a worker that is late would find the unhinted jobs too.
        processes = []
        for _ in range(samples):
            processes += _seconds_since(site, _next_reports(site, [dying.dispatch()]))
        return processes, _seconds_since(site, hung_at), resends


def _seconds_since(site, began):
    """From each workflow's time in `began` until its next report."""
    return [at - began[each] for each, at in _next_reports(site, began).items()]


def _next_reports(site, workflow_ids):
    return {each: site.wait_for(each, timeout=60).at for each in workflow_ids}


SETUPS = {"with beat": _with_beat, "as beat dies": _as_beat_dies, "without beat": _measure}
