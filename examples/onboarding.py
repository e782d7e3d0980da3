"""A workflow on the ready-made app, which celeryconfig.py configures.

docker compose up --wait
docker compose exec worker python -m examples.onboarding
"""

from queuety_celery import current_step, queuety, step


@step
def create_account(state):
    return {"account": f"account-{state['user_id']}"}


@step(max_attempts=5, timeout=30)
def charge_first_month(state):
    # The key is the same on every attempt, so a payment API that is given it charges once.
    return {"charge": current_step().key}


@step
async def send_welcome(state):
    return {"welcomed": True}


onboarding = queuety.workflow("onboarding").then(create_account).then(charge_first_month).then(send_welcome)

if __name__ == "__main__":
    workflow_id = onboarding.dispatch({"user_id": 42})
    print(queuety.result(workflow_id, timeout=30))
