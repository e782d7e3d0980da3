"""Random workflows observe the same with `burst_seconds` at 0 and at its default.

Each run puts them all behind a backlog on a worker of one process. Timing, ids, the order between
workflows and the order among one fan-out's items may differ. QUEUETY_TEST_SEEDS=50 tries more seeds.
"""

import os
import random
from collections import defaultdict
from types import SimpleNamespace

import pytest

from queuety_celery import Priority
from tests.guest import shop
from tests.guest.shop import broken, clean_up, count_items, each, flaky, look, look_async, look_too, refuse
from tests.guest.support import backlog, drain, start_worker, wait_until_ready
from tests.support import ledger
from tests.support.waiting import wait_until

SEEDS = range(int(os.environ.get("QUEUETY_TEST_SEEDS", "1")))  # The first has every kind of step.
DEFINITIONS = 14
TENANTS = ["acme", "globex", "initech", None]
SUCCEEDING = [look, look, look_too, look_async, flaky, "shop.price", "shop.flaky"]
FAILING = [refuse, broken, "shop.broken"]
ALWAYS = 99  # As an item's number of failures.
# What differs between any two runs: times, ids, and which item happened to finish first.
INCIDENTAL = {"time", "pid", "workflow_id", "task_id", "key", "traceback", "winner", "started_workflow_ids"}


class RandomWorkflows:
    def __init__(self, queuety, seed):
        self.queuety, self.seed, self.random = queuety, seed, random.Random(seed)

    def dispatch(self):
        for number in range(DEFINITIONS):
            name, payload = f"s{self.seed}w{number}", {}
            flow = self.workflow(name, payload)
            with shop.acting_for(self.random.choice(TENANTS), name):
                flow.dispatch_many([{**payload, "number": n} for n in range(self.random.randint(1, 3))])

    def workflow(self, name, payload):
        pick = self.random.choice
        flow = self.queuety.workflow(name).with_priority(pick([Priority.NORMAL, *Priority]))
        for position in range(self.random.randint(1, 4)):
            add = pick([self.call, self.call, self.parallel, self.for_each, self.children])
            flow = add(flow, f"{name}_{position}", payload)
            if self.random.random() < 0.3:
                flow = flow.compensate_with(clean_up)
        if self.random.random() < 0.4:
            flow = self.failure(flow, f"{name}_end", payload).on_failure(clean_up)
            flow = flow.compensate_on_failure() if self.random.random() < 0.7 else flow
        return flow

    def call(self, flow, name, payload):
        return flow.then(self.random.choice(SUCCEEDING), name)

    def parallel(self, flow, name, payload):
        return flow.parallel(self.random.sample(SUCCEEDING[1:], self.random.randint(2, 3)), name)

    def for_each(self, flow, name, payload):
        mode = self.random.choice(["all", "all_settled", "first_success", "quorum"])
        failures = [0, 0, 1] if mode == "all" else [0, 0, 1, ALWAYS]
        items = [
            {},
            {},
            *({"failures": self.random.choice(failures)} for _ in range(self.random.randrange(6))),
        ]
        self.random.shuffle(items)
        options = {"mode": mode, "name": name, "concurrency": self.random.choice([None, None, 2])}
        if mode in ("first_success", "quorum"):
            items = [{**item, "racing": True} for item in items]
            options |= {"reducer": count_items, "quorum": 2 if mode == "quorum" else None}
        payload[name] = items
        return flow.for_each(name, self.random.choice([each, each, "shop.each"]), **options)

    def children(self, flow, name, payload):
        child = self.queuety.workflow(f"{name}_child")
        for position in range(self.random.randint(1, 2)):
            child = self.call(child, f"call_{position}", payload)
        how = self.random.choice(["run_workflow", "for_each", "start_workflows"])
        if how == "run_workflow":
            return flow.run_workflow(child, name=name)
        payload[name] = ["a", "b"]
        if how == "for_each":
            return flow.for_each(name, child, name=name)
        return flow.start_workflows(name, child, name=name)

    def failure(self, flow, name, payload):
        how = self.random.choice(["step", "step", "child", "item"])
        if how == "item":
            payload[name] = [{"racing": True}, {"failures": ALWAYS}, {"racing": True}]
            return flow.for_each(name, each, name=name)
        if how == "child":
            child = self.queuety.workflow(f"{name}_child").then(look).compensate_with(clean_up)
            return flow.run_workflow(child.then(self.random.choice(FAILING)), name=name)
        return flow.then(self.random.choice(FAILING), name)


def essence(value):
    if isinstance(value, dict):
        return {name: essence(inner) for name, inner in value.items() if name not in INCIDENTAL}
    if isinstance(value, list):
        return [essence(inner) for inner in value]
    if isinstance(value, str) and value.startswith("left by workflow"):
        return "left by a workflow"
    return value


