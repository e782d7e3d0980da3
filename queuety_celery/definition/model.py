"""A definition and its steps, as they are stored.

A user's value in a description is kept as JSON text, so that descriptions stay frozen. A field named
`bound` holds a per-run value: it is stored with the workflow, outside the definition and its hash.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import cached_property
from typing import Any, Final, Literal, NamedTuple

import msgspec

from .. import codec
from . import checks
from .options import ForEachMode, Options, WaitMode
from .uses import HandlerUses

END: Final = "__end__"
JUST_END: Final = {"_next_step": END}  # Returned in place of a result, so no `result_key` stores it.
RESULT: Final = "result"  # Where the tasks of a canvas find the latest result, and leave theirs.
ANSWERS = APPROVED, REJECTED, INPUT = "approved", "rejected", "input"


class Description(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True, forbid_unknown_fields=True):
    """An unknown field is a newer release's feature. To ignore it would be to run another workflow."""


class HandlerRef(Description, frozen=True, tag_field="kind", tag="handler"):
    """A handler by name, with the options that the builder call gave it."""

    name: str
    options: Options = Options()
    kwargs_from: tuple[tuple[str, str], ...] = ()  # Each parameter with the state key that fills it.
    bound: str | None = None  # The arguments that a signature fixes.
    calling: Literal["by_name", "chained", "errback"] = "by_name"  # How a task gets its other arguments.

    @property
    def short_name(self) -> str:
        return self.name.rpartition(".")[2] or self.name


class BaseStep(Description, frozen=True, kw_only=True, tag_field="kind", tag=str.lower):
    name: str
    compensation: HandlerRef | None = None

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)

    @property
    def opening_call(self) -> HandlerRef | None:
        """The handler to run, for a step that begins with that and needs nothing but the state."""
        return None

    def handler_for(self, index: int | None) -> HandlerRef | None:
        """The handler of the item or branch `index`, or else of the step itself."""
        return self.opening_call

    @property
    def handlers(self) -> tuple[HandlerRef, ...]:
        """All that it runs itself, but for its compensation."""
        return (ref,) if (ref := self.handler_for(None)) else ()

    @property
    def summary(self) -> str:
        """What it does, in a few words."""
        raise NotImplementedError

    @property
    def falls_through(self) -> bool:
        return True

    def jumps(self) -> dict[str, str | None]:
        """The steps to which it can jump, by the occasion."""
        return {}

    def children(self) -> tuple[Definition, ...]:
        return ()


class Call(BaseStep, frozen=True):
    handler: HandlerRef
    result_key: str | None = None

    @property
    def summary(self) -> str:
        return self.handler.name

    @property
    def opening_call(self) -> HandlerRef:
        return self.handler


class FanOut(BaseStep, frozen=True, kw_only=True):
    result_key: str | None = None
    mode: ForEachMode = ForEachMode.ALL
    quorum: int | None = None
    concurrency: int | None = None

    def part(self, index: int) -> HandlerRef | Definition:
        raise NotImplementedError

    @property
    def parts(self) -> tuple[HandlerRef | Definition, ...]:
        raise NotImplementedError

    @property
    def settles_early(self) -> bool:
        return self.mode in (ForEachMode.FIRST_SUCCESS, ForEachMode.QUORUM)

    @property
    def all_children(self) -> bool:
        return len(self.children()) == len(self.parts)

    def handler_for(self, index: int | None) -> HandlerRef | None:
        part = None if index is None else self.part(index)
        return part if isinstance(part, HandlerRef) else None

    @property
    def handlers(self) -> tuple[HandlerRef, ...]:
        return (*(part for part in self.parts if isinstance(part, HandlerRef)), *super().handlers)

    def children(self) -> tuple[Definition, ...]:
        return tuple(part for part in self.parts if isinstance(part, Definition))


