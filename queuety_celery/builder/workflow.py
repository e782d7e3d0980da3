"""`WorkflowBuilder`: one method for each kind of step."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, TypedDict, Unpack

from ..definition import checks, model
from ..definition.checks import Duration
from ..definition.model import APPROVED, INPUT, REJECTED, HandlerRef
from ..definition.options import ForEachMode, StepOptions, WaitMode
from ..errors import DefinitionError
from . import steps
from .base import BaseBuilder, as_child
from .handlers import HandlerLike, reference

Workflows = int | str | Iterable[int | str]


class WaitOptions(TypedDict, total=False):
    """The keywords of every `wait_for_*`. Past `timeout` it jumps to `on_timeout`, or else fails."""

    name: str | None
    timeout: Duration | None
    on_timeout: str | None


class RepeatOptions(TypedDict, total=False):
    condition: HandlerLike | None
    max_iterations: int | None
    on_exhausted: str | None
    name: str | None


class WorkflowBuilder(BaseBuilder):
    """A definition in the making. Each call returns a new builder, so one is safe to share."""

    def then(
        self,
        handler: HandlerLike,
        name: str | None = None,
        *,
        result_key: str | None = None,
        **options: Unpack[StepOptions],
    ) -> Self:
        """Run `handler(state)` and merge the dict that it returns, or store any value under `result_key`."""
        ref = reference(handler, options, may_stream=True)
        name = self._name(name, ref.short_name)
        return self._add(model.Call(name=name, handler=ref, result_key=steps.optional_key(result_key)))

    def parallel(
        self,
        branches: Iterable[HandlerLike | BaseBuilder],
        name: str | None = None,
        **options: Unpack[StepOptions],
    ) -> Self:
        """Run handlers or child workflows side by side, and merge their outputs in the order given."""
        if isinstance(branches, set | frozenset):
            raise DefinitionError("branches must be a list, not a set: outputs merge in the order given.")
        parts = tuple(_part(branch, options) for branch in steps.listed(branches, "branches"))
        if not parts:
            raise DefinitionError("parallel needs at least one branch.")
        _check_options_apply(options, *parts)
        return self._add(model.Parallel(name=self._name(name, "parallel"), branches=parts))

    def for_each(
        self,
        items_key: str,
        handler: HandlerLike | BaseBuilder,
        result_key: str | None = None,
        *,
        mode: ForEachMode | str = ForEachMode.ALL,
        quorum: int | None = None,
        reducer: HandlerLike | None = None,
        concurrency: int | None = None,
        collect: bool = True,
        name: str | None = None,
        **options: Unpack[StepOptions],
    ) -> Self:
        """Run `handler(state, item)`, or a child workflow, for each item of `state[items_key]`."""
        part = _part(handler, options, "item")
        name = self._name(name, part.short_name if isinstance(part, HandlerRef) else "for_each")
        reduce = (
            None if reducer is None else reference(reducer, options, shared=True, given=("state", "outcome"))
        )
        _check_options_apply(options, part, reduce)
        return self._add(
            steps.for_each(name, items_key, part, result_key, mode, quorum, reduce, concurrency, collect)
        )

    def goto(self, target_step: str, *, name: str | None = None) -> Self:
        """Jump to a step, or to `END`."""
        return self._add(
            model.Goto(name=self._name(name, "goto"), target=checks.name(target_step, "goto's target"))
        )

    def repeat_until(
        self,
        target_step: str,
        state_key: str | None = None,
        expected: Any = True,
        **options: Unpack[RepeatOptions],
    ) -> Self:
        """Go back to an earlier step until `state_key`, or `condition(state)`, equals `expected`."""
        return self._repeat("repeat_until", target_step, state_key, expected, **options)

    def repeat_while(
        self,
        target_step: str,
        state_key: str | None = None,
        expected: Any = True,
        **options: Unpack[RepeatOptions],
    ) -> Self:
        """Go back to an earlier step while `state_key`, or `condition(state)`, equals `expected`."""
        return self._repeat("repeat_while", target_step, state_key, expected, **options)

    def run_workflow(
        self, workflow: BaseBuilder, result_key: str | None = None, *, name: str | None = None
    ) -> Self:
        """Run a child on this workflow's state, wait for it, and merge the keys that it wrote."""
        name, key = self._name(name, "run_workflow"), steps.optional_key(result_key)
        return self._add(model.Parallel(name=name, branches=(as_child(workflow),), result_key=key))

    def delay(
        self,
        seconds: Duration = 0,
        *,
        minutes: float = 0,
        hours: float = 0,
        days: float = 0,
        until: str | None = None,
        name: str | None = None,
    ) -> Self:
        """Wait, holding no worker: for a length of time, or until the aware datetime in `state[until]`."""
        if isinstance(seconds, dict):
            raise DefinitionError("delay() adds a pause to a workflow. To start one, call dispatch(payload).")
        length = steps.span(seconds, minutes, hours, days, "delay")
        return self._add(steps.delay(self._name(name, "delay"), length, until))

    def start_workflows(
        self,
        items_key: str,
        workflow: BaseBuilder,
        result_key: str = "started_workflow_ids",
        *,
        payload_key: str = "item",
        inherit_state: bool | Sequence[str] = True,
        group_key: str | None = None,
        name: str | None = None,
    ) -> Self:
        """Start an independent workflow for each item: all or none, exactly once."""
        name, child = self._name(name, "start_workflows"), as_child(workflow)
        return self._add(
            steps.start(name, items_key, child, result_key, payload_key, inherit_state, group_key)
        )

    def start_agents(
        self,
        items_key: str,
        workflow: BaseBuilder,
        result_key: str = "agent_workflow_ids",
        *,
        payload_key: str = "agent_task",
        inherit_state: bool | Sequence[str] = True,
        group_key: str | None = "agents",
        name: str | None = None,
    ) -> Self:
        """`start_workflows`, with the defaults that the two waits for agents expect."""
        name, child = self._name(name, "start_agents"), as_child(workflow)
        return self._add(
            steps.start(name, items_key, child, result_key, payload_key, inherit_state, group_key)
        )

    def wait_for_signal(
        self,
        signal: str,
        result_key: str | None = None,
        *,
        match_payload: dict[str, Any] | None = None,
        correlation_key: str | None = None,
        **options: Unpack[WaitOptions],
    ) -> Self:
        """Consume the oldest matching signal, and store its data under `result_key` or its name."""
        wait = self._wait("wait_for_signal", options)
        key = signal if result_key is None else result_key
        return self._add(
            steps.signal_wait([signal], "data", "all", key, None, match_payload, correlation_key, **wait)
        )

    def wait_for_signals(
        self,
        signals: Iterable[str],
        mode: WaitMode | str = WaitMode.ALL,
        result_key: str | None = None,
        *,
        quorum: int | None = None,
        match_payload: dict[str, Any] | None = None,
        correlation_key: str | None = None,
        **options: Unpack[WaitOptions],
    ) -> Self:
        """Wait for all, any or a quorum of several signals, and store `{name: data}`."""
        wait = self._wait("wait_for_signals", options)
        return self._add(
            steps.signal_wait(
                signals, "by_name", mode, result_key, quorum, match_payload, correlation_key, **wait
            )
        )

    def wait_for_approval(self, result_key: str = "approval", **options: Unpack[WaitOptions]) -> Self:
        """Store the approval's data. A rejection fails the workflow."""
        wait, key = self._wait("wait_for_approval", options), checks.state_key(result_key, "result_key")
        return self._add(steps.signal_wait([APPROVED, REJECTED], "approval", "any", key, **wait))

    def wait_for_decision(self, result_key: str = "decision", **options: Unpack[WaitOptions]) -> Self:
        """Store `{"outcome": "approved" | "rejected", "signal": ..., "data": ...}`."""
        wait, key = self._wait("wait_for_decision", options), checks.state_key(result_key, "result_key")
        return self._add(steps.signal_wait([APPROVED, REJECTED], "decision", "any", key, **wait))

    def wait_for_input(self, result_key: str = "input", **options: Unpack[WaitOptions]) -> Self:
        """Store what `submit_workflow_input` sends."""
        return self._add(
            steps.signal_wait([INPUT], "input", "all", result_key, **self._wait("wait_for_input", options))
        )

    def wait_for_workflow(
        self, workflow: int | str, result_key: str | None = None, **options: Unpack[WaitOptions]
    ) -> Self:
        """Wait for one workflow, given by its id or by a state key, and take its state."""
        wait = self._wait("wait_for_workflow", options)
        return self._add(steps.workflow_wait(workflow, "all", result_key, None, single=True, **wait))

    def wait_for_workflows(
        self,
        workflows: Workflows,
        mode: WaitMode | str = WaitMode.ALL,
        result_key: str | None = None,
        *,
        quorum: int | None = None,
        **options: Unpack[WaitOptions],
    ) -> Self:
        """Wait for several workflows. Their states merge, or go under `result_key` by id."""
        wait = self._wait("wait_for_workflows", options)
        return self._add(steps.workflow_wait(workflows, mode, result_key, quorum, single=False, **wait))

    def wait_for_workflow_group(
        self,
        group_key: str,
        mode: WaitMode | str = WaitMode.ALL,
        quorum: int | None = None,
        result_key: str | None = None,
        **options: Unpack[WaitOptions],
    ) -> Self:
        """Wait for the workflows that were last started under `group_key`."""
        wait = self._wait("wait_for_workflow_group", options)
        return self._add(steps.group_wait(group_key, mode, quorum, result_key, **wait))

    def wait_for_agents(
        self,
        workflows: Workflows = "agent_workflow_ids",
        mode: WaitMode | str = WaitMode.ALL,
        result_key: str | None = "agent_results",
        *,
        quorum: int | None = None,
        **options: Unpack[WaitOptions],
    ) -> Self:
        return self.wait_for_workflows(
            workflows, mode, result_key, quorum=quorum, **self._wait("wait_for_agents", options)
        )

    def wait_for_agent_group(
        self,
        group_key: str = "agents",
        mode: WaitMode | str = WaitMode.ALL,
        quorum: int | None = None,
        result_key: str | None = "agent_results",
        **options: Unpack[WaitOptions],
    ) -> Self:
        return self.wait_for_workflow_group(
            group_key, mode, quorum, result_key, **self._wait("wait_for_agent_group", options)
        )

    def _wait(self, default_name: str, options: WaitOptions) -> dict[str, Any]:
        checks.known_options(options, WaitOptions.__annotations__)
        return {**options, "name": self._name(options.get("name"), default_name)}

    def _repeat(
        self,
        kind: str,
        target: str,
        state_key: str | None,
        expected: Any,
        condition: HandlerLike | None = None,
        max_iterations: int | None = None,
        on_exhausted: str | None = None,
        name: str | None = None,
        **unknown: Any,
    ) -> Self:
        checks.known_options(unknown, RepeatOptions.__annotations__)
        ref = None if condition is None else reference(condition)
        name, until = self._name(name, kind), kind == "repeat_until"
        return self._add(
            steps.repeat(
                name, self._draft.steps, target, until, state_key, expected, ref, max_iterations, on_exhausted
            )
        )


def _part(part: object, options: Mapping[str, Any], *besides_state: str) -> steps.Part:
    if isinstance(part, BaseBuilder):
        return as_child(part)
    return reference(part, options, shared=True, given=("state", *besides_state))


def _check_options_apply(options: Mapping[str, Any], *parts: steps.Part | None) -> None:
    if options and not any(isinstance(part, HandlerRef) for part in parts):
        raise DefinitionError("A child workflow has its own options. Set them on its builder.")
