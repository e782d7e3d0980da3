"""Plays broker, workers, operator and clock for one random case, in one thread.

Jobs overlap by nesting: while a handler runs, other jobs run and commands arrive. So they also meet the
rest of that handler's set: jobs that are leased and have not started, and results that are not committed.
"""

import math
import random
from functools import partial
from itertools import count

from queuety_celery import InvalidTransition, PermanentError, RetryLater, current_step
from queuety_celery.store.db.transaction import Hint
from queuety_celery.store.tables import key_lists, states
from tests.model import invariants, questions, rules
from tests.model.building import Stage, build, target
from tests.model.plans import PAYLOAD, PEER, TICK
from tests.model.reference import CLEANUP, Run

_MAX_NESTING = 3
_MAX_ROUNDS = 2_000


class EveryHandlerIsQuick:
    """In place of the worker's timings, so that a set's size does not depend on the machine."""

    def __init__(self):
        self.seconds = self

    def get(self, name, default):
        return 1e-5

    def __contains__(self, name):
        return True

    def note(self, name, seconds):
        pass


class Simulation:
    def __init__(self, queuety, connection, seed, counts):
        self.queuety, self.counts, self.random = queuety, counts, random.Random(seed)
        self.runtime, self.database = queuety._runtime, queuety._engine.database
        self.tables = invariants.Tables(connection)
        self.now, self.runs, self.keys, self.trace = 0, {}, {}, []
        self.queue, self.sent = [], []
        self.commits = 0
        self.command = self.message = self.violation = self.dispatching = None
        self.nesting, self.tokens, self.cleanups = 0, count(), {}
        self.uncommitted, self.applied = {}, None  # Results by their job's lease; the boundary's last work.
        self.failure_rate = self.random.choice([0, 0.1, 0.25, 0.4])
        self.burst_rate = self.random.choice([0, 0.5, 1])
        self.meddling_rate = self.random.choice([0.05, 0.2, 0.4])
        self.meddles_left = self.random.choice([0, 4, 8, 16, 24])

    def play(self, plan, patch):
        Stage.simulation, executor = self, self.runtime.executor
        patch.setattr(executor, "timings", EveryHandlerIsQuick())
        patch.setattr(executor._claimer, "_late", -1)  # Every hint that is allowed to shows a backlog.
        patch.setattr(executor._boundary, "_apply", self._apply)
        self.keeper, _ = executor._threads.get()
        patch.setattr(self.keeper, "add", self.keeper.bursts.add)  # Its thread would renew by the real clock.
        patch.setattr(self.database, "send_hints", self._send)
        patch.setattr(self.database, "transact", self._transact)
        if self.random.random() < 0.3:  # As if every state were large.
            patch.setattr(states, "_IN_ROW_BYTES", 24)
            patch.setattr(key_lists, "_IN_ROW_BYTES", 8)
        try:
            payload = dict(PAYLOAD)
            if any(step.kind == "workflow" for each in plan.family() for step in each.steps):
                payload["peer"] = self._dispatch(PEER, {})
            copies = (
                self.random.choice([1, 2, 4]) if self.burst_rate else 1
            )  # So that there is work to share.
            roots = [self._dispatch(plan, payload) for _ in range(copies)]
            self._run_to_the_end()
            for root in roots:
                status = self.queuety.workflow_status(root)
                assert (status.status, status.state) == (self.runs[root].outcome, self.runs[root].state)
                self.counts["outcome", status.status.value] += 1
        except Exception as error:
            error.add_note("\n".join(map(str, self.trace)))
            raise

    def _dispatch(self, plan, payload):
        self.dispatching = plan, payload
        return build(self.queuety, plan).dispatch(payload)

    def _run_to_the_end(self):
        for _ in range(_MAX_ROUNDS):
            if self.violation:
                raise self.violation
            invariants.every_job_is_hinted(self.tables, [hint for _, hint in self.queue])
            if self._meddle(self.meddling_rate) or self._deliver():
                continue
            if any(job[3] == "limited" for job in self.tables.jobs):
                self.runtime.reconciler.tend_limits()
                if self._due():
                    continue
            invariants.at_rest(self.tables, self.runs)
            if not (self._meddle(0.8) or self._unblock()):
                return
        raise AssertionError("the workflows never end")

    def _unblock(self):
        """Do what an unfinished workflow is waiting for. Returns whether there is any."""
        active = [run for run in self.runs.values() if not run.outcome]
        if paused := [run for run in active if run.paused]:
            self._steer("resume", paused[0])
        elif asking := [
            run for run in active if run.step.kind in rules.SIGNALS and self.random.random() < 0.7
        ]:
            self._signal(asking[0])
        elif active or self.tables.jobs:
            self._tick()
        else:
            return False
        return True

    # The broker and the workers

    def _send(self, hints):
        for hint in hints:  # The broker spends the delay; a worker never sees it.
            delay, arriving = (hint.delay, hint._replace(delay=0)) if isinstance(hint, Hint) else (0, hint)
            self.queue.append((self.now + delay, arriving))
            self.sent.append(arriving)

    def _due(self):
        return [entry for entry in self.queue if entry[0] <= self.now]

    def _deliver(self):
        if not (due := self._due()):
            return False
        self.queue.remove(entry := self.random.choice(due))
        if self.random.random() < 0.1:
            self._work(self.random.choice(self.sent), backlog=False)
            self.counts["fault", "stale or repeated hint"] += 1
        self._work(entry[1], backlog=self.random.random() < self.burst_rate)
        return True

    def _work(self, hint, backlog):
        self.trace.append(("deliver", hint[:3], backlog))
        self.counts["sharing", "backlog hint"] += not isinstance(hint, Hint)
        self.runtime.executor.run(hint, backlog_aware=backlog)

    def _apply(self, *arguments):
        boundary = self.runtime.executor._boundary
        self.applied = type(boundary)._apply(boundary, *arguments)
        return self.applied

    def _transact(self, work, **options):
        result = type(self.database).transact(self.database, work, **options)
        self._checked(self._after_commit)
        return result

    def _checked(self, check, *arguments):
        """The engine would take an error raised here for the handler's, so it is kept for later."""
        try:
            return None if self.violation else check(*arguments)
        except Exception as error:
            self.violation = error
            self.trace.append("^ the violation")

    def _after_commit(self):
        self.counts["total", "commits"] += 1
        self.cleanups = {each: row.cleanup for each, row in self.tables.workflows.items()}
        touched = set(self.tables.refresh())
        events = list(self.tables.new_events(self._results_committed()))
        moved = {event.workflow_id for event in events if event.name in ("step_completed", "item_completed")}
        self.counts["sharing", "commit of several workflows"] += len(moved) > 1
        for event in events:
            self.trace.append(event[1:6])
            touched.add(event.workflow_id)
            if event.name == "started":
                self._started(event)
                continue
            run = self.runs[event.workflow_id]
            if event.name == "step_completed" and run.step:
                self._count_step(run.step)
            self.counts["event", event.name] += 1
            run.happened(event)
        for run in self.runs.values():
            run.committed(
                {slot: token for each, slot, *_, token in self.tables.jobs if each == run.id and token}
            )
        self.commits += 1
        for each in touched:
            invariants.agrees(self.runs[each], self.tables.workflows[each])
        invariants.never_stuck(self.tables)

    def _results_committed(self):
        """Tell the reference of the results that this commit was given. Returns the runs that wanted one."""
        applied, self.applied, wanted = self.applied, None, set()
        for change in (*applied.recorded, *applied.lost) if applied else ():
            job = change.claim.job
            if pending := self.uncommitted.pop((*job.key, job.token), None):
                run, call, result = pending
                self.counts["fault", "late or fenced result"] += not run.wants(call)
                run.ended(call, result)
                wanted |= {run.id} if run.wants(call) else set()
        return wanted

    def cleanup_before(self, run):
        return self.cleanups[run.id]

    def _count_step(self, step):
        self.counts["step", step.kind] += 1
        if step.kind in ("for_each", "signals", "workflows", "group"):
            self.counts["mode", f"{step.kind} {step.mode}"] += 1

    def _started(self, event):
        row = self.tables.workflows[event.workflow_id]
        if row.parent_id:
            run = self.runs[row.parent_id].start_child(event.workflow_id, row.name, event.data)
        else:
            run = Run(self, event.workflow_id, *self.dispatching)
        self.runs[run.id] = run
        self.counts["total", "workflows"] += 1

    # The handlers

    def call(self, role, state, *rest):
        context = current_step()
        run = self.runs.get(context.workflow_id)
        self.trace.append(("call", context.workflow_id, role, context.name, context.index, context.attempt))
        lease = (job := context._job).workflow_id, job.slot, job.token
        if job.shared and run.leases.get(job.slot, (None,))[0] != job.token and not run.lost(job.token):
            self.counts["sharing", "start after its step has settled"] += 1
            return None
        self.counts["sharing", "start after a pause or an end"] += bool(
            run.paused or (run.outcome and role not in CLEANUP)
        )
        self.counts["sharing", "start after a cancel from above"] += run.covered and role not in CLEANUP
        if not (call := self._checked(lambda: run.called(role, context, state, rest))):
            raise PermanentError("The case has failed already.")
        self.counts["handler", role] += 1
        result = self._result(role, run.step)
        self._checked(self._meanwhile)
        self._checked(run.returning, role, context)
        self.counts["fault", "result ahead of a cancel's job"] += run.covered and not run.outcome
        self.trace.append(("return", run.id, context.index, result))
        self.uncommitted[lease] = run, call, result
        if isinstance(result, Exception):
            raise result
        if isinstance(result, dict) and "_next_step" in result:
            return result | {"_next_step": target(result["_next_step"])}
        return result

    def _result(self, role, step):
        choice = self.random.choice
        if self.random.random() < self.failure_rate:
            return choice(
                [ConnectionError("no"), ConnectionError("no"), PermanentError("no"), RetryLater(50)]
            )
        if role in CLEANUP:
            return None
        if role == "condition":
            return choice([True, False])
        output = {key: next(self.tokens) for key in self.random.sample("abc", choice([0, 1, 1, 2]))}
        if choice([True, False]):
            output["done"] = choice([True, False])
        if role != "part" and step.exit and not step.result_key:
            output["_next_step"] = step.exit
        return output

    def _meanwhile(self):
        if self.nesting == _MAX_NESTING:
            return
        self.nesting += 1
        while not self.violation and self.random.random() < 0.5:
            if not self._meddle(2 * self.meddling_rate):
                self.counts["fault", "jobs overlapping"] += self._deliver()
        self.nesting -= 1

    # The operator and the clock

    def _meddle(self, chance):
        if not self.meddles_left or self.random.random() >= chance:
            return False
        self.meddles_left -= 1
        runs = list(self.runs.values())
        unfinished = [run for run in runs if run.outcome != "completed"]
        run = self.random.choice(unfinished if unfinished and self.random.random() < 0.9 else runs)
        verbs = ["pause", "pause", "resume", "retry", "cancel", "signal", "signal", "tick", "tick"]
        verbs += ["retry"] * 12 * (run.outcome == "failed" or bool(run.cleanup_failed))
        verbs += ["resume"] * 5 * run.paused + ["freeze"] * 2 * bool(self.nesting)
        # A cancel has furthest to go from the top of a tree whose children are at work.
        if (tops := [each for each in unfinished if each.has_busy_parts]) and self.random.random() < 0.2:
            run, verbs = self.random.choice(tops[:2]), ["cancel"]
        match verb := self.random.choice(verbs):
            case "tick":
                self._tick()
            case "freeze":
                self._tick()
                self.runtime.reconciler.free_leases()
                for claim in (claim for burst in self.keeper.bursts for claim in burst.leased):
                    claim.renewed_at = -math.inf  # The worker's own clock has moved too.
            case "signal":
                self._signal(run)
            case _:
                self._steer(verb, run)
        return True

    def _tick(self):
        self.trace.append("tick")
        self.counts["command", "tick"] += 1
        self.now += TICK
        self.database.dialect.offset += TICK * 10**6

    def _steer(self, verb, run):
        status = self.queuety.workflow_status(run.id)
        cleanup, options = status.cleanup, {}
        allowed = {
            "pause": not run.outcome,
            "resume": run.paused or (not run.outcome and status.status == "running"),
            "cancel": run.outcome != "completed",
            "retry": cleanup == "failed"
            or status.status == "running"
            or (run.outcome == "failed" and cleanup != "running" and not run.undoing),
        }[verb]
        if verb == "cancel" and allowed and self.random.random() < 0.3:
            options["cascade"] = run.cascaded = True
        done = self._order(verb, run, lambda: getattr(self.queuety, f"{verb}_workflow")(run.id, **options))
        if verb == "retry" and allowed and not done:
            allowed = not any(each.keeps_work and each.outcome == "cancelled" for each in run.descendants())
            self.counts["refused", "retry that would repeat work"] += 1
        assert done == allowed, f"{verb} from {status.status}, with cleanup {cleanup}"
        if done and not self.violation and verb != "retry":
            assert (run.paused, run.outcome) == (verb == "pause", "cancelled" if verb == "cancel" else None)

    def _signal(self, run):
        kinds = [step.kind for step in run.plan.steps[run.position :] if step.kind in rules.SIGNALS]
        name = self.random.choice(rules.SIGNALS[kinds[0] if kinds else "signals"])
        data = {"order": self.random.choice([1, 1, 1, 2]), "token": next(self.tokens)}
        self.message, reachable = (name, data), run.outcome in (None, "failed")
        if name not in questions.CALLS:
            assert self._order("signal", run, lambda: self.queuety.signal(run.id, name, data)) == reachable
            return
        assert self.queuety.workflow_status(run.id).question == run.questions.unanswered
        address = run.questions.address(self.random)
        verdict, run.questions.meant[data["token"]] = run.questions.verdict(name, **address)
        answer = partial(getattr(self.queuety, questions.CALLS[name]), run.id, data, **address)
        done = self._order("signal", run, answer)
        assert done == (verdict in questions.TAKEN), f"an answer that is {verdict} was taken: {done}"
        self.counts["answer", verdict] += 1
        run.answered |= done

    def _order(self, verb, run, give):
        self.trace.append((verb, run.id))
        self.command = verb, run
        try:
            give()
        except InvalidTransition:
            self.counts["refused", verb] += 1
            return False
        finally:
            self.command = None
        self.counts["command in a handler" if self.nesting else "command", verb] += 1
        return True
