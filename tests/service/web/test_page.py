"""From files to a model."""

import hashlib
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

from jax2tflite import emitter
from jax2tflite.schemas import InvalidSamples, Options
from jax2tflite.service.web import controls, samples
from tests.service.artifacts import (
    TEXT_FILES,
    Scaler,
    X,
    affine,
    assert_has_text_files,
    export,
    npz,
    run,
    text_classifier,
    with_host_callback,
)
from tests.service.web.pages import PHONE, button, choose, convert, download, drop, row
from tests.support import rand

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


def test_class_names_and_a_vocabulary_go_with_a_task(page, service):
    page.goto(service.url)
    drop(page, {"a.jaxexport": text_classifier(), **TEXT_FILES})
    expect(row(page, "labels.csv")).to_contain_text("Choose the task")
    choose(page, task="text_classification")
    expect(row(page, "labels.csv").locator("select")).to_have_value("class_names")
    convert(page)
    assert_has_text_files(download(page, "Download a.tflite")[1])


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


def test_comparing_two_models_of_one_name(page, service):
    old, new = (service.convert(export(f, X), parity="off").content for f in (lambda x: 4 * x, lambda x: 5 * x))
    page.goto(service.url)
    drop(page, {"m.tflite": old})
    expect(page.locator("#no-artifact")).to_be_visible()
    drop(page, {"m.tflite": new, "samples.npz": npz(x=X)})
    expect(page.locator("#files select").first).to_have_value("baseline")
    convert(page, "Compared", press="Compare")
    expect(page.locator("#changes")).to_contain_text("drift 25% on 1 sample")
    expect(page.locator("#changes")).to_contain_text("Latency")
    assert json.loads(download(page, "comparison.json")[1])["new"]["sha256"] == hashlib.sha256(new).hexdigest()

    page.locator("#files select").first.select_option("model")
    expect(page.locator("#files select").nth(1)).to_have_value("baseline")
    choose(page, max_drift="0.1")
    assert page.locator("#options h3:visible").all_inner_texts() == ["Budgets"]
    button(page, "Compare").click()
    expect(page.locator("#gate")).to_contain_text(re.compile("The gate fails.*20%", re.DOTALL))
    expect(page.locator("#jobs tbody tr").first).to_contain_text(
        re.compile("m.tflite → m.tflite.*gate failed", re.DOTALL)
    )

    drop(page, {"cut.tflite": new[:60]})
    expect(page.locator("#files-notice")).to_have_text("cut.tflite replaced m.tflite.")
    row(page, "cut.tflite").locator("select").select_option("baseline")
    expect(row(page, "m.tflite").locator("select")).to_have_value("model")
    button(page, "Compare").click()
    expect(row(page, "cut.tflite").locator(".fault")).to_contain_text("cut.tflite: The old model is truncated")


def test_a_conversion_that_fails_the_gate_against_its_baseline(page, service, scaler):
    old = service.convert(export(lambda other: {"y": 2 * other}, X), parity="off").content
    page.goto(service.url)
    drop(page, {"f.jaxexport": scaler.artifact, "old.tflite": old})
    row(page, "old.tflite").locator("select").select_option("baseline")
    button(page, "Convert").click()
    expect(page.locator("#gate h1")).to_have_text("The gate fails")
    expect(page.locator("#changes")).to_contain_text("other")
    expect(page.locator("#warning")).to_contain_text("This model fails the gate")
    expect(page.locator("#jobs tbody tr").first).to_contain_text("gate failed")


def test_files_are_classified_by_content(page, service):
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

    expect(page.locator("#files-notice")).to_have_text("four replaced one.")

    convert(page, "Parity is off")
    button(page, "Start over").click()
    expect(page.locator("#files .name")).to_have_count(0)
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
    expect(page.get_by_role("alert")).to_contain_text("are for: a. Choose")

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


def test_a_file_that_cannot_be_used_is_called_so_at_once_and_left_out(page, service, scaler):
    page.goto(service.url)
    drop(page, {"f.jaxexport": scaler.artifact})
    faults = {
        "notes.txt": (b"notes", "Only a chat model takes text"),
        "config.json": (b"{}", "Only a chat model takes a tokenizer"),
        "photo.png": (b"\x89PNG" + bytes(99), "It is no artifact"),
        "cut_samples.npz": (npz(x=X)[:99], "It is not a readable .npz"),
        "wrong_samples.npz": (npz(np.savez_compressed, x=X.T), "x has the shape [3, 2], and the artifact wants"),
        "other_samples.npz": (npz(z=X), "There is no input for z"),
    }
    for name, (content, fault) in faults.items():
        drop(page, {name: content})
        expect(row(page, name).locator(".fault")).to_contain_text(f"Not used. {fault}")
    drop(page, {"samples.npz": npz(x=np.stack([X, X]), expected_y=np.stack([X, X]) * scaler.factor)})
    expect(page.locator("#left-out")).to_have_text(f"Not used: {', '.join(faults)}.")
    convert(page)
    assert files_in_the_report(page) == ["f.tflite", "f.jaxexport", "samples.npz"]

    page.get_by_role("radio", name=re.compile("^Chat")).check()
    for name, part in {"notes.txt": "samples", "config.json": "tokenizer", "samples.npz": "unused"}.items():
        expect(row(page, name).locator("select")).to_have_value(part)
    drop(page, {"model.pt": b"weights"})
    expect(row(page, "model.pt").locator(".fault")).to_contain_text("never loaded")
    expect(row(page, "model.pt").locator("select")).to_have_value("weights")


