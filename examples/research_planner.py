"""A planner starts three research agents, goes on with two, and streams drafts until one is approved.

python -m examples.research_planner
"""

from examples.local import local_queuety, status_when
from queuety_celery import PermanentError, StreamingStep, WaitMode, step

# In place of a search API. The archive is missing, so its agent fails.
SOURCES = {"papers": "Heat pumps work at -25 C.", "news": "Sales have doubled."}


@step
def plan(state):
    return {"tasks": ["papers", "archive", "news"]}


@step
async def research(state):
    source = state["agent_task"]
    if source not in SOURCES:
        raise PermanentError(f"The source {source!r} is offline")
    return {"finding": SOURCES[source]}


@step
class Draft(StreamingStep):
    def stream(self, state, existing_chunks):
        # In place of a language model. After a crash, it goes on from the words already stored.
        sentences = [agent["finding"] for agent in state["agent_results"].values()]
        if "decision" in state:
            sentences.append(state["decision"]["data"]["add"])
        words = " ".join(sentences).split()
        for word in words[len(existing_chunks) :]:
            yield f"{word} "

    def on_complete(self, chunks, state):
        return {"draft": "".join(chunks).strip(), "revision": state.get("revision", 0) + 1}


def show_draft(queuety, workflow_id, revision):
    """Returns the id of the question about this draft, so that no answer to it can reach another."""
    print(f"Draft {revision}: ", end="")
    for chunk in queuety.stream(workflow_id, "draft"):
        print(chunk.text, end="", flush=True)
    print()
    asking = status_when(queuety, workflow_id, lambda s: s.question and s.state["revision"] == revision)
    return asking.question


def main(queuety):
    agent = queuety.workflow("research").then(research)
    planner = (
        queuety.workflow("planner")
        .then(plan)
        .start_agents("tasks", agent)
        .wait_for_agents(mode=WaitMode.QUORUM, quorum=2)
        .then(Draft, "draft")
        .wait_for_decision(timeout=3600)
        .repeat_until("draft", "decision.outcome", "approved", max_iterations=3)
        .max_started_workflows(10)
    )
    workflow_id = planner.dispatch({"topic": "heat pumps"})

    state = status_when(queuety, workflow_id, lambda s: "agent_results" in s.state).state
    print(f"{len(state['agent_results'])} of {len(state['agent_workflow_ids'])} agents reported")

    question = show_draft(queuety, workflow_id, 1)
    print("The reviewer rejects it")
    queuety.reject_workflow(workflow_id, {"add": "Grants cover a third."}, question=question)

    question = show_draft(queuety, workflow_id, 2)
    print("The reviewer approves it")
    queuety.approve_workflow(workflow_id, question=question)

    final = queuety.result(workflow_id, timeout=30)
    print(f"Revision {final['revision']} is {final['decision']['outcome']}: {final['draft']}")


if __name__ == "__main__":
    with local_queuety() as queuety:
        main(queuety)
