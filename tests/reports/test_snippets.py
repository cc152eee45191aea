"""The report says what a model takes and gives, and its code runs."""

import ast
import json
import os
import shutil
import subprocess
import sys
from urllib.parse import unquote, urlparse

import jax
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.tools import flatbuffer_utils
from playwright.sync_api import expect

from jax2tflite import emitter
from jax2tflite.emitter.runtimes import OLD_RUNTIME
from jax2tflite.emitter.targets.gpu.runtime import LAVAPIPE, with_lavapipe
from jax2tflite.reports import snippets
from jax2tflite.reports.html import report_html
from jax2tflite.reports.text import evidence
from jax2tflite.schemas.formats import FORMATS
from jax2tflite.schemas.options import Options
from jax2tflite.schemas.report import Report
from jax2tflite.schemas.signature import ModelTensor, Signature
from tests.service.artifacts import export, npz
from tests.service.harness import ROOT, cli, needs

ODD = 'it\'s "$b" #1 \\ 😀'
SAMPLES = npz(x=np.linspace(-1, 3, 60, dtype=np.float32).reshape(20, 3))
BIAS = np.linspace(1, 2, 10, dtype=np.float32)


def dense(x):
    """Gives BIAS for zeros."""
    return {"y": x @ np.full((3, 10), 0.25, np.float32) + BIAS}


