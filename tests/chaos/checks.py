"""Comparing what happened with what should have."""

from collections import Counter, defaultdict
from itertools import chain, islice

from queuety_celery import WorkflowNotFound
from tests.chaos.watch import UNFINISHED


def find_problems(cluster, cases):
    ledger = defaultdict(list)
    for number, entry in cluster.sql("SELECT number, entry FROM ledger ORDER BY id"):
        ledger[number].append(entry)
    for number, case in enumerate(cases):
        try:
            status = cluster.queuety.workflow_status(case.workflow_id)
        except WorkflowNotFound:
            yield f"lost: workflow {case.workflow_id}"
            continue
        for kind, detail in _compare(case, status, ledger[number]):
            yield f"{kind}: workflow {case.workflow_id} ({status.name}) {detail}"

    for workflow_id, status in cluster.sql(f"SELECT id, status FROM queuety_workflows WHERE {UNFINISHED}"):
        yield f"stuck: workflow {workflow_id} is {status}, or its cleanup is running"
    for job in cluster.sql("SELECT workflow_id, label, phase FROM queuety_jobs"):
        yield f"stuck: a job is left, {job}"
    [(found,)] = cluster.sql("SELECT COUNT(*) FROM queuety_workflows")
    if found != (expected := sum(1 + case.children for case in cases)):
        yield f"wrong count: {found} workflows with their children, not {expected}"


def _compare(case, status, entries):
    state = {key: value for key, value in status.state.items() if key != "child_ids"}
    outcome = (status.status, status.cleanup, status.error and status.error.message)
    # Where a cancel races with the steps, the ledger tells which of the endings came about.
    ending = min(case.endings, key=lambda ending: abs(sum(map(len, ending.stages)) - len(entries)))
    if outcome != (ending.status, ending.cleanup, ending.error):
        yield "wrong outcome", f"ended as {outcome}"
    if state != case.payload | ending.changes:
        yield "wrong state", f"has {state}, not {case.payload | ending.changes}"

    written, expected = Counter(entries), Counter(chain(*ending.stages))
    if extra := written - expected:
        yield "extra rows", f"wrote {list(extra.elements())}"
    if missing := expected - written:
        yield "missing rows", f"did not write {list(missing.elements())}"
    rest = iter(entries)
    if written == expected and any(set(islice(rest, len(stage))) != set(stage) for stage in ending.stages):
        yield "out of order", f"wrote {entries}"
