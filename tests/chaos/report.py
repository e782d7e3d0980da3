"""The verdict on a run, and its figures."""

from tests.chaos.checks import find_problems
from tests.support import history


def problems_of(cluster, run):
    problems = [f"exited by itself: see {process.log_path}" for process in run.deployment.exited()]
    if waiting := len(run.cases) - len(run.dispatched):
        problems.append(f"stuck: the run stalled with {waiting} workflows still to dispatch")
    if not history.shared_commits(cluster):
        problems.append("nothing shared: no commit held several workflows, so the run did not test that")
    return [*problems, *find_problems(cluster, run.dispatched)]


def figures(cluster, run):
    recoveries = run.watch.recoveries
    [(workflows,)] = cluster.sql("SELECT COUNT(*) FROM queuety_workflows")
    [(rows,)] = cluster.sql("SELECT COUNT(*) FROM ledger")
    logs = "".join(process.log for process in cluster.processes)
    yield f"{len(run.dispatched):,} workflows ({workflows:,} with their children), {rows:,} ledger rows"
    commits, shared = history.commits(cluster), history.shared_commits(cluster)
    yield (
        f"{len(commits):,} commits of steps or items, of which {len(shared):,} held several workflows "
        f"(up to {max(shared, default=0)})"
    )
    yield (
        f"{len(recoveries)} faults, {logs.count('lost its lease'):,} leases taken back, "
        f"{logs.count('re-sending a lost hint'):,} hints re-sent"
    )
    for fault in sorted({recovery.fault for recovery in recoveries}):
        its_own = [recovery for recovery in recoveries if recovery.fault == fault]
        yield f"  {fault.replace('_', ' '):18}{len(its_own):3}, slowest recovery {_slowest(its_own)}"
    yield f"Slowest recovery: {_slowest(recoveries)}, from a fault until every job that it met had ended."
    yield "That includes the outage itself, the backlog, and any later fault that struck meanwhile."


def _slowest(recoveries):
    seconds = [recovery.seconds for recovery in recoveries]
    return "never" if None in seconds else f"{max(seconds, default=0):.1f} s"
