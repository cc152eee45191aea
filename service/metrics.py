"""Prometheus metrics. Counters cover one process. Gauges are read from the database, and cover the service."""

from prometheus_client import Counter, Gauge, Histogram, disable_created_metrics

disable_created_metrics()

_SECONDS = (0.01, 0.05, 0.25, 1, 5, 15, 60, 300, 1800)

request_seconds = Histogram(
    "jax2tflite_request_seconds", "HTTP requests.", ["method", "route", "status"], buckets=_SECONDS
)
jobs = Counter("jax2tflite_jobs", "Jobs accepted.", ["kind", "cached"])
run_seconds = Histogram("jax2tflite_run_seconds", "Runs finished.", ["kind", "backend", "result"], buckets=_SECONDS)
outbox_attempts = Counter(
    "jax2tflite_errands", "Attempts at a callback or a call to the registry.", ["handler", "result"]
)
runs = Gauge("jax2tflite_runs", "Runs that have not ended.", ["status"])
workers = Gauge("jax2tflite_workers", "Live workers.")
