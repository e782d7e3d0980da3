"""Checking the arguments of each builder call, and describing the step that it adds."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

from .. import codec
from ..definition import checks, model
from ..definition.checks import Duration
from ..definition.model import Definition, HandlerRef
from ..definition.options import ForEachMode, WaitMode
from ..errors import DefinitionError, UnstorableValue

Part = HandlerRef | Definition


def optional_key(value: str | None, what: str = "result_key") -> str | None:
    return None if value is None else checks.state_key(value, what)


def optional_name(value: str | None, what: str) -> str | None:
    return None if value is None else checks.name(value, what)


def listed(values: Iterable[Any], what: str) -> list[Any]:
    if isinstance(values, str | bytes | dict) or not isinstance(values, Iterable):
        raise DefinitionError(f"{what} must be a list, not {values!r:.80}.")
    return list(values)


def span(seconds: Duration, minutes: float, hours: float, days: float, what: str) -> float:
    units = {
        "seconds": (seconds, 1),
        "minutes": (minutes, 60),
        "hours": (hours, 3600),
        "days": (days, 86_400),
    }
    total = sum(checks.seconds(value, f"{what}'s {unit}") * size for unit, (value, size) in units.items())
    return checks.seconds(total, what)


def for_each(
    name: str,
    items_key: str,
    handler: Part,
    result_key: str | None,
    mode: ForEachMode | str,
    quorum: int | None,
    reducer: HandlerRef | None,
    concurrency: int | None,
    collect: bool,
) -> model.ForEach:
    mode = checks.choice(mode, ForEachMode, "mode")
    if result_key is None and reducer is None:
        result_key = f"{name.lstrip('_')}_results"
    return model.ForEach(
        name=name,
        items_key=checks.state_key(items_key, "items_key"),
        handler=handler,
        result_key=optional_key(result_key),
        mode=mode,
        quorum=_quorum(mode, quorum),
        reducer=reducer,
        concurrency=None if concurrency is None else checks.count(concurrency, "concurrency"),
        collect=bool(collect),
    )


def repeat(
    name: str,
    earlier: Sequence[model.Step],
    target: str,
    until: bool,
    state_key: str | None,
    expected: Any,
    condition: HandlerRef | None,
    max_iterations: int | None,
    on_exhausted: str | None,
) -> model.Repeat:
    if target not in (names := [step.name for step in earlier]):
        raise DefinitionError(
            f"A repeat goes back to an earlier step, and {target!r} is not one. "
            f"So far: {checks.listing(names)}."
        )
    if (state_key is None) == (condition is None):
        raise DefinitionError("A repeat needs either a state_key or a condition, and not both.")
    if condition and not isinstance(expected, bool):
        raise DefinitionError(f"A condition gives True or False, so expected cannot be {expected!r:.80}.")
    if on_exhausted is not None and max_iterations is None:
        raise DefinitionError("on_exhausted needs max_iterations.")
    return model.Repeat(
        name=name,
        target=target,
        until=until,
        state_key=optional_key(state_key, "state_key"),
        expected=_text(expected, "expected"),
        condition=condition,
        max_iterations=None if max_iterations is None else checks.count(max_iterations, "max_iterations"),
        on_exhausted=optional_name(on_exhausted, "on_exhausted"),
    )


def delay(name: str, seconds: float, until: str | None) -> model.Delay:
    if until is not None and (seconds or not isinstance(until, str)):
        raise DefinitionError("delay takes either a length of time or until, the state key of a datetime.")
    return model.Delay(name=name, seconds=seconds, until=optional_key(until, "until"))


def start(
    name: str,
    items_key: str,
    workflow: Definition,
    result_key: str,
    payload_key: str,
    inherit_state: bool | Sequence[str],
    group_key: str | None,
) -> model.Start:
    keys = [] if isinstance(inherit_state, bool) else listed(inherit_state, "inherit_state")
    inherited = tuple(checks.state_key(key, "A key of inherit_state") for key in keys)
    return model.Start(
        name=name,
        items_key=checks.state_key(items_key, "items_key"),
        workflow=workflow,
        result_key=checks.state_key(result_key, "result_key"),
        payload_key=checks.state_key(payload_key, "payload_key"),
        inherit_state=inherit_state if isinstance(inherit_state, bool) else inherited,
        group_key=optional_name(group_key, "group_key"),
    )


def signal_wait(
    signals: Iterable[str],
    stores: Literal["data", "by_name", "approval", "decision", "input"],
    mode: WaitMode | str,
    result_key: str | None,
    quorum: int | None = None,
    match_payload: dict[str, Any] | None = None,
    correlation_key: str | None = None,
    **wait: Any,
) -> model.SignalWait:
    check = checks.name if result_key else checks.state_key  # With no result_key, its name is the key.
    names = tuple(dict.fromkeys(check(name, "A signal's name") for name in listed(signals, "signals")))
    if not names:
        raise DefinitionError("wait_for_signals needs at least one signal.")
    if not isinstance(match_payload, dict | None):
        raise DefinitionError(f"match_payload must be a dict, not {match_payload!r:.80}.")
    return model.SignalWait(
        signals=names,
        stores=stores,
        match_payload=_text(match_payload, "match_payload") if match_payload else None,
        correlation_key=optional_key(correlation_key, "correlation_key"),
        **_wait(mode, quorum, len(names), result_key, **wait),
    )


def workflow_wait(
    workflows: object,
    mode: WaitMode | str,
    result_key: str | None,
    quorum: int | None,
    *,
    single: bool,
    **wait: Any,
) -> model.WorkflowWait:
    if isinstance(workflows, str) and checks.workflow_id(workflows) is None:
        key = checks.state_key(workflows, "The state key of the workflows")
        return model.WorkflowWait(
            state_key=key, single=single, **_wait(mode, quorum, None, result_key, **wait)
        )
    given = [workflows] if single or isinstance(workflows, str | int) else listed(workflows, "workflows")  # type: ignore[arg-type]
    for value in given:
        if checks.workflow_id(value) is None:
            raise DefinitionError(
                f"{value!r:.80} is not a workflow id. Give ids, or one state key that holds them."
            )
    ids = list(dict.fromkeys(map(checks.workflow_id, given)))
    return model.WorkflowWait(
        bound=codec.dumps(ids), single=single, **_wait(mode, quorum, len(ids), result_key, **wait)
    )


def group_wait(
    group_key: str, mode: WaitMode | str, quorum: int | None, result_key: str | None, **wait: Any
) -> model.WorkflowWait:
    key = checks.name(group_key, "group_key")
    return model.WorkflowWait(group_key=key, **_wait(mode, quorum, None, result_key, **wait))


def _wait(
    mode: WaitMode | str,
    quorum: int | None,
    total: int | None,
    result_key: str | None,
    *,
    name: str,
    timeout: Duration | None = None,
    on_timeout: str | None = None,
) -> dict[str, Any]:
    if on_timeout is not None and timeout is None:
        raise DefinitionError("on_timeout needs a timeout.")
    mode = checks.choice(mode, WaitMode, "mode")
    return {
        "name": name,
        "mode": mode,
        "quorum": _quorum(mode, quorum, total),
        "result_key": optional_key(result_key),
        "timeout": None if timeout is None else checks.seconds(timeout, "timeout"),
        "on_timeout": optional_name(on_timeout, "on_timeout"),
    }


def _quorum(mode: ForEachMode | WaitMode, quorum: int | None, total: int | None = None) -> int | None:
    if (mode.value == "quorum") != (quorum is not None):
        raise DefinitionError(
            f"A quorum goes with the mode 'quorum' only; here: {mode.value!r}, quorum={quorum!r}."
        )
    if quorum is None:
        return None
    checks.count(quorum, "quorum")
    if total is not None and quorum > total:
        raise DefinitionError(f"A quorum of {quorum} cannot be reached among {total}.")
    return quorum


def _text(value: Any, what: str) -> str:
    try:
        return codec.dumps(codec.prepare(value, what))
    except UnstorableValue as error:
        raise DefinitionError(str(error)) from None
