"""The work of `breadth`. Each function takes a site and a size, and returns the seconds that it took."""

import asyncio
import json
import time
from functools import partial, reduce

from celery import chain, chord

from benchmarks.scale import steps
from benchmarks.scale.million import load_page
from tests.support.waiting import wait_until

PATIENCE = 30
APP = "benchmarks.scale.worker"


def run(site, builder, payload=None, meanwhile=lambda workflow_id: None):
    """Return the workflow's id, and the seconds from its dispatch until a last step reads the clock."""
    builder = builder.then(steps.report)
    start = time.time()
    workflow_id = builder.dispatch(payload)
    meanwhile(workflow_id)
    seconds = site.wait_for(workflow_id, PATIENCE).at - start
    site.queuety.result(workflow_id, PATIENCE)
    return workflow_id, seconds


def seconds_of(call, *arguments, **keywords):
    start = time.perf_counter()
    call(*arguments, **keywords)
    return time.perf_counter() - start


def _child(site):
    return site.queuety.workflow("child").then(steps.note_time)


def _repeated(site, add, size):
    return reduce(add, range(size), site.queuety.workflow("repeated"))


def in_a_row(add):
    """`add(builder, number)` is applied `size` times."""
    return lambda site, size: run(site, _repeated(site, add, size), {"number": 0})[1]


def over_items(build):
    """`build(builder, child)` works on `size` items."""

    def measure(site, size):
        return run(site, build(site.queuety.workflow("items"), _child(site)), {"items": list(range(size))})[1]

    return measure


def limited(**limit):
    return over_items(lambda builder, _: builder.for_each("items", steps.item, **limit))


def parallel(site, size):
    return run(site, site.queuety.workflow("parallel").parallel([steps.note_time] * size))[1]


def run_workflow(site, size):
    return run(site, _repeated(site, lambda builder, _: builder.run_workflow(_child(site)), size))[1]


def loop(site, size):
    return _loop(site, size)[1]


def _loop(site, size):
    builder = site.queuety.workflow("loop").then(steps.count).repeat_until("count", "enough")
    return run(site, builder.max_transitions(2 * size + 1), {"size": size})


def signals(site, size):
    def send(workflow_id):
        for _ in range(size):
            site.queuety.signal(workflow_id, "go")

    return run(site, _repeated(site, lambda builder, _: builder.wait_for_signal("go"), size), meanwhile=send)[
        1
    ]


def approvals(site, size):
    builder = site.queuety.workflow("approval").wait_for_approval()
    return sum(run(site, builder, meanwhile=site.queuety.approve_workflow)[1] for _ in range(size))


def compensations(site, size):
    builder = _repeated(
        site, lambda each, _: each.then(steps.note_time).compensate_with(steps.note_time), size
    )
    builder = builder.wait_for_signal("never").on_cancel(steps.report)
    workflow_id = builder.dispatch()
    wait_until(lambda: site.queuety.workflow_status(workflow_id).wait_type, "the wait", timeout=PATIENCE)
    start = time.time()
    site.queuety.cancel_workflow(workflow_id)
    return site.wait_for(workflow_id, PATIENCE).at - start


def canvas_chain(site, size):
    return run(site, site.queuety.from_canvas(chain(*[steps.echo.si(n) for n in range(size)]), "chain"))[1]


def canvas_chord(site, size):
    canvas = chord([steps.echo.s(n) for n in range(size)], steps.echo.s())
    return run(site, site.queuety.from_canvas(canvas, "chord"))[1]


def state(site, kilobytes):
    builder = _repeated(site, lambda each, _: each.then(steps.rewrite), 3)
    return run(site, builder, {"text": "0123456789" * 100 * kilobytes})[1]


def records(site, count):
    builder = _repeated(site, lambda each, _: each.then(steps.add_key), 3)
    rows = [{"id": n, "name": f"item {n}", "price": n * 1.5, "tags": ["a", "b"]} for n in range(count)]
    return run(site, builder, {"rows": rows})[1]


