"""With `--each-rule-applies`, a run fails if some rewrite rule applied in none of its tests.

A rule that never applies can be broken, or deleted, and change no result. Only this process and xdist's workers count.
"""

import importlib
import pkgutil

import pytest

from jax2tflite import emitter
from jax2tflite.emitter.ir.rewrite import Rule

_APPLIED = pytest.StashKey[set]()


def pytest_addoption(parser):
    parser.addoption("--each-rule-applies", action="store_true", help="fail if a rewrite rule applies in no test")


def pytest_configure(config):
    config.stash[_APPLIED] = set()


def _rules():
    """By qualified name. A runtime's worker is a script, and is not imported."""
    names = [x.name for x in pkgutil.walk_packages(emitter.__path__, f"{emitter.__name__}.") if "worker" not in x.name]
    found = (x for name in names for x in vars(importlib.import_module(name)).values() if isinstance(x, Rule))
    return {f"{x.function.__module__}.{x.function.__name__}": x for x in found}


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    node.config.stash[_APPLIED].update(getattr(node, "workeroutput", {}).get("applied", ()))


def pytest_sessionfinish(session):
    config = session.config
    if not config.getoption("each_rule_applies"):
        return
    rules = _rules()
    applied = config.stash[_APPLIED] | {name for name, rule in rules.items() if rule.applied}
    if hasattr(config, "workeroutput"):
        config.workeroutput["applied"] = sorted(applied)
        return
    lines = [f"{len(applied)} of {len(rules)} rewrite rules applied."]
    lines += [f"No test applies {name}" for name in sorted(rules.keys() - applied)]
    config.pluginmanager.get_plugin("terminalreporter").write("\n" + "\n".join(lines) + "\n")
    if lines[1:]:
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