class Parallel(FanOut, frozen=True):
    """With `gather_key`, every branch runs to its end, and what each wrote under that key is listed there."""

    branches: tuple[HandlerRef | Definition, ...]
    gather_key: str | None = None

    def part(self, index: int) -> HandlerRef | Definition:
        return self.branches[index]

    @property
    def parts(self) -> tuple[HandlerRef | Definition, ...]:
        return self.branches

    @property
    def summary(self) -> str:
        return checks.listing((part.short_name for part in self.branches), 6, quoted=False)


class ForEach(FanOut, frozen=True, tag="for_each"):
    items_key: str
    handler: HandlerRef | Definition
    reducer: HandlerRef | None = None
    collect: bool = True

    def part(self, index: int) -> HandlerRef | Definition:
        return self.handler

    @property
    def parts(self) -> tuple[HandlerRef | Definition, ...]:
        return (self.handler,)

    @property
    def summary(self) -> str:
        return f"{self.handler.short_name} for each of {self.items_key}"

    def handler_for(self, index: int | None) -> HandlerRef | None:
        return self.reducer if index is None else super().handler_for(index)


class Goto(BaseStep, frozen=True):
    target: str

    def jumps(self) -> dict[str, str | None]:
        return {"": self.target}

    @property
    def falls_through(self) -> bool:
        return False

    @property
    def summary(self) -> str:
        return "go to the end" if self.target == END else f"go to {self.target}"


class Repeat(BaseStep, frozen=True):
    target: str
    until: bool
    expected: str
    state_key: str | None = None
    condition: HandlerRef | None = None
    max_iterations: int | None = None
    on_exhausted: str | None = None

    def handler_for(self, index: int | None) -> HandlerRef | None:
        return self.condition

    def jumps(self) -> dict[str, str | None]:
        return {"again": self.target, "exhausted": self.on_exhausted}

    @property
    def summary(self) -> str:
        test = self.condition.short_name if self.condition else self.state_key
        expected = codec.dumps(codec.displayable(codec.preview(self.expected)))
        return f"back to {self.target} {'until' if self.until else 'while'} {test} is {expected}"


class Delay(BaseStep, frozen=True):
    seconds: float
    until: str | None = None

    @property
    def summary(self) -> str:
        return f"until {self.until}" if self.until else f"for {timedelta(seconds=self.seconds)}"


class Start(BaseStep, frozen=True, tag="start_workflows"):
    items_key: str | None  # None starts one workflow, with no item.
    workflow: Definition
    result_key: str
    payload_key: str
    inherit_state: bool | tuple[str, ...]
    group_key: str | None = None

    def children(self) -> tuple[Definition, ...]:
        return (self.workflow,)

    @property
    def summary(self) -> str:
        return f"start {self.workflow.name} for each of {self.items_key}"


class WaitStep(BaseStep, frozen=True, kw_only=True):
    mode: WaitMode
    quorum: int | None = None
    result_key: str | None = None
    timeout: float | None = None
    on_timeout: str | None = None

    def jumps(self) -> dict[str, str | None]:
        return {"timeout": self.on_timeout}

    @property
    def how_many(self) -> str:
        return str(self.quorum or self.mode.value.removesuffix("_settled"))


class SignalWait(WaitStep, frozen=True, tag="wait_for_signals"):
    signals: tuple[str, ...]
    stores: Literal["data", "by_name", "approval", "decision", "input"]
    match_payload: str | None = None
    correlation_key: str | None = None

    @property
    def takes_answers(self) -> bool:
        """If so, each of its waits is a question."""
        return any(name in ANSWERS for name in self.signals)

    @property
    def takes_only_answers(self) -> bool:
        """Unlike a `wait_for_signal("approved")`, for which signals of that name may queue up."""
        return self.stores in ("approval", "decision", "input")

    @property
    def summary(self) -> str:
        names = checks.listing(self.signals, 6, quoted=False)
        return f"wait for {self.how_many} of {names}" if self.signals[1:] else f"wait for {names}"


