"""Verdicts and reports in Python."""

import html
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from IPython.core.formatters import DisplayFormatter

import jax2tflite
from jax2tflite.schemas.problem import Unsupported
from jax2tflite.testing import assert_converts
from tests.api.test_convert import Net, X, assert_same

WRONG = {"x": X, "expected_output_0": X}


def double(x):
    return 2 * x


def unspecified(x):
    return x + jax.lax.rng_uniform(0.0, 1.0, x.shape)


def test_a_failing_model_raises_unless_parity_only_reports():
    with pytest.raises(jax2tflite.ParityError, match=r"(?s)FAIL +output_0.*parity=\"report\"") as raised:
        jax2tflite.convert(double, X, samples=WRONG)
    assert raised.value.report.verdict == "fail"
    model = jax2tflite.convert(double, X, samples=raised.value.failing_inputs, parity="report")
    assert model.report.verdict == "fail"
    assert_same(model(X), 2 * X)


def test_verify_takes_a_models_path_or_its_bytes(tmp_path):
    (net := Net()).eval()
    model = jax2tflite.convert(net, X, parity="off")
    assert jax2tflite.verify(net, model.save(tmp_path / "net.tflite"), X).verdict == "pass"
    with pytest.raises(jax2tflite.ParityError):
        jax2tflite.verify(lambda features: features[:, :3], bytes(model), X)


def test_inspect_gives_the_inputs_and_the_obstacles():
    found = jax2tflite.inspect(Net().layers[0], X, shapes="b, _", constraints=["b >= 2"])
    assert [(x.name, x.shape) for x in found.inputs] == [("inputs", ["b", 4])]
    [obstacle] = jax2tflite.inspect(unspecified, X).obstacles
    assert obstacle.source.file == __file__
    with pytest.raises(Unsupported) as raised:
        jax2tflite.convert(unspecified, X)
    assert raised.value.obstacles == [obstacle]


def test_assert_converts():
    assert_same(assert_converts(double, X)(X), 2 * X)
    for function, options, words in (
        (unspecified, {}, "test_checking.py"),
        (double, {"samples": WRONG}, "FAIL"),
        (double, {"parity": "off"}, "Parity was not checked"),
    ):
        with pytest.raises(AssertionError, match=words):
            assert_converts(function, X, **options)


def test_a_notebook_shows_the_report_with_names_as_text():
    def function(x):
        return x + 1

    function.__name__ = '"><b>bold'
    model = jax2tflite.convert(function, X)
    for shown in model, model.report:
        forms, _ = DisplayFormatter().format(shown)
        [page] = re.fullmatch(r'<iframe [^>]*sandbox[^>]*srcdoc="([^"<]*)"></iframe>', forms["text/html"]).groups()
        assert html.unescape(page) == model.report.to_html()
        assert "<b>bold" not in html.unescape(page)
        assert "pass" in forms["text/plain"]
    assert "Parity: pass" in str(model.report)


def test_the_callers_settings_hold_and_stay():
    with jax.enable_x64(True):
        before, x = dict(jax.config.values), jnp.float64(X)
        model = jax2tflite.convert(double, x, float64="narrow")
        assert_same(model(x), 2 * x)
        assert jax.config.values == before


def test_the_package_loads_nothing_heavy_until_it_is_used():
    code = "import sys, jax2tflite, jax2tflite.schemas, jax2tflite.cli; print(dir(jax2tflite), *sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "'convert'" in loaded
    assert not {"jax", "numpy", "jax2tflite.api"} & set(loaded.split())