def attempts_in(entries):
    """Each handler's entry, with all the entries from the `task_prerun` before it to the next one."""
    tasks = [[]]
    for entry in entries:
        if entry.label == "task_prerun":
            tasks.append([])
        if entry.label != "task_received":  # The worker's parent writes these, at any time.
            tasks[-1].append(entry)
    return [(entry, task) for task in tasks for entry in task if entry.label == "handler"]


def signals_around(handler, task):
    """What the receivers and the base class saw of an attempt."""
    seen = []
    for entry in task:
        facts = {"label": entry.label} if entry.label == "handler" else essence(vars(entry))
        if "kwargs" in facts and not entry.task.startswith("shop."):
            facts["kwargs"] = sorted(entry.kwargs)  # A step's are ids.
        seen.append({**facts, "same_task_id": getattr(entry, "task_id", None) == handler.task_id})
    return seen


def run(cluster, seed):
    queuety = cluster.queuety
    newest = queuety.list_workflows(limit=1)
    after = newest[0].workflow_id if newest else 0

    def workflows():
        return [each for each in queuety.list_workflows(limit=500) if each.workflow_id > after]

    with ledger.fresh_page():
        with shop.publishing(), backlog(cluster):
            RandomWorkflows(queuety, seed).dispatch()
        wait_until(lambda: all(each.settled for each in workflows()), "all to end", timeout=60, interval=0.1)
        statuses = [queuety.workflow_status(each.workflow_id) for each in workflows()]
        drain(cluster)
        entries = ledger.entries()

    names = {each.workflow_id: (each.name, each.state["number"], each.state.get("item")) for each in statuses}
    seen = SimpleNamespace(handlers={}, signals={}, order=defaultdict(list), racing=set())
    for handler, task in attempts_in(entries):
        workflow = names[handler.workflow_id]
        attempt = (workflow, handler.step, handler.index, handler.attempt, 0)
        while attempt in seen.handlers:  # A cleanup handler may have the name of its step.
            attempt = (*attempt[:-1], attempt[-1] + 1)
        seen.handlers[attempt] = essence(vars(handler))
        seen.signals[attempt] = signals_around(handler, task)
        if getattr(handler, "item", {}).get("racing"):
            seen.racing.add(attempt)
        if handler.index is None:
            seen.order[workflow].append(attempt)
    seen.outcomes = {
        names[each.workflow_id]: (
            each.status,
            each.cleanup,
            each.error and each.error.type,
            essence(each.state),
        )
        for each in statuses
    }
    ((seen.most_workflows_in_a_commit,),) = cluster.sql(
        "SELECT COUNT(DISTINCT workflow_id) AS workflows FROM queuety_history"
        " WHERE event = 'step_completed' AND workflow_id > %s"
        " GROUP BY transaction_id ORDER BY workflows DESC LIMIT 1",
        [after],
    )
    return seen


@pytest.fixture(scope="module")
def clusters(make_shop):
    clusters = make_shop(burst_seconds=0), make_shop()
    for worker in [start_worker(cluster, "shop", wait=False) for cluster in clusters]:
        wait_until_ready(worker)
    return clusters


@pytest.fixture(scope="module", params=SEEDS, ids="seed {}".format)
def runs(request, clusters):
    return [run(cluster, request.param) for cluster in clusters]


def differences(runs, what):
    """By attempt. Once a fan-out is decided its other items need not start, so one run may lack those."""
    alone, shared = (getattr(each, what) for each in runs)
    optional = (runs[0].racing | runs[1].racing) - (alone.keys() & shared.keys())
    return {
        attempt: (alone.get(attempt), shared.get(attempt))
        for attempt in {**alone, **shared}
        if alone.get(attempt) != shared.get(attempt) and attempt not in optional
    }


def test_only_the_default_shares_commits(runs):
    alone, shared = runs
    assert alone.most_workflows_in_a_commit == 1
    assert shared.most_workflows_in_a_commit > 1


def test_the_workflows_take_the_same_steps_to_the_same_ends(runs):
    alone, shared = runs
    assert shared.order == alone.order
    assert shared.outcomes == alone.outcomes
    assert {outcome[0] for outcome in alone.outcomes.values()} >= {"completed", "failed"}


def test_the_handlers_observe_the_same(runs):
    assert differences(runs, "handlers") == {}


def test_the_signal_receivers_and_the_base_class_observe_the_same(runs):
    assert differences(runs, "signals") == {}


def test_every_attempt_has_the_request_id_of_its_own_dispatch(runs):
    for seen in runs:
        for ((name, _, _), *_), facts in seen.handlers.items():
            assert facts["request_id"] == name.split("_")[0]
