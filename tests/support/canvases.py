"""Random canvases, their tasks, and a plain evaluator that says what each should give."""

import itertools
import json
import random
import zlib

from celery import chain, chord, group, shared_task, signature

from tests.support import ledger

FAILED = "failed"
ERRBACK = "?"  # The end of an errback's tag.


class Boom(Exception):
    pass


def value_of(tag, args):
    """Short, yet different for any other arguments, or any other order or nesting of them."""
    return f"{tag}:{zlib.crc32(json.dumps(args).encode()):x}"


@shared_task
def work(*args, tag, fails=False):
    ledger.note(tag, args=args)
    if fails:
        raise Boom(tag)
    return value_of(tag, args)


@shared_task
def errback(request, exc, traceback, tag):
    ledger.note(tag, args=[])


class Generator:
    """Each task's tag starts with the seed, so many canvases can share the ledger."""

    def __init__(self, app, seed):
        self.app = app
        self.random = random.Random(seed)
        self.tags = (f"{seed}.{number}" for number in itertools.count())
        self.failure_rate = self.random.choice([0, 0, 0.25])

    def canvas(self, depth=3, kinds=("chain", "group", "chord")):
        kind = self.random.choice(kinds) if depth else "task"
        if kind == "task":
            return self.task()

        def part():
            return self.canvas(depth - 1, ("task",) * 5 + ("chain", "group", "chord"))

        if kind == "chain":
            return chain(*[part() for _ in range(self.random.randint(2, 3))])
        members = [part() for _ in range(self.random.choice([0, 1, 2, 2, 2, 3]))]
        return group(members, app=self.app) if kind == "group" else chord(members, part(), app=self.app)

    def task(self):
        fails = self.random.random() < self.failure_rate
        task = self.signature(work, self.random.random() < 0.25, fails=fails)
        if self.random.random() < 0.1:
            task.link(self.signature(work, self.random.random() < 0.25))
        if self.random.random() < (0.8 if fails else self.failure_rate):
            handler = self.signature(self.random.choice([errback, work]), None)
            handler.kwargs["tag"] += ERRBACK
            task.link_error(handler)
        return task

    def signature(self, task, immutable, **kwargs):
        args = [self.random.randrange(10)] if task is work and self.random.random() < 0.3 else []
        immutable = task is work if immutable is None else immutable
        return self.app.signature(task.name, args, {"tag": next(self.tags), **kwargs}, immutable=immutable)


def shape(canvas):
    """`t` is a task, `i` an immutable one; `!` fails, `+` has a callback, `?` an errback."""
    if not canvas.subtask_type:
        options = canvas.options
        marks = {"!": canvas.kwargs.get("fails"), "+": options.get("link"), "?": options.get("link_error")}
        return "ti"[canvas.immutable] + "".join(mark for mark, present in marks.items() if present)
    inside = ", ".join(map(shape, canvas.tasks))
    return (
        f"chord([{inside}], {shape(canvas.body)})"
        if is_a("chord", canvas)
        else f"{canvas.subtask_type}({inside})"
    )


def is_a(kind, canvas):
    return canvas.subtask_type == kind


def ends_in_group(canvas):
    return is_a("chord", canvas) and is_a("group", canvas.body)


def forks(canvas):
    """Whether a chain goes on after a chord's group, which Celery does once for each member."""
    inside = [*canvas.tasks] if canvas.subtask_type else []
    if is_a("chain", canvas) and any(
        ends_in_group(link) and len(link.body.tasks) != 1 for link in inside[:-1]
    ):
        return True
    return any(map(forks, inside)) or (is_a("chord", canvas) and forks(canvas.body))


def evaluate(whole):
    """The result or FAILED, and the arguments of every task that runs, by tag."""
    calls = {}

    def report(canvas):
        calls.update(
            {each["kwargs"]["tag"]: list(each["args"]) for each in canvas.options.get("link_error", [])}
        )

    def disappoint(body):
        report(body)
        for task in (
            list(body.tasks)[: 1 if is_a("chain", body) else None]
            if body.subtask_type in ("chain", "group")
            else []
        ):
            disappoint(task)

    def members(tasks):
        return [each for task in tasks for each in (members(task.tasks) if is_a("group", task) else [task])]

    def gather(tasks, given, body=None):
        order = 1 if is_a("group", whole) and tasks is whole.tasks else -1
        results = [run(each, given) for task in tasks for each in members([task])[::order]]
        if FAILED in results and body is not None:
            disappoint(body)
        return FAILED if FAILED in results else results

    def run(canvas, given):
        if is_a("group", canvas):
            return gather(canvas.tasks, given)
        if is_a("chord", canvas):
            results = gather(canvas.tasks, given, canvas.body)
            return FAILED if results is FAILED else run(canvas.body, [results])
        if is_a("chain", canvas):
            links = [link for link in canvas.tasks if not is_a("group", link) or list(link.tasks)]
            result = []
            for link, following in itertools.zip_longest(links, links[1:]):
                if following and ends_in_group(link) and len(link.body.tasks) == 1:
                    result = run(chord(link.tasks, link.body.tasks[0]), given)
                elif not is_a("group", link):
                    result = run(link, given)
                elif len(link.tasks) == 1:
                    result = run(link.tasks[0], given)
                else:
                    result = gather(link.tasks, given, following)
                if result is FAILED:
                    break
                given = [result]
            return result
        args = calls[canvas.kwargs["tag"]] = [*([] if canvas.immutable else given), *canvas.args]
        if canvas.kwargs.get("fails"):
            report(canvas)
            return FAILED
        result = value_of(canvas.kwargs["tag"], args)
        for callback in canvas.options.get("link", []):
            run(signature(callback), [result])
        return result

    result = run(whole, [])
    only_a_list = is_a("group", whole) and len(result) == 1 and isinstance(result[0], list)
    return result[0] if only_a_list else result, calls
