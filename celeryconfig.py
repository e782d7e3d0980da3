"""A sample to copy: `celery -A queuety_celery worker` reads celeryconfig.py from its working directory.

The defaults are the servers in docker-compose.yml.
"""

import os

broker_url = os.environ.get("CELERY_BROKER_URL", "redis://127.0.0.1:6379/0")
queuety_database_url = os.environ.get(
    "QUEUETY_DATABASE_URL", "mysql://queuety:queuety@127.0.0.1:3306/queuety"
)

# The modules that define your steps.
imports = ["examples.onboarding"]