class WorkflowWait(WaitStep, frozen=True, tag="wait_for_workflows"):
    """Its workflows are literal ids (`bound`), those under `state_key`, or a group."""

    bound: str | None = None
    state_key: str | None = None
    group_key: str | None = None
    single: bool = False

    @property
    def summary(self) -> str:
        which = self.state_key or self.group_key or checks.listing(codec.loads(self.bound or "[]"), 6)
        return f"wait for {which}" if self.single else f"wait for {self.how_many} of {which}"


Step = Call | Parallel | ForEach | Goto | Repeat | Delay | Start | SignalWait | WorkflowWait


class Budget(Description, frozen=True):
    max_transitions: int | None = None
    max_for_each_items: int = 100_000
    max_state_bytes: int | None = None
    max_started_workflows: int | None = None
    must_complete_within: float | None = None


class Stored(NamedTuple):
    hash: str
    text: str
    bound: str | None


class Definition(Description, frozen=True, dict=True, tag_field="kind", tag="workflow"):
    name: str
    steps: tuple[Step, ...] = ()
    defaults: Options = Options()
    version: str | None = None
    budget: Budget = Budget()
    prune_state_after: int | None = None
    compensate_on_failure: bool = False
    on_cancel: HandlerRef | None = None
    on_failure: HandlerRef | None = None

    @property
    def short_name(self) -> str:
        return self.name

    @cached_property
    def positions(self) -> dict[str, int]:
        return {step.name: position for position, step in enumerate(self.steps)} | {END: len(self.steps)}

    @cached_property
    def family(self) -> dict[str, Definition]:
        """This definition and all those inside it, by hash."""
        members = {self.stored.hash: self}
        for child in self.children():
            members |= child.family
        return members

    @cached_property
    def has_compensations(self) -> bool:
        """Whether one of its steps has, or a child that is part of one."""
        return any(step.compensation for step in self.steps) or any(
            child.has_compensations for child in self.owned_children
        )

    @cached_property
    def owned_children(self) -> tuple[Definition, ...]:
        return tuple(child for step in self.steps if isinstance(step, FanOut) for child in step.children())

    @cached_property
    def uses(self) -> HandlerUses:
        return HandlerUses(self)

    @cached_property
    def depth(self) -> int:
        return 1 + max((child.depth for child in self.children()), default=0)

    def children(self) -> Iterator[Definition]:
        return (child for step in self.steps for child in step.children())

    def waits_for(self, signal: str) -> dict[int, SignalWait]:
        """The steps that take a signal of this name, by position."""
        steps = enumerate(self.steps)
        return {at: step for at, step in steps if isinstance(step, SignalWait) and signal in step.signals}

    def step_name(self, position: int) -> str | None:
        return self.steps[position].name if position < len(self.steps) else None

    @cached_property
    def stored(self) -> Stored:
        bound: list[str] = []

        def set_aside(value: str) -> str:
            bound.append(value)
            return ""

        document = _map_bound(msgspec.to_builtins(self), set_aside)
        text = json.dumps(document, sort_keys=True, separators=(",", ":"))
        return Stored(hashlib.sha256(text.encode()).hexdigest(), text, codec.dumps(bound) if bound else None)

    @classmethod
    def parse(cls, text: str, bound: str | None = None) -> Definition:
        document = codec.loads(text)
        if bound:
            values = iter(codec.loads(bound))
            document = _map_bound(document, lambda _: next(values))
        return msgspec.convert(document, cls)


class UnreadableDefinition(Definition, frozen=True, kw_only=True, tag="unreadable"):
    """Stands in, with no steps, for a stored definition that this process cannot read."""

    problem: str
    newer: bool = False  # A newer release has stored it, and so can read it.


def _map_bound(node: Any, swap: Callable[[str], str]) -> Any:
    if isinstance(node, dict):
        return {
            key: swap(node[key]) if key == "bound" else _map_bound(node[key], swap) for key in sorted(node)
        }
    if isinstance(node, list | tuple):
        return [_map_bound(item, swap) for item in node]
    return node
