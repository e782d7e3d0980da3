"""The reference's rule that an answer belongs to one question, written from the manual."""

from typing import NamedTuple

from tests.model import rules
from tests.model.plans import END, Plan, Step

KINDS = ("approval", "decision", "input")
CALLS = {"approved": "approve_workflow", "rejected": "reject_workflow", "input": "submit_workflow_input"}
TAKEN = ("named", "unnamed", "early")
REFUSED = ("stale", "ambiguous")


def plan_that_asks_often(random):
    """Few of the general plans open a second question. These loop, time out, and run past deadlines."""
    steps = []
    for number in range(random.choice([2, 3, 4])):
        steps.append(step := Step(random.choice([*KINDS, "approval", "then"]), f"s{number}"))
        if step.kind in KINDS:
            step.seconds, step.exit = random.choice([(None, None), (150, None), (150, "again")])
    steps.append(Step("repeat", "again", target="s0", exit=END, passes=3))
    return Plan("asking", steps, deadline=random.choice([None, 150, 350]))


class Question(NamedTuple):
    step: str
    id: str | None  # None if it was answered early, so that nobody saw it.


class Questions:
    """Those of one workflow, and what each of its answers was meant for."""

    def __init__(self, run):
        self.run, self.opened, self.open = run, [], None
        self.meant = {}  # By an answer's token: a question; or if it came early, the step that it named.

    def happened(self, event):
        if event.name not in ("waiting", "step_completed", "failed", "cancelled"):
            return
        step, error = (*self.run.plan.steps, None)[event.position], event.details.get("error", {})
        reached = event.name in ("waiting", "step_completed") or error.get("type") == "Rejected"
        if reached and step.kind in KINDS and not self.open:
            self.opened.append(Question(step.name, event.details.get("question")))
        self.open = self.opened[-1] if event.details.get("question") else None

    def may_take(self, signal):
        """Whether the current step may consume it."""
        meant = self.meant.get(signal.data["token"])
        return meant == self.open if isinstance(meant, Question) else meant in (None, self.run.step.name)

    @property
    def unanswered(self):
        answers = [each for each in self.run.signals if self.meant.get(each.data["token"]) == self.open]
        return self.open.id if self.open and not answers else None

    def verdict(self, name, step=None, question=None):
        """One of `TAKEN` with what the answer is meant for, or the reason for a refusal with None."""
        run = self.run
        if question:
            meant = [each for each in self.opened if each.id == question]
        else:
            meant = [each for each in self.opened if step in (None, each.step)]
        if meant[1:]:
            return "ambiguous", None
        if meant:
            if meant[0] != self.open or rules.endings(run):
                return "stale", None
            if name in rules.SIGNALS[run.step.kind]:
                return "named" if question else "unnamed", self.open
        elif not (question or run.answered) and run.outcome in (None, "failed"):
            ahead = [each for each in run.plan.steps[run.position :] if step in (None, each.name)]
            if any(name in rules.SIGNALS.get(each.kind, ()) for each in ahead):
                return "early", step
        return "not asked", None

    def address(self, random):
        """As people do: by the id that they see, by an old one, by the step, or not at all."""
        seen = [each.id for run in self.run.world.runs.values() for each in run.questions.opened if each.id]
        steps = [each.step for each in self.opened] or [each.name for each in self.run.plan.steps]
        options = [{}, {"step": random.choice(steps)}]
        options += [{"question": random.choice(seen)}] if seen else []
        options += [{"question": self.open.id}] * 2 if self.open else []
        return random.choice(options)
