import gc
import os

import pytest

pytest_plugins = ["tests.service.fixtures", "tests.tiers", "tests.rule_coverage"]

os.environ.setdefault("JAX2TFLITE_DEBUG_PASSES", "1")
os.environ["KERAS_BACKEND"] = "jax"  # before TensorFlow imports Keras
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
gc.set_threshold(100_000, 20, 50)  # each full collection walks all of JAX and TensorFlow


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """In CI every real part is installed, so a skip would hide a test."""
    report = yield
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"Skipped in CI: {report.longrepr[2]}"
    return report
