"""From a Celery canvas to a definition, made of the ordinary kinds of step.

The latest result travels in `state["result"]`. A chain is steps in a row, a group is a parallel step that
gathers, a countdown is a delay, a callback is an independent workflow, and an errback is the `on_failure`
of a child around what it guards.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from celery import Celery
from celery.canvas import Signature, _chain, group, maybe_signature, maybe_unroll_group
from celery.utils.functional import maybe_list
from msgspec.structs import replace

from ..definition import checks
from ..definition.model import RESULT, Call, Definition, Delay, HandlerRef, Parallel, Start, Step
from ..errors import DefinitionError
from .base import MAX_NESTING
from .handlers import reference

Settings = dict[str, Any]

_HONOURED = {"countdown", "queue", "link", "link_error"}
_LIMITS = {"time_limit", "soft_time_limit"}
# These shape a message or a stored result. A step has neither.
_MOOT = {"serializer", "compression", "retry", "retry_policy", "ignore_result"}


def compile_canvas(canvas: object, name: str | None, app: Celery | None) -> Definition:
    if app is None:
        raise DefinitionError("from_canvas runs Celery tasks, so it needs their app: use Queuety(app).")
    compiler = _Compiler("canvas" if name is None else checks.name(name, "A workflow's name"), app, canvas)
    definition = compiler.definition(compiler.steps(compiler.canvas, {}))
    if definition.depth > MAX_NESTING:
        raise _refusal(f"groups, callbacks and errbacks nested over {MAX_NESTING} deep", "Flatten them.")
    return definition


class _Compiler:
    def __init__(self, name: str, app: Celery, canvas: object) -> None:
        self.name = name
        self.app = app
        self.canvas = self.signature(canvas)

    def signature(self, given: object) -> Signature:
        if not isinstance(given, dict) or "task" not in given:
            raise DefinitionError(
                f"A canvas is made of signatures, such as task.s(), chain(...) or group(...), "
                f"not {given!r:.80}."
            )
        return maybe_signature(given, app=self.app)

    def steps(self, canvas: Signature, imposed: Settings) -> list[Step]:
        """`imposed` are the settings of the canvas around this one. As in Celery, they win."""
        _check(canvas)
        settings = _settings(canvas) | imposed
        steps: list[Step] = []
        if "countdown" not in imposed and (countdown := canvas.options.get("countdown")):
            steps.append(Delay(name="countdown", seconds=checks.seconds(countdown, "countdown")))
            settings["countdown"] = countdown
        compound = {"chain": self._chain, "group": self._group, "chord": self._chord}
        work = compound.get(canvas.subtask_type, self._task)(canvas, settings)
        steps += self._guarded(work, self._linked(canvas, "link_error"))
        return steps + [self._callback(each) for each in self._linked(canvas, "link")]

    def definition(self, steps: Sequence[Step]) -> Definition:
        match steps:
            case [Parallel(branches=[Definition() as child], gather_key=None)]:
                return child
        return Definition(name=self.name, steps=_numbered(steps))

    def _task(self, task: Signature, settings: Settings) -> list[Step]:
        ref = _reference(task, "chained", settings)
        return [Call(name=ref.short_name, handler=ref)]

    def _chain(self, chain: Signature, settings: Settings) -> list[Step]:
        steps: list[Step] = []
        header: list[Step] = []  # The steps of a group, which makes a chord with whatever follows it.
        for link in self._links(chain):
            own = self.steps(link, {} if steps or header else settings)
            if header:
                steps += self._guarded(header, list(self._awaiting(link)))
            if link.subtask_type == "group":
                header = own
            else:
                steps, header = steps + own, []
        return (steps + header) or [_gather([])]

    def _links(self, chain: Signature) -> Iterator[Signature]:
        """In a chain, Celery skips an empty group, and takes a group of one for its member."""
        for link in (links := self._inside(chain)):
            if link.subtask_type == "chord" and link is not links[-1] and isinstance(link.body, group):
                link = link.clone()
                link.body = maybe_unroll_group(link.body)
            if link.subtask_type != "group" or len(members := self._inside(link)) > 1:
                yield link
            elif members:
                yield _chain(members, app=self.app, **link.options)

    def _group(self, group: Signature, settings: Settings) -> list[Step]:
        """Two oddities of Celery's are kept, since a body may read its results by position.

        The members of an inner group come in reverse, unless the outer group is the whole canvas. And a
        whole canvas that lists nothing but one other group's results gives that list itself.
        """
        whole = group is self.canvas
        branches: list[HandlerRef | Definition] = []
        for member in self._inside(group):
            branches += self._branches(member, settings)[:: 1 if whole else -1]
        match branches:
            case [Definition() as only] if whole and _ends_in_group(only):
                return [Parallel(name="group", branches=(only,))]
        return [_gather(branches)]

    def _branches(self, member: Signature, settings: Settings) -> list[HandlerRef | Definition]:
        if member.subtask_type == "group":
            _check(member)
            if any(member.options.get(option) for option in _HONOURED):
                raise _refusal("options on a group inside a group", "Set them on its members.")
            return [branch for each in self._inside(member) for branch in self._branches(each, settings)]
        if member.subtask_type == "chain" and not self._inside(member):
            return []
        match steps := self.steps(member, settings):
            case [Call(handler=handler)]:
                return [handler]
        return [self.definition(steps)]

    def _chord(self, chord: Signature, settings: Settings) -> list[Step]:
        if chord.body is None:
            raise _refusal("a chord with no body", "Write chord(header, body): chord(header)(body) runs it.")
        body, members = self.signature(chord.body), chord.tasks
        if not isinstance(members, group):
            members = group(members, app=self.app)
        header = self._guarded(self.steps(members, settings), list(self._awaiting(body)))
        return header + self.steps(body, {"queue": settings["queue"]} if "queue" in settings else {})

    def _awaiting(self, body: Signature) -> Iterator[Signature]:
        """The errbacks of the tasks that wait for a header. Its failure counts as theirs."""
        yield from self._linked(body, "link_error")
        if body.subtask_type in ("chain", "group"):
            for task in self._inside(body)[: 1 if body.subtask_type == "chain" else None]:
                yield from self._awaiting(task)

    def _guarded(self, steps: list[Step], errbacks: Sequence[Signature]) -> list[Step]:
        for ref in dict.fromkeys(map(_errback, errbacks)):
            child = Definition(name=self.name, steps=_numbered(steps), on_failure=ref)
            steps = [Parallel(name=steps[0].name + "_guarded", branches=(child,))]
        return steps

    def _callback(self, callback: Signature) -> Start:
        return Start(
            name="link",
            items_key=None,
            workflow=self.definition(self.steps(callback, {})),
            result_key="link_workflow_ids",
            payload_key="item",
            inherit_state=(RESULT,),
        )

    def _inside(self, canvas: Signature) -> list[Signature]:
        return [self.signature(each) for each in canvas.tasks]

    def _linked(self, canvas: Signature, option: str) -> list[Signature]:
        return [self.signature(each) for each in maybe_list(canvas.options.get(option)) or ()]


def _settings(canvas: Signature) -> Settings:
    settings = {"immutable": canvas.immutable, "queue": canvas.options.get("queue")}
    return {key: value for key, value in settings.items() if value}


def _reference(task: Signature, calling: Literal["chained", "errback"], settings: Settings) -> HandlerRef:
    options = {limit: task.options.get(limit) for limit in _LIMITS} | {"queue": settings.get("queue")}
    plain = Signature(task.task, task.args, task.kwargs, options, immutable="immutable" in settings)
    return replace(reference(plain), calling=calling)


def _gather(branches: Sequence[HandlerRef | Definition]) -> Parallel:
    return Parallel(name="group", branches=tuple(branches), gather_key=RESULT)


def _ends_in_group(definition: Definition) -> bool:
    last = next(step for step in reversed(definition.steps) if not isinstance(step, Start))
    return isinstance(last, Parallel) and (bool(last.gather_key) or _ends_in_group(last.children()[0]))


def _errback(errback: Signature) -> HandlerRef:
    _check(errback)
    if errback.subtask_type:
        raise _refusal(f"a {errback.subtask_type} as an errback", "Link each task, or one that starts it.")
    for option in sorted(_HONOURED - {"queue"}):
        if errback.options.get(option):
            raise _refusal(f"{option} on the errback {errback.task}", "Remove it.")
    return _reference(errback, "errback", _settings(errback))


def _check(canvas: Signature) -> None:
    what = f"a {canvas.subtask_type}" if canvas.subtask_type else canvas.task
    if canvas.subtask_type in ("chain", "group", "chord"):
        keywords = canvas.kwargs.keys() - {"tasks", "header", "body", "kwargs"}
        if canvas.args or keywords or canvas.kwargs.get("kwargs"):
            raise _refusal(f"arguments on {what}", "Give them to its tasks, or dispatch({'result': value}).")
    elif canvas.task.startswith("celery."):
        raise _refusal(canvas.task, "Use a group, or for_each().")
    honoured = _HONOURED if canvas.subtask_type else _HONOURED | _LIMITS
    for option, value in canvas.options.items():
        if value is not None and option not in honoured and option not in _MOOT:
            advice = f"Remove it. It may set {checks.listing(sorted(honoured))}."
            raise _refusal(f"the option {option!r} on {what}", advice)


def _refusal(what: str, advice: str) -> DefinitionError:
    return DefinitionError(f"from_canvas cannot honour {what}. {advice}")


def _numbered(steps: Sequence[Step]) -> tuple[Step, ...]:
    named: dict[str, Step] = {}
    seen: Counter[str] = Counter()
    for step in steps:
        name = step.name
        while name in named:
            seen[step.name] += 1
            name = f"{step.name}_{seen[step.name] + 1}"
        named[name] = replace(step, name=name)
    return tuple(named.values())
