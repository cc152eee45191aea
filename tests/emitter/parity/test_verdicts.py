import subprocess

import flatbuffers
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from jax import lax

from jax2tflite.emitter.runtimes import OLD_RUNTIME
from jax2tflite.reports.text import evidence
from jax2tflite.schemas.limits import Limits
from jax2tflite.schemas.problem import InvalidModel
from jax2tflite.schemas.report import Report
from tests.support import BACKENDS, rand

W1, W2, X = rand(6, 8), rand(8, 3), rand(2, 6)


def mlp(x):
    return {"logits": jnp.tanh(x @ W1) @ W2}


def edited(bench, edit):
    """A copy of the latest model, after `edit` has had its `ModelT`."""
    model = schema.ModelT.InitFromPackedBuf(bench.model.read_bytes())
    edit(model)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bench.file(builder.Output())


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_report(bench, backend):
    stages = []
    report = bench.export(mlp, X).convert(options={"backend": backend}, progress=stages.append)
    assert (report.verdict, report.backend, report.functions) == ("pass", backend, {"serving_default": "mlp"})
    assert report.model.ops == {"FULLY_CONNECTED": 2, "TANH": 1}
    assert (report.model.size, report.model.oldest_runtime) == (bench.model.stat().st_size, "2.7.0")
    assert list(report.seconds) == stages == ["read", "import", "optimize", "emit", "check"]
    assert ("tensorflow" in report.versions) == (backend == "tf")
    assert (
        {check.runtime for check in report.checks if check.decisive}
        == set(report.runtimes)
        == {"xnnpack", "builtin", "compiled_model"}
    )
    assert Report.model_validate_json(report.model_dump_json()) == report


def test_one_corrupted_weight_fails(bench):
    bench.export(mlp, X).convert(options={"parity": "off"})
    report = bench.verify()
    assert (report.verdict, report.backend) == ("pass", None)

    content, weight = bench.model.read_bytes(), W1[2, 5]
    assert content.count(weight.tobytes()) == 1
    report = bench.verify(bench.file(content.replace(weight.tobytes(), (weight + np.float32(0.1)).tobytes())))
    assert (report.verdict, report.culprit.op, report.culprit.cause) == ("fail", "dot_general", "weights_differ")
    assert "maintainers" not in report.summary
    assert np.load(bench.failing)["x"].shape == X.shape


def halved(*shape, seed):
    return np.random.default_rng(seed).standard_normal(shape).astype(jnp.bfloat16).astype(np.float32) / 16


NETWORKS = {
    "before a gelu": lambda w: lambda x: jax.nn.gelu(x @ w[0]) @ halved(256, 256, seed=2),
    "in a scan": lambda w: lambda x: lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, w)[0],
}


@pytest.mark.parametrize("network", NETWORKS.values(), ids=NETWORKS)
def test_a_layer_that_was_trained_further_has_other_weights(bench, network):
    weights, x = halved(2, 256, 256, seed=1), rand(2, 256)
    bench.export(network(weights), x).convert(options={"parity": "off"})
    weights = weights.copy()
    weights[0, :9] = weights[0, 9:18]  # no number is new
    assert bench.export(network(weights), x).verify().culprit.cause == "weights_differ"


def test_weights_into_which_a_scale_was_folded_do_not_differ(bench):
    bench.export(lambda x: jnp.sin((x[::-1] @ W1) * 3) @ W1.T, X).convert(options={"parity": "off"})
    assert bench.export(lambda x: jnp.sin((x @ W1) * 3) @ W1.T, X).verify().culprit.cause == "wrong_op"


@pytest.mark.parametrize("mode", ["int8_weights", "int8"])
def test_a_quantized_model_is_called_that(bench, mode):
    weights, x = rand(64, 32), rand(8, 64)
    bench.export(lambda x: x @ weights, x).convert(
        options={"quantize": mode, "parity": "off"}, samples=[bench.npz(x=x)]
    )
    report = bench.verify()
    assert (report.verdict, report.culprit.cause) == ("fail", "quantization")
    assert f"quantize={mode}," in report.summary


def test_a_cache_with_few_rows_written_has_the_tolerance_of_those(bench):
    bench.export(lambda x: jnp.zeros((1024, 8)).at[:2].set(x @ W1), X)
    (output,) = bench.convert(samples=[bench.npz(x=X)]).checks[0].outputs
    assert output.atol == pytest.approx(1e-3 * np.abs(X @ W1).mean())


def test_with_parity_off_nothing_runs(cold_bench, monkeypatch):
    cold_bench.export(mlp, X)
    monkeypatch.setattr(subprocess, "Popen", None)
    monkeypatch.setattr("jax2tflite.emitter.parity.reference.Reference.run", None)
    report = cold_bench.convert(options={"parity": "off"})
    assert (report.verdict, report.checks, report.deployment) == ("off", [], None)
    assert report.model.ops["TANH"] == 1


