"""Whether a million finished workflows slow down looking, working or purging."""

import itertools
import random
import time
from statistics import median
from typing import NamedTuple
from urllib.request import urlopen

from benchmarks.figures import CHAINS
from benchmarks.scale import steps
from benchmarks.scale.copies import multiply
from benchmarks.scale.figure import Figure
from benchmarks.scale.purging import purge_under_traffic
from benchmarks.scale.site import DATABASE, open_site
from tests.support.waiting import wait_until

FINISHED = 1_000_000
STATUS_SAMPLES, PAGE_SAMPLES, ROUNDS = 1_000, 20, 3
DAY = 86_400

# The originals: 500 workflows, with the children.
ORDERS, EMAILS, FAILURES, CANCELLATIONS, CHILDREN = 100, 300, 25, 15, 59


class Crowd(NamedTuple):
    ids: list[int]
    key: str
    parent: int


def million(scaled):
    with open_site() as site:
        crowd = fill(site, scaled(FINISHED))
        finished = site.value("SELECT COUNT(finished_at) FROM queuety_workflows")
        yield Figure("Finished workflows", finished)
        yield Figure("Rows of history", site.value("SELECT COUNT(*) FROM queuety_history"))
        pick = random.Random(0)
        statuses = [
            _ms(site.queuety.workflow_status, each) for each in pick.choices(crowd.ids, k=STATUS_SAMPLES)
        ]
        yield Figure("`workflow_status`, median", median(statuses), "{:.2f} ms", at_most=5)
        yield _slowest_list(site, crowd)
        yield from _pages(site, pick.choices(crowd.ids, k=PAGE_SAMPLES))
        length, workflows = CHAINS["chain10"]
        seconds = median(site.time(site.chain(length), scaled(workflows)) for _ in range(ROUNDS))
        yield Figure("`chain10` beside them", length * scaled(workflows) / seconds, "{:,.0f} steps/s")
        yield from purge_under_traffic(site, DAY, finished)


def fill(site, count):
    """Run the originals, make them a month old, and copy them up to `count` or just over."""
    queuety = site.queuety
    # These two come first and are not copied, so a scan from the newest would find them last.
    queuety.pause_workflow(queuety.workflow("paused").delay(DAY).then(steps.add_key).dispatch())
    rare = queuety.workflow("rare").then(steps.add_key).dispatch()
    parent = _run_originals(queuety)
    unsettled = "SELECT COUNT(*) FROM queuety_workflows WHERE finished_at IS NULL OR cleanup <> 'done'"
    wait_until(lambda: site.value(unsettled) == 1, "all but the paused workflow to finish", interval=0.1)
    month = 30 * DAY * 10**6
    aged = f"created_at = created_at - {month}, finished_at = finished_at - {month}"
    site.mysql.execute(f"UPDATE queuety_workflows SET {aged}", database=DATABASE)
    originals = [each.workflow_id for each in queuety.list_workflows(limit=1_000) if each.workflow_id > rare]
    offsets = multiply(site, min(originals), max(originals), sets=max(2, -(-count // len(originals))))
    ids = sorted(each + offset for offset in offsets for each in originals)
    site.failures_expected_up_to = ids[-1]
    crowd = Crowd(ids, key=f"{offsets[1]}-order-0", parent=parent + offsets[1])
    [keyed] = queuety.list_workflows(idempotency_key=crowd.key)
    assert keyed.idempotency_key == crowd.key, "A copy has the original's key"
    parents = [each.parent_workflow_id for each in queuety.list_workflows(parent=crowd.parent, limit=1_000)]
    assert parents == [crowd.parent] * CHILDREN, "A copy has not got its own children"
    return crowd


def _run_originals(queuety):
    """Return the id of the one that has children."""
    order = queuety.workflow("order").then(steps.add_key).then(steps.add_key).then(steps.add_key)
    email = queuety.workflow("email").then(steps.add_key)
    refund = queuety.workflow("refund").then(steps.add_key).then(steps.fail)
    reminder = queuety.workflow("reminder").delay(DAY).then(steps.add_key)
    for number in range(ORDERS):
        order.dispatch({"order": number}, idempotency_key=f"order-{number}")
    for number in range(EMAILS):
        email.dispatch({"user": number})
    for number in range(FAILURES):
        refund.dispatch({"order": number})
    for number in range(CANCELLATIONS):
        queuety.cancel_workflow(reminder.dispatch({"user": number}))
    return (
        queuety.workflow("campaign")
        .start_workflows("items", email)
        .dispatch({"items": list(range(CHILDREN))})
    )


def filter_combinations(crowd):
    """Each filter is left out, or has a common, a rare or an absent value."""
    choices = {
        "status": ["completed", "failed", "paused", "waiting_for_signal"],
        "name": ["email", "refund", "rare", "absent"],
        "idempotency_key": [crowd.key, "absent"],
        "parent": [crowd.parent, crowd.ids[-1]],
        "before": [crowd.ids[len(crowd.ids) // 2], crowd.ids[len(crowd.ids) // 100]],
    }
    for values in itertools.product(*([None, *each] for each in choices.values())):
        yield {name: value for name, value in zip(choices, values, strict=True) if value is not None}


def _slowest_list(site, crowd):
    timed = [
        (median(_ms(site.queuety.list_workflows, **filters) for _ in range(ROUNDS)), filters)
        for filters in filter_combinations(crowd)
    ]
    slowest, filters = max(timed, key=lambda each: each[0])
    shown = ", ".join(f"{name}={value!r}" for name, value in filters.items())
    return Figure(
        f"Slowest of {len(timed)} kinds of list: `list_workflows({shown})`", slowest, "{:.1f} ms", at_most=50
    )


def _pages(site, ids):
    filters = [
        "",
        "status=completed",
        "status=failed",
        "name=email",
        "name=rare",
        "status=completed&name=email",
    ]
    pages = {
        "/workflows": [f"/workflows?{query}" for query in filters],
        "/workflows/<id>": [f"/workflows/{each}" for each in ids],
    }
    with site.flower() as address:
        for page, paths in pages.items():
            first, *later = [_ms(load_page, address + path) for path in paths]
            yield Figure(f"Flower's `{page}`, first load", first, "{:.0f} ms", at_most=300)
            yield Figure(
                f"Flower's `{page}`, slowest of {len(later)} more", max(later), "{:.0f} ms", at_most=300
            )


def load_page(url):
    with urlopen(url, timeout=60) as response:
        assert b"/workflows" in response.read(), f"{url} is not a page of the Workflows tab"


def _ms(call, *arguments, **keywords):
    start = time.perf_counter()
    call(*arguments, **keywords)
    return (time.perf_counter() - start) * 1000
