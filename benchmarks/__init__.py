"""One workload, timed on queuety_celery and its peers. docs/benchmarks.md gives the method."""