@pytest.mark.parametrize("shapes", [None, ["b, 256", ""]], ids=["static", "symbolic"])
def test_time_and_memory_by_line(bench, shapes):
    square = rand(256, 256) / 16

    def function(x, count):
        def step(_, h):
            wide = jnp.tanh(h[:, :, None] * h[:, None, :])
            return wide.mean(1)

        return lax.fori_loop(0, count % 2 + 2, step, jnp.tanh(x @ square))

    bench.export(function, rand(8, 256), np.int32(1), shapes=shapes)
    deployment = bench.convert(samples=[bench.npz(x=rand(8, 256), count=1)]).deployment
    costs = deployment.costs["serving_default"]
    lines = {each.source.line - function.__code__.co_firstlineno: each for each in costs.lines}
    assert (lines[2].ops["TANH"], lines[5].ops["FULLY_CONNECTED"], lines[5].ops["WHILE"]) == (1, 1, 1)
    product = 8 * 256 * 256 * 4
    assert 2 * product <= lines[2].peak_bytes <= costs.peak_bytes < 2.1 * product and lines[3].peak_bytes < product / 10
    assert sum(each.ms for each in costs.lines) == pytest.approx(deployment.latency_ms["serving_default"], rel=0.02)


LIBRARY = """
import jax, jax.numpy as jnp

def block(x, up, down):
    with jax.named_scope("up"):
        wide = jnp.tanh(x @ up)
        wide = jnp.where(wide > 2, 0, wide)
    with jax.named_scope("down"):
        x = jnp.tanh(wide @ down)
        return jnp.where(x < 2, x, 1)

def scoped(x, ups, downs):
    for i in range(2):
        with jax.named_scope(f"layer_{i}"):
            x = block(x, ups[i], downs[i])
    with jax.named_scope("scanned"):
        return jax.lax.scan(lambda x, weights: (block(x, *weights), None), x, (ups, downs))[0]

class Linear:
    def __call__(self, x, weights):
        return x @ weights

class Sort:
    def __call__(self, x):
        return jnp.sort(x)

class Network:
    def __call__(self, x, ups, downs):
        return Sort()(Linear()(x, ups[0]))
"""


def from_a_library(bench, name):
    """The report on a model that is written in an installed package, and called from one line here."""
    library, ups, downs = {}, rand(12, 128, 256) / 12, rand(12, 256, 128) / 16
    exec(compile(LIBRARY, "/env/site-packages/library.py", "exec"), library)
    model = eval(name, library)
    return bench.export(lambda x: model(x, ups, downs), rand(64, 128), shapes=["b, 128"]).convert(
        samples=[bench.npz(x=rand(64, 128))]
    )


def test_a_library_model_is_broken_down_by_module(bench):
    report = from_a_library(bench, "scoped")
    lines = {each.module: each for each in report.deployment.costs["serving_default"].lines}
    assert {each.source.file for each in lines.values()} == {__file__}
    assert lines.keys() >= {"layer_*/up", "layer_*/down", "scanned/up", "scanned/down"}
    assert (lines["layer_*/up"].ops["TANH"], lines["layer_*/up"].source.name) == (2, "jit(<lambda>)")
    [note] = [note for note in report.notes if "untested" in note]
    assert note.count(__file__) == 1
    assert "never true in scanned/up; never false in scanned/down" in note


@pytest.mark.parametrize("mode", ["int4_weights", "int8_weights", "int8"])
def test_a_quantized_model_is_broken_down_too(bench, mode):
    weights = rand(512, 512) / 20
    bench.export(lambda x: jnp.tanh(x @ weights), rand(512, 512))
    report = bench.convert(options={"quantize": mode}, samples=[bench.npz(x=rand(512, 512))])
    assert any("FULLY_CONNECTED" in each.ops for each in report.deployment.costs["serving_default"].lines)


def test_without_scopes_the_modules_are_the_classes_and_latency_has_its_spread_and_sizes(bench):
    report = from_a_library(bench, "Network()")
    assert {each.module for each in report.deployment.costs["serving_default"].lines} == {
        "Network/Linear",
        "Network/Sort",
    }
    assert {each.module for each in report.deployment.outside_xnnpack if each.op == "TOPK_V2"} == {"Network/Sort"}
    timing = report.deployment.timings["serving_default"]
    assert report.deployment.latency_ms["serving_default"] == timing.fastest_ms <= timing.median_ms <= timing.slowest_ms
    assert (timing.sizes, timing.shapes, timing.runs > 1) == ({"b": 64}, {"x": [64, 128]}, True)
    assert f"slowest {timing.slowest_ms:g}; at b=64" in evidence(report)


def test_what_a_deployer_needs(bench):
    def function(x):
        hidden = jnp.tanh(x @ W1)
        return jnp.tanh(jnp.sort(hidden) @ W2)

    deployment = bench.export(function, X).convert().deployment
    assert deployment.latency_ms["serving_default"] > 0
    assert deployment.xnnpack_partitions >= 2
    for findings in (deployment.outside_xnnpack, deployment.gpu_obstacles, deployment.micro_obstacles):
        [top_k] = [each for each in findings if each.op == "TOPK_V2"]
        assert (top_k.source.file, top_k.source.line) == (__file__, function.__code__.co_firstlineno + 2)
        assert not {"FULLY_CONNECTED", "TANH"} & {each.op for each in findings}


