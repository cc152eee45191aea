"""From files to a model."""

import io
import itertools
import json
import os
import re

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from playwright.sync_api import expect

from jax2tflite.schemas.options import Options
from jax2tflite.service.web import controls
from tests.service.artifacts import Scaler, X, affine, export, npz, run, with_host_callback
from tests.service.web.pages import PHONE, button, choose, convert, download, drop, row

MARKUP = "<img src=x onerror=alert(1)>'\""


def test_from_a_dropped_artifact_to_its_model(page, service, scaler):
    page.goto(service.url)
    drop(page, {"scaler.jaxexport": scaler.artifact})
    expect(row(page, "scaler.jaxexport")).to_contain_text("x float32 [2, 3]")
    choose(page, numerics="strict")
    convert(page)
    expect(page.locator("#job .heading")).to_contain_text("scaler.jaxexport numerics strict")
    checks = json.loads(download(page, "report.json")[1])["checks"]
    assert page.locator("#outputs svg circle.pass").count() == sum(check["origin"] != "probe" for check in checks) >= 4
    name, model = download(page, "Download scaler.tflite")
    assert name == "scaler.tflite"
    scaler.check(model)
    name, report = download(page, "report.html")
    assert (name, b"<h2>scaler.jaxexport</h2>" in report) == ("scaler.report.html", True)

    page.goto(service.url)
    expect(page.locator("#jobs tbody tr").first).to_contain_text("convert numerics strict")
    expect(page.locator("#jobs")).not_to_contain_text("inspect")
    page.locator("#jobs").get_by_role("link", name="scaler.jaxexport").first.click()
    expect(page.locator("#job h1")).to_contain_text("Parity passes")


def test_verifying_a_wrong_model(page, service, scaler):
    page.goto(service.url)
    other = service.convert(Scaler().artifact, parity="off").content
    drop(page, {"a": scaler.artifact, "b": other, "c": npz(x=X)})
    convert(page, "Parity fails", press="Verify")
    expect(page.locator("#culprit")).to_contain_text("artifacts.py:")
    expect(page.locator("#culprit svg circle.fail")).to_have_count(1)
    with page.expect_download() as started:
        page.get_by_role("link", name="Failing inputs").click()
    np.testing.assert_array_equal(np.load(started.value.path())["x"], X)


def test_files_are_classified_by_content_and_go_with_their_artifact(page, service, scaler):
    artifact, weights, expected = affine()
    page.goto(service.url)
    drop(page, {"one": weights, "two": npz(x=X), "three": artifact})
    choose(page, parity="off")
    convert(page, "Parity is off")
    assert [row(page, name).locator("select").input_value() for name in ("one", "two")] == ["weights", "samples"]
    np.testing.assert_array_equal(run(download(page, "Download three.tflite")[1], x=X)["y"], expected)

    drop(page, {"four": safetensors.numpy.save({"scale": X[0], "shift": X[1]})})
    expect(page.locator("#files .name")).to_have_text(["two", "three", "four"])
    expect(row(page, "four").locator("select")).to_have_value("weights")
    expect(page.locator("#job")).to_be_empty()

    convert(page, "Parity is off")
    drop(page, {"new": scaler.artifact})
    expect(page.locator("#files .name")).to_have_text(["new"])
    expect(page.locator("#job")).to_be_empty()
    expect(page.locator("[name=parity]")).to_have_value("enforce")
    assert "#" not in page.url


def test_an_archive_that_may_be_weights_is_asked_about(page, service):
    page.goto(service.url)
    np.save(array := io.BytesIO(), X)
    files = {"f": export(lambda x, w: w * x, X, X), "a": npz(w=X), "b": npz(w=X, x=X), "c": array.getvalue()}
    drop(page, {**files, "samples.npz": npz(x=X), "._f": b"", ".DS_Store": b""})
    expect(row(page, "b").locator("select")).to_have_value("samples")
    assert [each.input_value() for each in page.locator("#files select").all()] == ["artifact", "", *["samples"] * 3]
    choose(page, parity="off")
    button(page, "Convert").click()
    expect(page.get_by_role("alert")).to_contain_text("second checkpoint: a. Choose")

    row(page, "b").get_by_role("button", name="Remove").click()
    row(page, "a").locator("select").select_option("weights")
    convert(page, "Parity is off")
    expect(page.locator("#job .verdict")).to_contain_text("Bound as weights: w.")


