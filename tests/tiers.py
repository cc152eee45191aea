"""Splits the tests in two by what they start. Without `--tier`, all of them run.

The fast tier has the direct back end, a smoke test of `tf`, the parity check and one service. The slow tier has what
needs TensorFlow, another runtime, a server, a browser or a process for each test, and the long sweeps.
"""

from pathlib import Path

import pytest

from tests import support

_SLOW_PATHS = (
    *("cli/", "execution/test_other_systems.py", "reports/", "service/", "tools/", "test_guides.py"),
    *("test_packaging.py", "emitter/backends/", "emitter/formats/", "emitter/language/", "emitter/targets/"),
    *("emitter/test_harnesses.py", "emitter/lowering/test_random_configurations.py", "emitter/lowering/linalg/"),
    *("emitter/passes/test_random_networks.py", "emitter/passes/loops/test_random_loops.py"),
    *("emitter/passes/loops/test_buffers.py", "emitter/lowering/test_shards.py", "emitter/mediapipe/"),
)
"""Under tests/. Elsewhere, a test is slow if it has `tf` for a parameter, or the mark `slow`."""
_THE_FAST_SERVICE = "service/http/test_convert.py"


def pytest_addoption(parser):
    parser.addoption("--tier", choices=("fast", "slow"), help="the tests of `make test`, or of `make test-slow`")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left out of the fast tier")
    if config.getoption("tier") == "fast":
        support.CHECKED_BACKENDS[:] = ["direct"]


def pytest_ignore_collect(collection_path, config):
    """Some of those files load TensorFlow as they are imported."""
    is_test = collection_path.name.startswith("test_") and collection_path.suffix == ".py"
    return (is_test and config.getoption("tier") == "fast" and _is_slow_file(collection_path)) or None


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if tier := config.getoption("tier"):
        is_kept = {
            item: _is_slow(item) or _calls_check(item) if tier == "slow" else not _is_slow(item) for item in items
        }
        config.hook.pytest_deselected(items=[item for item in items if not is_kept[item]])
        items[:] = [item for item in items if is_kept[item]]


def _is_slow_file(path):
    name = path.relative_to(Path(__file__).parent).as_posix()
    return name.startswith(_SLOW_PATHS) and name != _THE_FAST_SERVICE


def _is_slow(item):
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    words = [word for x in parameters for word in (x if isinstance(x, tuple) else [x]) if isinstance(word, str)]
    return "tf" in words or _is_slow_file(item.path) or bool(item.get_closest_marker("slow"))


def _calls_check(item):
    """In the fast tier `check` leaves out `tf`, so the slow tier runs such files again, on both back ends."""
    return getattr(item.module, "check", None) is support.check
