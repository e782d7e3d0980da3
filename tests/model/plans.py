"""Random workflows as plain data, which both the reference and the builder read."""

from dataclasses import dataclass, field
from itertools import count

from hypothesis import strategies as st

# The clock moves a tick at a time and every duration ends between two, so real time decides nothing.
TICK = 100
END = "END"
WAITS = ("signal", "signals", "approval", "decision", "input", "workflow", "workflows", "group")
LEAVES = ("then", "stream", "parallel", "for_each", "goto", "repeat", "delay", *WAITS)
KINDS = (*LEAVES, "run_workflow", "start")
LISTS = {f"{level}{size}": list(range(size)) for level in "xy" for size in range(5)}
PAYLOAD = {"done": False, "order": 1, **LISTS}


@dataclass
class Step:
    kind: str
    name: str
    compensated: bool = False
    result_key: str | None = None
    parts: list = field(default_factory=list)  # Each a plan, or None for a handler.
    items: str | None = None
    mode: str = "all"
    quorum: int | None = None
    concurrency: int | None = None
    collect: bool = True
    handler: bool = False  # A reducer, or a repeat's condition.
    limited: bool = False
    until: bool = True
    target: str | None = None
    exit: str | None = None  # Where a jump, a time-out or an exhausted loop leads.
    passes: int = 1
    seconds: int | None = None
    filter: str | None = None
    inherit: bool = True

    @property
    def does_work(self):
        return self.kind in ("then", "stream") or bool(self.parts or self.handler)

    def __repr__(self):
        blank = vars(Step("", ""))
        return f"Step({', '.join(f'{k}={v!r}' for k, v in vars(self).items() if v != blank[k])})"


@dataclass
class Plan:
    name: str
    steps: list
    attempts: int = 2
    backoff: int = 0
    max_transitions: int = 12
    compensate_on_failure: bool = False
    on_cancel: bool = False
    on_failure: bool = False
    deadline: int | None = None
    prune: int | None = None

    @property
    def has_compensations(self):
        parts = [part for step in self.steps if step.kind != "start" for part in step.parts if part]
        return any(step.compensated for step in self.steps) or any(part.has_compensations for part in parts)

    def family(self):
        yield self
        for part in (part for step in self.steps for part in step.parts if part):
            yield from part.family()


PEER = Plan("peer", [Step("then", "s0")])


@st.composite
def plans(draw):
    numbers = count()

    def pick(*choices):
        return choices[draw(_INDEXES[len(choices)])]

    # Most corners lie where children, failures and cleanup meet, so some plans have little else.
    saga = pick(False, False, True)

    def plan(depth):
        kinds = []
        for _ in range(pick(1, 1, 2) if depth else pick(1, 2, 3, 4)):
            nesting = ("run_workflow", "run_workflow", "start") if depth < 2 else ()
            kind = pick(*["then"] * (4 + 5 * depth), "parallel", "for_each", "for_each", *LEAVES, *nesting)
            if saga:
                kind = pick("then", "then", *("run_workflow", "parallel", "for_each")[: 3 * (depth < 2)])
            if kind in ("workflows", "group"):
                kinds += ["start"] if depth < 2 and pick(1, 1, 1, 1, 1, 0) else []
            kinds += ["then", kind] if kind == "repeat" and not kinds else [kind]
        names = [f"s{position}" for position in range(len(kinds))]
        return Plan(
            f"plan{next(numbers)}",
            [step(kind, names, position, depth) for position, kind in enumerate(kinds)],
            attempts=pick(1, 2, 3),
            backoff=pick(0, 50),
            max_transitions=pick(*[12] * 9, 2),
            compensate_on_failure=pick(False, False, True),
            on_cancel=pick(False, True),
            on_failure=pick(False, False, True),
            deadline=pick(None, None, None, None, 150, 350),
            prune=pick(None, None, None, None, 1, 2),
        )

    def part(depth):
        return plan(depth + 1) if depth < 2 and pick(0, saga, depth == 0) else None

    def step(kind, names, position, depth):
        new, ahead = Step(kind, names[position], pick(saga, False, True)), [*names[position + 1 :], END]
        level = "y" if depth else "x"
        if kind in ("then", "for_each", "run_workflow", *WAITS):
            new.result_key = pick(None, "a", "r")
        if kind in ("then", "for_each", "parallel"):
            new.limited = pick(*[False] * 5, True)
        if kind in ("then", "for_each"):
            new.exit = pick(None, None, None, pick(*ahead))
        if kind in WAITS:
            new.seconds, new.exit = pick((None, None), (150, None), (150, pick(*ahead)))
        if kind in ("signals", "workflows", "group"):
            new.mode = pick("all", "any", "quorum", *(() if kind == "signals" else ("all_settled",)))
        match kind:
            case "parallel":
                new.parts = [part(depth) for _ in range(pick(1, 2, 2, 3))]
            case "run_workflow":
                new.parts = [plan(depth + 1)]
            case "for_each":
                new.parts, new.mode = [part(depth)], pick("all", "first_success", "quorum", "all_settled")
                new.items = level + pick(*("22310" if new.parts[0] else "234410"))
                new.concurrency, new.handler = pick(None, None, 1, 2), pick(False, True)
                new.collect = pick(True, True, False)
            case "start":
                new.parts, new.items = [plan(depth + 1)], level + pick(*"22310")
                new.inherit = pick(True, True, True, False)
            case "goto":
                new.exit = pick(*ahead)
            case "repeat":
                new.target, new.exit = pick(*names[:position]), pick(None, *ahead)
                new.until, new.handler, new.passes = pick(True, False), pick(False, True), pick(1, 2, 3)
            case "delay":
                new.seconds = pick(50, 150, 0)
            case "signal" | "signals":
                new.filter = pick(None, None, "match", "correlation")
        new.quorum = 2 if new.mode == "quorum" else None
        return new

    return plan(0)


_INDEXES = {size: st.integers(0, size - 1) for size in range(1, 64)}
