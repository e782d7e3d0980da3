"""How long work stands still after a death or a lost hint, at the default settings."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

from benchmarks.scale import steps
from benchmarks.scale.figure import Figure
from benchmarks.scale.site import DATABASE, open_site
from queuety_celery import Queuety
from tests.support.waiting import wait_until

SAMPLES = 10
RESTART_SECONDS, RESEND_SECONDS = 40, 15


def recovery(scaled):
    samples = scaled(SAMPLES)
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        measuring = {
            name: threads.submit(measure, stack.enter_context(open_site()), samples)
            for name, measure in SETUPS.items()
        }
        measured = {name: future.result() for name, future in measuring.items()}
    for setup, (restarts, resends) in measured.items():
        for subject, seconds, target in [
            ("A killed process's step restarts", restarts, RESTART_SECONDS),
            ("A step whose hint was lost starts", resends, RESEND_SECONDS),
        ]:
            yield Figure(f"{subject}, {setup}, soonest of {samples}", min(seconds), "{:.1f} s")
            yield Figure(f"{subject}, {setup}, latest of {samples}", max(seconds), "{:.1f} s", at_most=target)


def _with_beat(site, samples):
    with site.beat():
        _wait_for_a_pass_by_beat(site)
        return _measure(site, samples)


def _as_beat_dies(site, samples):
    """The longest gap between two passes: the workers have yet to notice that they must stand in."""
    with site.beat():
        _wait_for_a_pass_by_beat(site)
    return _measure(site, samples)


def _wait_for_a_pass_by_beat(site):
    wait_until(lambda: site.queuety.health().reconciled_by_beat, "a pass by beat", interval=0.1, timeout=30)


def _measure(site, samples):
    """Spread deaths and lost hints over one period of the reconciler. Return the seconds that each cost."""
    dying = site.queuety.workflow("dying").then(steps.die_once)
    killed, lost_at = [], {}
    # A client without a Celery app commits like any other, and sends no hint.
    with closing(Queuety(database_url=site.mysql.url(DATABASE))) as mute:
        unhinted = mute.workflow("unhinted").then(steps.report)
        for _ in range(samples):
            killed.append(dying.dispatch())
            start = time.time()
            lost_at[unhinted.dispatch()] = start
            time.sleep(mute.settings.reconcile_seconds / samples)
    deaths = [site.wait_for(each, timeout=60).at for each in killed]
    restarts = [site.wait_for(each, timeout=60).at - at for each, at in zip(killed, deaths, strict=True)]
    return restarts, [site.wait_for(each, timeout=60).at - at for each, at in lost_at.items()]


SETUPS = {"with beat": _with_beat, "as beat dies": _as_beat_dies, "without beat": _measure}
