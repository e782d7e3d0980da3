"""An article is published once two independent workflows, for its text and its cover, have completed.

python -m examples.publishing
"""

from examples.local import local_queuety, status_when
from queuety_celery import step


@step
def edit_text(state):
    return {"headline": state["title"].capitalize()}


@step
def render_cover(state):
    return {"cover": f"{state['slug']}.png"}


@step
def publish(state):
    # The wait has merged the final states of both workflows into this one.
    return {"page": f"{state['headline']} [{state['cover']}], cleared by {state['approval']['by']}"}


def main(queuety):
    text = queuety.workflow("text").then(edit_text).wait_for_approval()
    cover = queuety.workflow("cover").then(render_cover)
    publishing = queuety.workflow("publishing").wait_for_workflows("needs").then(publish)

    needs = [text.dispatch({"title": "a year of heat pumps"}), cover.dispatch({"slug": "heat-pumps"})]
    workflow_id = publishing.dispatch({"needs": needs})

    status = status_when(queuety, workflow_id, lambda s: s.wait_details.get("matched"))
    print(f"Publishing is {status.status}")
    for group in ("matched", "remaining"):
        names = [queuety.workflow_status(each).name for each in status.wait_details[group]]
        print(f"  {group}: {', '.join(names)}")

    print("Legal approves the text")
    review = status_when(queuety, needs[0], lambda s: s.question)
    queuety.approve_workflow(review.workflow_id, {"by": "legal"}, question=review.question)
    print(f"Published: {queuety.result(workflow_id, timeout=30)['page']}")


if __name__ == "__main__":
    with local_queuety() as queuety:
        main(queuety)