def rename(model):
    [signature] = model.signatureDefs
    for i, each in enumerate(signature.inputs):
        each.name = f"args_{i}"
    model.subgraphs[0].inputs = model.subgraphs[0].inputs[::-1].copy()


@pytest.mark.parametrize("edit", [rename, lambda model: model.signatureDefs.clear()], ids=["numbered", "unnamed"])
def test_other_converters_names_are_matched_in_order(bench, edit):
    bench.export(lambda a, b: (a - b, a * b), X, X).convert(options={"parity": "off"})
    assert bench.verify(edited(bench, edit)).verdict == "pass"


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (lambda x: (x, x), "it has 2 outputs, and the artifact has 1"),
        (lambda x: x.T, "is float32[6, 2], and JAX gives float32[2, 6]"),
        (lambda x: x.astype(int), "is int32[2, 6]"),
    ],
)
def test_the_model_of_another_function_fails(bench, other, cause):
    bench.export(other, X).convert(options={"parity": "off"})
    report = bench.export(lambda x: -x, X).verify()
    assert report.verdict == "fail"
    assert cause in report.summary


def test_what_is_not_a_model_is_refused(bench):
    bench.export(mlp, X).convert(options={"parity": "off"})
    for content in (b"", bench.artifact.read_bytes(), bench.model.read_bytes()[:300]):
        with pytest.raises(InvalidModel):
            bench.verify(bench.file(content))


def test_an_op_that_the_interpreter_lacks_is_a_finding(bench):
    def use_flex(model):
        code = model.operatorCodes[0]
        code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.CUSTOM
        code.customCode = "FlexErf"

    bench.export(jnp.tanh, X).convert(options={"parity": "off"})
    report = bench.verify(edited(bench, use_flex))
    assert (report.verdict, report.checks[0].status, report.model.ops) == ("fail", "error", {"FlexErf": 1})


def test_a_crash_is_a_finding(cold_bench):
    def use_floor_mod(model):
        """The least integer modulo -1 is a SIGFPE."""
        model.operatorCodes[0].builtinCode = model.operatorCodes[0].deprecatedBuiltinCode = (
            schema.BuiltinOperator.FLOOR_MOD
        )
        model.subgraphs[0].operators[0].builtinOptionsType = 0

    x = np.int32([1])
    cold_bench.export(jnp.maximum, x, x).convert(options={"parity": "off"})
    samples = [cold_bench.npz(arr_0=[-(2**31)], arr_1=[-1]), cold_bench.npz(arr_0=[-1], arr_1=[-3])]
    report = cold_bench.verify(edited(cold_bench, use_floor_mod), samples=samples)
    assert [check.status for check in report.checks[:2]] == ["crash", "pass"]
    assert (report.verdict, "crashes the interpreter" in report.summary) == ("fail", True)


def test_a_hang_is_a_finding(cold_bench):
    cold_bench.export(lambda x: lax.while_loop(lambda x: jnp.sin(x) < 2, jnp.cos, x), rand())
    cold_bench.convert(options={"parity": "off"})
    report = cold_bench.export(jnp.cos, rand()).verify(limits=Limits(run_seconds=2))
    assert (report.verdict, [check.status for check in report.checks]) == ("fail", ["hang"])
    assert "Look for a loop" not in report.summary  # the function has none


def test_the_old_runtime(old_runtime, bench, monkeypatch):
    monkeypatch.setenv(OLD_RUNTIME, old_runtime)
    bench.export(lambda x, small: (mlp(x), small + small), X, np.uint16([1, 2]), shapes=["b, 6", "2"])
    report = bench.convert()
    assert report.runtimes["tflite_runtime"].startswith("tflite-runtime 2.14")
    assert {check.status for check in report.checks if check.runtime == "tflite_runtime"} == {"pass"}
    assert "tflite_runtime" not in bench.convert(options={"target": "litert"}).runtimes


@pytest.mark.slow
def test_a_transposed_batch_times_one_matrix_on_the_old_runtime(old_runtime, bench, monkeypatch):
    monkeypatch.setenv(OLD_RUNTIME, old_runtime)
    bench.export(lambda x, y, z: (x.mT @ y, (x + 1).mT @ z.T), rand(4, 3, 8), rand(3, 2), rand(2, 3))
    report = bench.convert(options={"backend": "tf"})
    assert (report.verdict, "tflite_runtime" in report.runtimes) == ("pass", True)


def test_an_old_runtime_that_does_not_start_is_not_a_pass(bench, monkeypatch):
    monkeypatch.setenv(OLD_RUNTIME, str(bench.folder / "no-python"))
    report = bench.export(mlp, X).convert()
    assert report.verdict == "unverified"
    assert OLD_RUNTIME in report.summary


def test_a_report_with_only_its_first_fields_still_opens():
    assert Report.model_validate({"verdict": "off", "summary": "", "backend": "tf"}).version == 1
