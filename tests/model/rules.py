"""The reference's rules for each kind of step, written from the manual. It imports none of the product.

`endings(run)` lists the ways in which the current step may end now. It is empty while the step must go on.
"""

from typing import NamedTuple

SIGNALS = {
    "signal": ["p"],
    "signals": ["p", "q", "s"],
    "approval": ["approved", "rejected"],
    "decision": ["approved", "rejected"],
    "input": ["input"],
}
FAN_OUTS = ("parallel", "for_each", "run_workflow")
HANDLER_ERRORS = ("ConnectionError", "PermanentError", "WorkerLost")
PART_ERRORS = (*HANDLER_ERRORS, "WorkflowFailed", "WorkflowCancelled")


class Done(NamedTuple):
    output: dict
    goto: str | None = None
    takes: tuple = ()  # The signals that it consumes.


class Fail(NamedTuple):
    types: tuple
    takes: tuple = ()


MISTAKE, GUARDRAIL = Fail(("StepError",)), Fail(("GuardrailExceeded",))


def endings(run, shown=None):
    """`shown` is the engine's output. Only the choices that the order leaves open are read from it."""
    step = run.step
    if run.step_seq >= run.plan.max_transitions:
        return [GUARDRAIL]
    if run.gave_up:
        return [Fail(HANDLER_ERRORS)]
    if step.items and step.items not in run.state:
        return [MISTAKE]
    if step.kind in FAN_OUTS:
        return _fan_out(run, step, shown or {})
    if step.kind in SIGNALS:
        return _signals(run, step) or _time_out(run, step)
    match step.kind:
        case "then" | "stream":
            return [_returned(value, step.result_key) for value in run.returned.values()]
        case "goto":
            return [Done({}, step.exit)]
        case "repeat":
            return _repeat(run, step)
        case "delay":
            return [Done({})] if not step.seconds or run.expired else []
        case "start":
            return [Done({"ids": [run.children[index].id for index in run.state[step.items]]})]
    return _dependencies(run, step) or _time_out(run, step)


def need(step, total):
    return {"all": total, "any": 1, "first_success": 1, "quorum": step.quorum, "all_settled": None}[step.mode]


def reached(step, total, succeeded, failed):
    return succeeded + failed == total if need(step, total) is None else succeeded >= need(step, total)


def out_of_reach(step, total, failed):
    return total - failed < (need(step, total) or 0)


def _returned(value, result_key=None):
    output = {key: item for key, item in value.items() if not key.startswith("_")}
    return Done({result_key: value} if result_key else output, value.get("_next_step"))


def _time_out(run, step):
    if not run.expired:
        return []
    return [Done({}, step.exit) if step.exit else Fail(("WaitTimeout",))]


def _repeat(run, step):
    if step.handler and None not in run.returned:
        return []
    if not step.handler and "done" not in run.state:
        return [MISTAKE]
    if (run.returned[None] if step.handler else run.state["done"]) == step.until:
        return [Done({})]
    if run.loops.get(run.position, 0) + 1 < step.passes:
        return [Done({}, step.target)]
    return [Done({}, step.exit) if step.exit else GUARDRAIL]


def _signals(run, step):
    if step.filter == "correlation" and "order" not in run.state:
        return [MISTAKE]
    oldest = {}
    for signal in run.signals:
        matches = signal.name in SIGNALS[step.kind] and (not step.filter or signal.data["order"] == 1)
        if matches and run.in_time(signal.at) and run.questions.may_take(signal):
            oldest.setdefault(signal.name, signal)
    needed = need(step, 3) if step.kind == "signals" else 1
    if len(taken := tuple(oldest.values())[:needed]) < needed:
        return []
    name, data, _ = taken[0]
    if step.kind == "signals":
        by_name = {signal.name: signal.data for signal in taken}
        return [Done({step.result_key: by_name} if step.result_key else by_name, takes=taken)]
    if step.kind == "approval" and name == "rejected":
        return [Fail(("Rejected",), taken)]
    stored = {"outcome": name, "signal": name, "data": data} if step.kind == "decision" else data
    return [Done({step.result_key or (name if step.kind == "signal" else step.kind): stored}, takes=taken)]


def _dependencies(run, step):
    ids = {"workflow": run.state.get("peer"), "workflows": run.state.get("ids"), "group": run.group}[
        step.kind
    ]
    if ids is None:
        return [MISTAKE]
    awaited = [run.world.runs[each] for each in ([ids] if step.kind == "workflow" else ids)]
    ended = [each for each in awaited if each.outcome and run.in_time(each.ended_at)]
    completed = [each for each in ended if each.outcome == "completed"]
    if out_of_reach(step, len(awaited), len(ended) - len(completed)):
        return [Fail(("DependencyFailed",))]
    if not reached(step, len(awaited), len(completed), len(ended) - len(completed)):
        return []
    if step.mode == "any":
        completed = [min(completed, key=lambda each: each.last_commit)]
    if not step.result_key:
        return [Done(_merged(_taken(run, each) for each in completed))]
    states = {str(each.id): _taken(run, each) for each in completed}
    return [Done({step.result_key: completed[0].state if step.kind == "workflow" else states})]


def _taken(run, other):
    """What a wait takes of another workflow's state."""
    if other.parent is not run:
        return other.state
    own = {"item", *(key for keys in other.writes for key in keys)}
    left_out = (other.since_results or ()) if run.step.result_key else other.state
    return {
        key: value
        for key, value in other.state.items()
        if key in own or key not in left_out or (run.step.result_key and isinstance(value, int))
    }


def _merged(outputs):
    return {key: value for output in outputs for key, value in output.items()}


def _fan_out(run, step, shown):
    found = []
    if out_of_reach(step, run.total, len(run.blamed)):
        found.append(Fail(PART_ERRORS) if run.blamed else MISTAKE)
    if not reached(step, run.total, len(run.results), len(run.blamed)):
        return found
    if not step.handler:
        return [*found, Done(collected(run, shown))]
    for value in run.returned.values():
        done = _returned(value)
        found.append(done._replace(output=(collected(run, shown) if step.result_key else {}) | done.output))
    return found


def collected(run, shown):
    """What the parts that have ended add to the state."""
    step = run.step
    if step.kind == "for_each":
        key = step.result_key or f"{step.name}_results"
        return {key: outcome(run, shown.get(key))}
    merged = _merged(run.results[index] for index in sorted(run.results))
    return {step.result_key: merged} if step.result_key else merged


def outcome(run, shown):
    """A child's failure may not have been heard yet, and after a retry an item may not have restarted."""
    step, listed = run.step, shown.get("failures", []) if isinstance(shown, dict) else []
    errors = {each["index"]: each["error"] for each in listed if each["index"] in run.ever_failed}
    failed = sorted(({*errors} | (set() if step.parts[0] else run.blamed)) - {*run.results})
    entries = [{"index": index, "item": index, "output": output} for index, output in run.results.items()]
    return {
        "mode": step.mode,
        "quorum": step.quorum,
        "total": run.total,
        "succeeded": len(entries),
        "failed": len(failed),
        "winner": entries[0] if entries else None,
        "results": sorted(entries, key=lambda entry: entry["index"]) if step.collect else [],
        "failures": [{"index": index, "item": index, "error": errors.get(index)} for index in failed],
    }
