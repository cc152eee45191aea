"""Logs a finished job in an MLflow run of its own, since a registered version's files are not ours to change."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jax2tflite.reports.html import report_html
from jax2tflite.reports.snippets import name_files
from jax2tflite.schemas.formats import FORMATS
from jax2tflite.schemas.job import Job
from jax2tflite.schemas.report import Report
from jax2tflite.schemas.task import FAILING_INPUTS, MODEL, REPORT
from jax2tflite.service.hooks.mlflow_client import Mlflow
from jax2tflite.service.jobs.job_store import JobStore


def log_job(jobs: JobStore, mlflow: Mlflow, job: Job, details: Mapping[str, Any]) -> dict[str, str]:
    """Returns the result tags that lead to the run and its files. `details` are those of the job's outbox task."""
    given = {**job.options, "inputs": ", ".join(details["inputs"]), "baseline": details.get("baseline")}
    parameters = {name: value for name, value in given.items() if value is not None}
    filename = details.get("filename") or MODEL + FORMATS[job.options["format"]].extension
    report = Report.model_validate_json(b"".join(jobs.read(job.id, REPORT)[1]))
    name_files(report, job.artifacts, filename)

    run, folder = mlflow.log_run(job.id, details.get("variant"), parameters)
    mlflow.log_metrics(run, metrics_of(job, report), (job.finished_at or job.created_at).timestamp())
    places = {"run_id": run}
    texts = {"report": (REPORT, report.model_dump_json(indent=2)), "report_html": ("report.html", report_html(report))}
    for tag, (name, text) in texts.items():
        places[f"{tag}_uri"] = uri = f"{folder}/{name}"
        mlflow.upload(uri, [content := memoryview(text.encode())], len(content))
    # A model that failed an enforced check is not left where a deployment could pick it up.
    stored = {FAILING_INPUTS: FAILING_INPUTS} | ({} if job.problem else {MODEL: filename})
    for result, name in stored.items():
        if (link := Path(result).stem) in job.files:
            places[f"{link}_uri"] = uri = f"{folder}/{name}"
            mlflow.upload(uri, jobs.read(job.id, result)[1], job.files[link].size)
    mlflow.end_run(run, succeeded=not job.problem)
    return places


def metrics_of(job: Job, report: Report) -> dict[str, float]:
    """A figure that was not measured, or is infinite, is left out."""
    found = dict([*_cost_metrics(job, report), *_error_metrics(report), *_baseline_metrics(report)])
    return {name: value for name, value in found.items() if value is not None}


def _cost_metrics(job: Job, report: Report) -> Iterator[tuple[str, float | None]]:
    yield "size_bytes", report.model.size if report.model else job.files[MODEL].size
    latencies = report.deployment.latency_ms if report.deployment else {}
    yield "latency_ms", next(iter(latencies.values()), None)
    if len(latencies) > 1:
        for signature, latency in latencies.items():
            yield "latency_ms/" + re.sub(r"[^\w-]", "_", signature)[:200], latency


def _error_metrics(report: Report) -> Iterator[tuple[str, float | None]]:
    """The worst of all outputs and samples. Probes are left out, since their inputs may be extreme."""
    checks = (check for check in report.checks if check.is_measured and check.origin != "probe")
    outputs = [output for check in checks for output in check.outputs if output.elements]
    for name in ("max_abs_error", "max_rel_error"):
        errors = [getattr(output, name) for output in outputs]
        yield name, None if None in errors else max(errors, default=None)
    for name, worst in (("snr", min), ("top1", min), ("kl", max)):
        yield name, worst((x for output in outputs if (x := getattr(output, name)) is not None), default=None)


def _baseline_metrics(report: Report) -> Iterator[tuple[str, float | None]]:
    if found := report.baseline:
        yield "size_ratio", found.new.size / found.old.size
        yield "slowdown", max((change.ratio for change in found.latency), default=None)
        yield "drift", found.worst_output.drift if found.worst_output else None
