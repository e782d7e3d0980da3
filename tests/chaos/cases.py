"""The mix of workflows, each with the endings that are right for it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from tests.chaos import steps


@dataclass
class Ending:
    """`stages` are the ledger's entries in order. Those within one stage may come in any order."""

    changes: dict
    stages: list = field(default_factory=list)
    status: str = "completed"
    cleanup: str | None = None
    error: str | None = None


@dataclass
class Case:
    builder: object
    endings: list
    payload: dict = field(default_factory=dict)
    children: int = 0
    follow_up: Callable | None = None  # Called with the client and the id, some time after the dispatch.
    workflow_id: int | None = None


def in_turn(*entries):
    return [[entry] for entry in entries]


def quiet_chain(flow, random):
    builder = flow.then(steps.note, "a").then(steps.note, "b").then(steps.note, "c")
    return Case(builder, [Ending({"trail": ["a", "b", "c"]})])


def writing_chain(flow, random):
    builder = flow.then(steps.post, "a").then(steps.post, "b")
    return Case(builder, [Ending({"trail": ["a", "b"]}, in_turn("a", "b"))])


def mixed_chain(flow, random):
    middle = random.choice([steps.post, steps.post, steps.post_slowly, steps.post_at_second_try])
    builder = flow.then(steps.note, "a").then(middle, "b").then(steps.note, "c")
    return Case(builder, [Ending({"trail": ["a", "b", "c"]}, in_turn("b"))])


def parallel(flow, random):
    names = ["branch 0", "branch 1"]
    builder = flow.parallel([steps.branch] * len(names)).then(steps.post, "joined")
    return Case(builder, [Ending({**dict.fromkeys(names, True), "trail": ["joined"]}, [names, ["joined"]])])


def for_each(flow, random, size=3, writes=True):
    items = list(range(size))
    builder = flow.for_each("items", steps.post_square if writes else steps.square, reducer=steps.gather)
    changes = {"squares": [item * item for item in items], "trail": ["joined"]}
    stages = [[f"item {item}" for item in items if writes], ["joined"]]
    return Case(builder.then(steps.post, "joined"), [Ending(changes, stages)], {"items": items})


def wide_for_each(flow, random):
    return for_each(flow, random, size=random.randrange(100, 160), writes=False)


def wide_writing_for_each(flow, random):
    return for_each(flow, random, size=random.randrange(100, 160))


def child(flow, random):
    builder = flow.run_workflow(flow.then(steps.post, "child")).then(steps.post, "parent")
    return Case(builder, [Ending({"trail": ["child", "parent"]}, in_turn("child", "parent"))], children=1)


def wait_for_workflows(flow, random):
    names = ["child 0", "child 1"]
    builder = flow.start_workflows("items", flow.then(steps.post_child), "child_ids")
    builder = builder.wait_for_workflows("child_ids").then(steps.post, "joined")
    ending = Ending({**dict.fromkeys(names, True), "item": 1, "trail": ["joined"]}, [names, ["joined"]])
    return Case(builder, [ending], {"items": [0, 1]}, children=2)


def signal(flow, random):
    data = {"amount": random.randrange(1000)}

    def send(queuety, workflow_id):
        queuety.signal(workflow_id, "paid", data, idempotency_key="payment")

    builder = flow.wait_for_signal("paid").then(steps.post, "a")
    return Case(builder, [Ending({"paid": data, "trail": ["a"]}, in_turn("a"))], follow_up=send)


def delay(flow, random):
    builder = flow.delay(random.choice([0.2, 1, 3])).then(steps.post, "a")
    return Case(builder, [Ending({"trail": ["a"]}, in_turn("a"))])


def loop(flow, random):
    builder = flow.then(steps.count).repeat_until("count", "passes", 3)
    return Case(builder, [Ending({"passes": 3}, in_turn("pass 1", "pass 2", "pass 3"))], {"passes": 0})


def stream(flow, random):
    return Case(flow.then(steps.Recite), [Ending({"text": "".join(steps.WORDS)}, in_turn("recited"))])


def _saga(flow):
    reserved = flow.then(steps.post, "reserve").compensate_with(steps.undo)
    return reserved.then(steps.post, "charge").compensate_with(steps.undo)


def _undone(done, **ending):
    stages = in_turn(*done, *(f"undo {name}" for name in reversed(done)), "close")
    return Ending({"trail": done}, stages, cleanup="done", **ending)


def failed_saga(flow, random):
    builder = _saga(flow).then(steps.decline).compensate_on_failure().on_failure(steps.close)
    return Case(builder, [_undone(["reserve", "charge"], status="failed", error="Declined")])


def cancelled_saga(flow, random):
    """The cancel races with the steps. However many of them ran, just those are undone."""
    builder = _saga(flow).wait_for_signal("never").on_cancel(steps.close)
    endings = [_undone(done, status="cancelled") for done in ([], ["reserve"], ["reserve", "charge"])]
    return Case(builder, endings, follow_up=lambda queuety, workflow_id: queuety.cancel_workflow(workflow_id))


WEIGHTS = {
    quiet_chain: 500,
    writing_chain: 120,
    mixed_chain: 60,
    signal: 60,
    delay: 60,
    **dict.fromkeys([parallel, child, loop, stream, failed_saga, cancelled_saga], 26),
    **dict.fromkeys([for_each, wait_for_workflows], 20),
    wide_for_each: 2,
    wide_writing_for_each: 1,
}


def draw(queuety, random, total):
    """`total` cases, among them one of every kind if there is room."""
    kinds = [*WEIGHTS, *random.choices(list(WEIGHTS), list(WEIGHTS.values()), k=total)][:total]
    random.shuffle(kinds)
    cases = [kind(queuety.workflow(kind.__name__), random) for kind in kinds]
    for number, case in enumerate(cases):
        case.payload |= {"number": number, "trail": []}
    return cases
