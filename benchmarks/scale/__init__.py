"""queuety_celery alone, at large sizes and against targets. docs/benchmarks.md gives the method."""
