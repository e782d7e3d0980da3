"""An app's own Celery tasks, as handlers."""