def adispatch(site, size):
    builder = site.chain(1)

    async def one_by_one():
        return [await builder.adispatch() for _ in range(size)]

    start = time.time()
    return max(site.wait_for(each, PATIENCE).at for each in asyncio.run(one_by_one())) - start


def with_history(call):
    """Times `call(queuety, workflow_id)` alone, on a finished loop of `size` passes."""
    return lambda site, size: seconds_of(call, site.queuety, _loop(site, size)[0])


def timeline(queuety, workflow_id):
    page = queuety.workflow_timeline(workflow_id)
    while page:
        page = queuety.workflow_timeline(workflow_id, after=page[-1].id)


def export(queuety, workflow_id):
    json.dumps(queuety.export_workflow(workflow_id))


def fork(site, size):
    workflow_id, _ = _loop(site, size)
    start = time.time()
    return site.wait_for(site.queuety.fork_workflow(workflow_id, "count"), PATIENCE).at - start


def command(name, site, size):
    arguments = ["--limit", size] if name == "list" else [_loop(site, size)[0]]
    return seconds_of(site.python, "-m", "queuety_celery.cli", "-A", APP, name, *arguments)


def workflow_page(address, site, size):
    return seconds_of(load_page, f"{address}/workflows/{_loop(site, size)[0]}")


def list_page(address, site, size):
    name = f"listed-{time.time_ns()}"
    for each in site.queuety.workflow(name).then(steps.report).dispatch_many([{}] * size):
        site.wait_for(each, PATIENCE)
    return seconds_of(load_page, f"{address}/workflows?name={name}")


# The name, the unit, the usual size, and the work.
FEATURES = [
    ("`then`", "steps", 50, in_a_row(lambda builder, _: builder.then(steps.note_time))),
    (
        "`goto`",
        "jumps",
        20,
        in_a_row(lambda builder, n: builder.goto(f"s{n}").then(steps.note_time, f"s{n}")),
    ),
    ("`delay` of 1 ms", "delays", 10, in_a_row(lambda builder, _: builder.delay(0.001))),
    ("`repeat_until`", "passes", 200, loop),
    ("`parallel`", "branches", 20, parallel),
    ("`for_each`", "items", 200, limited()),
    (
        "`for_each` of children",
        "items",
        20,
        over_items(lambda builder, child: builder.for_each("items", child)),
    ),
    ("`run_workflow`", "children", 10, run_workflow),
    (
        "`start_workflows` and `wait_for_workflows`",
        "children",
        30,
        over_items(
            lambda builder, child: builder.start_workflows("items", child, "ids").wait_for_workflows("ids")
        ),
    ),
    ("`wait_for_signal`", "signals", 20, signals),
    ("`wait_for_approval`", "workflows", 10, approvals),
    ("Compensating a cancel", "steps", 10, compensations),
    ("Tasks as steps", "tasks", 50, in_a_row(lambda builder, _: builder.then(steps.increment))),
    ("`from_canvas`, a chain", "tasks", 20, canvas_chain),
    ("`from_canvas`, a chord", "tasks", 20, canvas_chord),
    ("`rate_limit`", "items", 30, limited(rate_limit="10000/s")),
    ("`concurrency_limit`", "items", 30, limited(concurrency_limit=10)),
    *[("State through three steps", "KB", size, state) for size in (1, 50, 500)],
    ("State of small dicts, through three steps", "dicts", 7_000, records),
    ("`adispatch`", "workflows", 50, adispatch),
    ("`workflow_timeline`", "passes", 100, with_history(timeline)),
    ("`export_workflow`", "passes", 100, with_history(export)),
    ("`fork_workflow`", "passes", 100, fork),
    ("`queuety status`", "passes", 50, partial(command, "status")),
    ("`queuety timeline`", "passes", 50, partial(command, "timeline")),
    ("`queuety list`", "rows", 50, partial(command, "list")),
]