def test_two_checkpoints_are_asked_about(page, service):
    artifact, weights, _ = affine()
    page.goto(service.url)
    drop(page, {"f": artifact, "best.npz": weights, "LAST.NPZ": weights})
    button(page, "Convert").click()
    expect(page.get_by_role("alert")).to_contain_text("best.npz, LAST.NPZ")
    row(page, "best.npz").get_by_role("button", name="Remove").click()
    expect(row(page, "LAST.NPZ").locator("select")).to_have_value("weights")


def test_each_artifact_is_inspected(page, service, scaler):
    page.goto(service.url)
    drop(page, {"good": scaler.artifact, "bad": with_host_callback(), "lfs": b"version https://git-lfs.github.com"})
    expect(row(page, "good")).to_contain_text("nothing that would not convert")
    expect(row(page, "bad")).to_contain_text("A host callback runs Python")
    expect(row(page, "lfs").locator("code")).to_have_text("git lfs pull")


def test_a_file_that_changed_on_disk(page, service, scaler, tmp_path):
    (path := tmp_path / "f.jaxexport").write_bytes(Scaler().artifact)
    os.utime(path, (1e9, 1e9))
    page.goto(service.url)
    page.set_input_files("#new-files", path)
    expect(row(page, path.name)).to_contain_text("float32")
    choose(page, parity="off")
    path.write_bytes(scaler.artifact)
    button(page, "Convert").click()
    expect(page.get_by_role("alert")).to_contain_text("Changed or moved on disk since it was chosen: f.jaxexport")
    page.set_input_files("#new-files", path)
    expect(page.get_by_role("alert")).to_be_hidden()
    convert(page, "Parity is off")
    scaler.check(download(page, "Download f.tflite")[1])


def test_a_purpose_sets_options_and_errors_are_in_view(page, service):
    page.set_viewport_size(PHONE)
    page.goto(service.url)
    drop(page, {"f.jaxexport": export(lambda x: jnp.tanh(x), X)})
    page.get_by_label("Microcontroller").check()
    expect(page.get_by_label("Quantization")).to_have_value("int8")
    choose(page, c_name="not C")
    expect(page.locator("[name=rtol]")).to_be_hidden()
    button(page, "Convert").click()
    expect(page.get_by_role("alert")).to_contain_text("c_name='not C' is not valid")
    expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)
    assert "`" not in page.inner_text("body")

    page.get_by_role("radio", name=re.compile("^GPU")).check()
    convert(page)
    expect(page.locator("#job h1")).to_be_in_viewport(ratio=1)
    options = json.loads(download(page, "report.json")[1])["options"]
    assert (options["target"], options["quantize"], options["format"]) == ("gpu", "none", "tflite")


@pytest.mark.parametrize("purpose", controls.PURPOSES, ids=lambda purpose: purpose.title)
def test_each_purpose_is_a_valid_request(purpose):
    assert Options.parse(dict(purpose.options)).model_dump(include=set(purpose.options)) == purpose.options


def test_every_option_is_offered_and_explained():
    offered = [control for group in controls.grouped(Options()).values() for control in group]
    assert sorted(control.name for control in offered if control.description) == sorted(Options.model_fields)


def test_an_option_is_offered_just_while_it_has_an_effect():
    offered = {control.name: control for group in controls.grouped(Options()).values() for control in group}
    deciding = ("quantize", "target", "format", "parity")
    for values in itertools.product(*(offered[name].choices for name in deciding)):
        chosen = Options().model_copy(update=dict(zip(deciding, values)))
        state = {"kind": "convert", **chosen.model_dump()}
        hidden = {name for name, x in offered.items() if any(state[key] not in x.needs[key] for key in x.needs)}
        assert hidden == set(chosen.inapplicable), values


def test_names_stay_text(page, service):
    def function(x):
        return x + 1

    function.__name__ = MARKUP
    page.goto(service.url)
    drop(page, {f"{MARKUP}.jaxexport": export(function, X)})
    expect(page.locator(".inspection h3")).to_contain_text(MARKUP)
    convert(page, MARKUP)
    expect(page.locator("#jobs")).to_contain_text("<img src=x")
    expect(page.locator("img")).to_have_count(0)