@pytest.fixture(scope="module")
def artifact():
    return export(dense, jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 3"), np.float32))


@pytest.fixture
def converted(service, tmp_path):
    """Gives the report, and saves the model as a browser would."""

    def convert(*files, **options):
        response = service.http.post("/v1/convert", files=files, params={"parity": "off", **options})
        name = unquote(response.raise_for_status().headers["Content-Disposition"].partition("UTF-8''")[2])
        (tmp_path / name).write_bytes(response.content)
        return Report.model_validate_json(service.http.get(f"/v1/jobs/{response.headers['X-Job-Id']}/report").content)

    return convert


def printed_by(code, folder, monkeypatch):
    monkeypatch.chdir(folder)
    exec(code, {"print": (printed := []).append})
    return printed


def logged_by(code, folder, page, runtime="litertjs"):
    """In a page whose server has the folder, and the npm packages."""
    packages = ROOT / ".tools" / runtime
    needs((packages / "node_modules").exists(), f"{runtime}: run .ci/install-formats")
    imports = {f"@litertjs/{name}": f"/node_modules/@litertjs/{name}/dist/index.js" for name in ("core", "wasm-utils")}
    imports["@tensorflow/tfjs"] = "/node_modules/@tensorflow/tfjs/dist/tf.fesm.min.js"
    (folder / "index.html").write_text(f'<script type="importmap">{json.dumps({"imports": imports})}</script>')
    (folder / "call.js").write_text(
        f"export const logged = [], console = {{ log: (x) => logged.push([...x]) }};\n{code}"
    )
    (folder / "node_modules").symlink_to(packages / "node_modules")
    page.route("**/*", lambda route: route.fulfill(path=folder / unquote(urlparse(route.request.url).path[1:])))
    page.goto("http://127.0.0.1:8000/index.html")
    return page.evaluate("import('/call.js').then((module) => module.logged)")


def test_shapes_are_symbolic_and_the_code_runs(converted, artifact, tmp_path, monkeypatch, page):
    other = export(lambda x, n: x * n, np.float32([1, 2]), np.float32(2))
    files = ("artifact", ("other.jaxexport", other)), ("artifact", ("l'été #1.jaxexport", artifact))
    report = converted(*files)
    assert [[x.spelled for x in each.tensors] for each in report.signatures] == [
        ["float32[2]", "float32[]", "float32[2]"],
        ["float32[b, 3]", "float32[b, 10]"],
    ]
    first, second = (each.code for each in report.signatures)
    np.testing.assert_array_equal(printed_by(first["python"], tmp_path, monkeypatch), [[0, 0]])
    np.testing.assert_allclose(printed_by(second["python"], tmp_path, monkeypatch)[0][0], BIAS)
    assert "pinned by dims" in second["javascript"]
    converted(*files, dims=f"b={report.signatures[1].inputs[0].example_shape[0]}")
    np.testing.assert_allclose(logged_by(second["javascript"], tmp_path, page)[0][:10], BIAS)

    page.set_content(report_html(report))
    shown = page.locator(".signature").last
    expect(shown).to_contain_text("y float32 [b, 10]")
    shown.get_by_text("Swift", exact=True).click()
    assert shown.locator("pre:visible").text_content() == second["swift"]


def test_a_quantized_model_has_scales_and_zero_points(converted, artifact, service, tmp_path, monkeypatch):
    files = ("artifact", ("q.jaxexport", artifact)), ("samples", ("s.npz", SAMPLES))
    report = converted(*files, quantize="int8", quantize_io="integer")
    [signature] = report.signatures
    runner = Interpreter(str(tmp_path / "q.tflite")).get_signature_runner()
    details = runner.get_input_details() | runner.get_output_details()
    assert [x.spelled for x in signature.tensors] == ["int8[b, 3]", "int8[b, 10]"]
    assert {x.name: (x.scale, x.zero_point) for x in signature.tensors} == {
        name: each["quantization"] for name, each in details.items()
    }
    np.testing.assert_allclose(printed_by(signature.code["python"], tmp_path, monkeypatch)[0][0], BIAS, atol=0.05)
    assert "quantize_io=float" in signature.code["javascript"]
    for text in (report_html(report), evidence(report)):
        assert f"zero point {signature.inputs[0].zero_point}" in text

    files = {"artifact": artifact, "model": (tmp_path / "q.tflite").read_bytes()}
    verified = service.http.post("/v1/verify?parity=off", files=files).json()
    assert verified["signatures"] == [signature.model_dump() | {"code": {}}]


def test_a_model_from_elsewhere_has_its_own_names_and_sizes(artifact, tmp_path):
    (tmp_path / "a").write_bytes(artifact)
    emitter.convert(tmp_path / "a", tmp_path / "m", Options(backend="direct", parity="off", dims="b=4"))
    model = flatbuffer_utils.read_model(str(tmp_path / "m"))
    model.signatureDefs, [graph] = None, model.subgraphs
    graph.tensors[graph.inputs[0]].name = "features:0"
    flatbuffer_utils.write_model(model, str(tmp_path / "m"))
    [signature] = emitter.verify(tmp_path / "a", tmp_path / "m", Options(parity="off")).signatures
    assert (signature.name, signature.inputs[0].name, signature.inputs[0].shape) == ("", "features:0", [4, 3])


@pytest.mark.parametrize("format_name", ["saved_model", "graph_def", "tfjs", "onnx"])
def test_plain_tensorflow_has_its_own_names_and_types(format_name, tmp_path, monkeypatch, page):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b"), np.uint8)
    (tmp_path / "a").write_bytes(export(lambda state: {"state": state + 7}, spec))
    options = Options(format=format_name, parity="off")
    model = tmp_path / f"model{FORMATS[format_name].extension}"
    snippets.name_files(report := emitter.convert(tmp_path / "a", model, options), ["a"], model.name)
    [signature] = report.signatures
    if format_name == "tfjs":
        shutil.unpack_archive(model, tmp_path / "model")
        [result] = logged_by(signature.code["javascript"], tmp_path, page, "tfjs")
    else:
        [result] = printed_by(signature.code["python"], tmp_path, monkeypatch)
    np.testing.assert_array_equal(result, [7] * signature.outputs[0].example_size)
    assert signature.outputs[0].spelled == ("int32[b]" if format_name == "tfjs" else "uint8[b]")


def test_the_command_line_names_its_own_files(artifact, tmp_path):
    (tmp_path / "in.jaxexport").write_bytes(artifact)
    result = cli("convert", "in.jaxexport", "-o", "out.tflite", "--report", "r.json", "--dims", "b=2", cwd=tmp_path)
    assert "Signature serving_default:\n  in   x  float32[2, 3]\n  out  y  float32[2, 10]\n" in result.stderr
    report = Report.model_validate_json((tmp_path / "r.json").read_bytes())
    assert report.artifacts == ["in.jaxexport"]
    assert all('"out.tflite"' in code for code in report.signatures[0].code.values())


def run_by(python, code, folder, **environment):
    """The numbers that the code prints in a process of its own, and its log."""
    code = f"import numpy\nprint = lambda x, write=print: write(numpy.ravel(x).tolist())\n{code}"
    done = subprocess.run(
        [python, "-c", code], cwd=folder, env=os.environ | environment, capture_output=True, text=True
    )
    assert not done.returncode, done.stderr
    return json.loads(done.stdout.splitlines()[-1]), done.stderr


def test_the_python_code_runs_on_the_old_runtime_just_where_the_model_suits_it(converted, artifact, tmp_path):
    needs(python := os.environ.get(OLD_RUNTIME), "tflite-runtime: run `make old-runtime`")
    report = converted(("artifact", ("m.jaxexport", artifact)))
    code = report.signatures[0].code
    assert report.model.oldest_runtime == "2.7.0"
    np.testing.assert_allclose(run_by(python, code["python"], tmp_path)[0][:10], BIAS)
    assert ("litert:litert:" in code["kotlin"], "pod 'TensorFlowLiteSwift'" in code["swift"]) == (True, True)

    current = converted(("artifact", ("m.jaxexport", artifact)), target="litert").signatures[0].code
    assert ("tflite_runtime" in current["python"], "swift" in current) == (False, False)
    report.model.oldest_runtime = "2.21.0"
    assert "needs runtime 2.21.0" in snippets.code(report.signatures[0], report, "m")["swift"]


@pytest.mark.parametrize("dims", [{}, {"dims": "b=3", "cpu_fallback": "true"}], ids=["symbolic", "with the CPU"])
def test_a_model_for_the_gpu_is_called_on_the_gpu(converted, artifact, tmp_path, monkeypatch, dims):
    needs((ROOT / ".tools/lavapipe/ready").exists(), "lavapipe: make lavapipe")
    monkeypatch.setenv(LAVAPIPE, str(ROOT / ".tools/lavapipe"))
    code = converted(("artifact", ("m.jaxexport", artifact)), target="gpu", **dims).signatures[0].code
    numbers, log = run_by(sys.executable, code["python"], tmp_path, **with_lavapipe())
    np.testing.assert_allclose(np.reshape(numbers, (-1, 10))[-1], BIAS, rtol=1e-6)
    assert "Selected adapter" in log
    assert ("Accelerator.GPU, Accelerator.CPU" if dims else "(Accelerator.GPU)") in code["kotlin"]
    assert ("litert-gpu" in code["kotlin"], "MetalDelegate()" in code["swift"]) == (True, True)


@pytest.mark.parametrize(
    ("format_name", "target"),
    [*((x, "portable") for x in ("tflite", "saved_model", "graph_def", "tfjs", "onnx")), ("tflite", "gpu")],
)
def test_no_name_adds_a_line_or_ends_a_string(format_name, target):
    def code(name):
        tensor = ModelTensor(name=name, shape=[name], example_shape=[1], dtype="float32", jax_dtype="float32")
        report = Report(verdict="off", summary="", backend="tf", options={"format": format_name, "target": target})
        return snippets.code(Signature(name=name, inputs=[tensor], outputs=[tensor]), report, name)

    plain, odd = code("plain"), code(f"{ODD}\n")
    assert [len(each.splitlines()) for each in odd.values()] == [len(each.splitlines()) for each in plain.values()]
    if "python" in odd:
        assert f"{ODD}\n" in [x.value for x in ast.walk(ast.parse(odd["python"])) if isinstance(x, ast.Constant)]
    if format_name == "tflite":
        assert r""""it's \"\$b\" #1 \\ \ud83d\ude00\n""" in odd["kotlin"]
        assert r"""(with: "it's \u{22}$b\u{22} #1 \u{5c} 😀\u{a}")""" in odd["swift"]