def files_in_the_report(page):
    return [file["name"] for file in json.loads(download(page, "report.json")[1])["files"]]


@pytest.mark.parametrize("shape", [(), (3,), (1, 3), (2, 3), (4, 3), (2, 4), (5, 2, 3), (5, 1, 3), (2, 2, 2, 3)])
def test_the_page_rejects_no_samples_that_a_conversion_takes(shape, tmp_path):
    (tmp_path / "f").write_bytes(export(lambda x: x + 1, X[:1]))
    (tmp_path / "s").write_bytes(npz(x=np.ones(shape), labels=np.ones(shape[:-1], int)))
    if samples.misfit({"x": shape, "labels": shape[:-1]}, [emitter.inspect(tmp_path / "f").inputs], has_weights=False):
        with pytest.raises(InvalidSamples):
            emitter.convert(tmp_path / "f", tmp_path / "m", Options(backend="direct"), samples=[tmp_path / "s"])
    else:
        assert shape[-1] == 3


def test_a_file_that_a_job_refuses_is_named_marked_and_in_view(page, service, scaler):
    page.set_viewport_size(PHONE)
    page.goto(service.url)
    drop(page, {"f": scaler.artifact, "samples.npz": npz(x=X), "complex_samples.npz": npz(x=X + 1j)})
    button(page, "Convert").click()
    note = row(page, "complex_samples.npz").locator(".fault")
    expect(note).to_contain_text("complex_samples.npz does not fit the artifact")
    expect(note).to_be_in_viewport(ratio=1)
    expect(page.locator("[aria-invalid=true]")).to_have_accessible_name("What complex_samples.npz is")


def test_choosing_artifacts_loses_nothing(page, service, scaler):
    page.goto(service.url)
    drop(page, {"a.jaxexport": Scaler().artifact, "samples.npz": npz(x=X)})
    choose(page, numerics="strict")
    drop(page, {"a.jaxexport": scaler.artifact})
    expect(page.locator("#files-notice")).to_have_text("a.jaxexport replaced the file of that name.")
    drop(page, {"b.jaxexport": (other := Scaler()).artifact})
    expect(page.locator("#left-out")).to_contain_text("The 2 artifacts become the signatures of one model")
    convert(page)
    expect(page.locator("#job .heading")).to_contain_text("numerics strict")
    assert files_in_the_report(page) == ["a-b.tflite", "samples.npz", "a.jaxexport", "b.jaxexport"]
    scaler.check(model := download(page, "Download a-b.tflite")[1], "a")
    other.check(model, "b")


def test_a_purpose_keeps_the_choices_made_by_hand_or_says_why_not(page, service, scaler):
    page.goto(service.url)
    drop(page, {"f": scaler.artifact})
    choose(page, quantize="float16", backend="tf")
    for purpose, quantize, backend, notice in [
        ("GPU", "float16", "tf", "Your quantize=float16 is kept."),
        ("Chat", "int8_weights", "direct", "This needs quantize=int8_weights, in place of your float16."),
        ("Phone CPU", "float16", "tf", "Your backend=tf is kept."),
    ]:
        page.get_by_role("radio", name=re.compile(f"^{purpose}")).check()
        expect(page.locator("#options-notice")).to_contain_text(notice)
        assert [page.input_value(f"[name={name}]") for name in ("quantize", "backend")] == [quantize, backend]


def expect_blamed(page, option):
    expect(page.locator("#options [aria-invalid=true]").first).to_have_attribute("name", option)
    expect(page.locator(f"[name={option}]")).to_be_focused()
    expect(page.locator(f"#fault-{option}")).to_be_in_viewport(ratio=1)


def test_advice_works_when_it_is_followed(page, service):
    page.set_viewport_size(PHONE)
    page.goto(service.url)
    drop(page, {"f": export(lambda x: jnp.tanh(x), X, shapes=["b, 3"])})
    page.get_by_label("Microcontroller").check()
    button(page, "Convert").click()
    expect(page.locator("#files-fault")).to_be_in_viewport()
    page.select_option("[name=quantize]", re.search(r"or use quantize=(\w+)", page.inner_text("#files-fault"))[1])

    button(page, "Convert").click()
    expect_blamed(page, "dims")
    advised = page.locator("#fault-dims code").last.inner_text()
    page.fill("[name=dims]", "b=4,b=5")
    page.keyboard.press("Tab")
    expect(page.locator("#fault-dims")).to_contain_text("gives b as both 4 and 5")
    page.fill("[name=dims]", f" dims={advised}")
    choose(page, parity="off")
    convert(page, "Parity is off")
    expect(page.locator("[aria-invalid=true]")).to_have_count(0)


def test_a_quantized_model_of_other_weights_is_not_advised_to_change_its_mode(page, service):
    first, second = export(lambda x: x @ rand(3, 512, seed=1), X), export(lambda x: x @ rand(3, 512, seed=2), X)
    page.goto(service.url)
    drop(page, {"f": first, "m.tflite": service.convert(second, quantize="int8_weights", parity="off").content})
    page.select_option("[name=quantize]", "int8_weights")
    convert(page, "Parity fails", press="Verify")
    expect(page.locator("#job .verdict")).to_contain_text("made from this artifact, with the same weights")
    expect(page.locator("#job .verdict")).not_to_contain_text("quantize=")
    expect(page.locator("#job .verdict")).to_contain_text("Checked m.tflite")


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
    expect_blamed(page, "c_name")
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
        state = {"kind": "convert", "baseline": "True", **chosen.model_dump()}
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
