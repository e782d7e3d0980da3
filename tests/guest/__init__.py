"""Queuety as a guest in somebody's Celery app: its signals, base class, context and monitoring."""
