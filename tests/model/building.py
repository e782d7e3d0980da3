"""From a plan to a real definition. Every handler reports to the simulation, which decides what it does."""

import queuety_celery
from queuety_celery import StreamingStep, step
from tests.model.plans import END


class Stage:
    simulation = None


def _handler(role):
    return step(name=f"model.{role}")(lambda state, *rest: Stage.simulation.call(role, state, *rest))


work, part, reducer, condition, undo, on_cancel, on_failure = map(
    _handler, ["work", "part", "reducer", "condition", "undo", "on_cancel", "on_failure"]
)


@step
class Streams(StreamingStep):
    def stream(self, state, existing_chunks):
        yield from ["one", "two"][len(existing_chunks) :]

    def on_complete(self, chunks, state):
        return Stage.simulation.call("work", state, chunks)


def build(queuety, plan):
    options = {"backoff": plan.backoff}
    builder = queuety.workflow(plan.name).max_attempts(plan.attempts).max_transitions(plan.max_transitions)
    for each in plan.steps:
        builder = _add(builder, each, [build(queuety, p) if p else part for p in each.parts], options)
        if each.compensated:
            builder = builder.compensate_with(undo, **options)
    if plan.compensate_on_failure:
        builder = builder.compensate_on_failure()
    if plan.on_cancel:
        builder = builder.on_cancel(on_cancel, **options)
    if plan.on_failure:
        builder = builder.on_failure(on_failure, **options)
    if plan.deadline:
        builder = builder.must_complete_within(plan.deadline)
    return builder.prune_state_after(plan.prune) if plan.prune else builder


def target(name):
    return queuety_celery.END if name == END else name


def _add(builder, s, parts, options):
    options = options | ({"concurrency_limit": 1} if s.limited else {})
    if s.parts and all(s.parts) and not s.handler:
        options = {}
    wait = {"name": s.name, "timeout": s.seconds, "on_timeout": target(s.exit)}
    many = {"mode": s.mode, "quorum": s.quorum, "result_key": s.result_key, **wait}
    only = {"match": {"match_payload": {"order": 1}}, "correlation": {"correlation_key": "order"}}
    match s.kind:
        case "then":
            return builder.then(work, s.name, result_key=s.result_key, **options)
        case "stream":
            return builder.then(Streams, s.name, **options)
        case "parallel":
            return builder.parallel(parts, s.name, **options)
        case "for_each":
            return builder.for_each(
                s.items,
                parts[0],
                s.result_key,
                mode=s.mode,
                quorum=s.quorum,
                concurrency=s.concurrency,
                collect=s.collect,
                reducer=reducer if s.handler else None,
                name=s.name,
                **options,
            )
        case "goto":
            return builder.goto(target(s.exit), name=s.name)
        case "repeat":
            repeat = builder.repeat_until if s.until else builder.repeat_while
            test = {"condition": condition} if s.handler else {"state_key": "done"}
            return repeat(s.target, **test, max_iterations=s.passes, on_exhausted=target(s.exit), name=s.name)
        case "delay":
            return builder.delay(s.seconds, name=s.name)
        case "run_workflow":
            return builder.run_workflow(parts[0], s.result_key, name=s.name)
        case "start":
            return builder.start_workflows(
                s.items, parts[0], "ids", inherit_state=s.inherit, group_key="group", name=s.name
            )
        case "signal":
            return builder.wait_for_signal("p", s.result_key, **only.get(s.filter, {}), **wait)
        case "signals":
            return builder.wait_for_signals(["p", "q", "s"], **only.get(s.filter, {}), **many)
        case "workflow":
            return builder.wait_for_workflow("peer", s.result_key, **wait)
        case "workflows":
            return builder.wait_for_workflows("ids", **many)
        case "group":
            return builder.wait_for_workflow_group("group", **many)
    return getattr(builder, f"wait_for_{s.kind}")(s.result_key or s.kind, **wait)
