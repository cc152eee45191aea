import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from jax import lax

from jax2tflite.emitter.frontend import artifact
from jax2tflite.emitter.frontend.artifact import bytecode
from jax2tflite.emitter.lowering.registry import RULES
from jax2tflite.emitter.parity.reference import xla
from jax2tflite.emitter.parity.reference.runnable import NotRunnable, Runnable
from jax2tflite.files import checkpoints
from tests.support import export, rand

LARGE = rand(200, 200)


@pytest.mark.parametrize("platforms", [["tpu"], ["cuda", "cpu"]])
def test_exports_for_other_platforms(bench, platforms):
    def function(x, unused):
        return lax.platform_dependent(x, cpu=jnp.sin, default=jnp.cos)

    assert bench.export(function, rand(3), rand(2), platforms=platforms).convert().verdict == "pass"


def test_fixed_shapes_around_an_artifact_of_symbolic_ones(bench):
    inner = jax.export.deserialize(bytearray(export(lambda x: x + jnp.arange(x.size), rand(3), shapes=["n"])))
    assert bench.export(lambda x: inner.call(2 * x), rand(5)).convert().verdict == "pass"


def test_a_factorization_of_empty_matrices(bench):
    assert bench.export(jnp.linalg.cholesky, np.zeros((1000, 0, 0), np.float32)).convert().verdict == "pass"


def test_an_export_for_a_mesh(bench):
    mesh = jax.sharding.AbstractMesh((4,), ("data",), (jax.sharding.AxisType.Auto,))
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("data"))
    spec = jax.ShapeDtypeStruct((8, 2), np.float32, sharding=sharding)
    bench.export(lambda x: lax.with_sharding_constraint(jnp.tanh(x), sharding).sum(0), spec)
    assert bench.convert().verdict == "pass"


def test_keys_and_wide_and_narrow_types(bench):
    def function(key, wide, narrow):
        return jax.random.bits(key, (3,), np.uint32), wide * 3, jnp.tanh(narrow) * narrow

    with jax.enable_x64(True):
        bench.export(function, jax.random.key(0), np.int64([1, 2]), jnp.ones(9, jnp.bfloat16))
    report = bench.convert()
    assert report.verdict == "pass"
    assert [(x.dtype, x.rtol) for x in report.checks[0].outputs] == [("uint32", 0), ("int64", 0), ("float32", 4e-2)]


def test_only_an_output_that_is_computed_in_a_half_type_gets_its_tolerance(bench):
    def function(x, stored):
        return (x.astype(jnp.float16) ** 2).astype(jnp.float32), x * stored.astype(jnp.float32)

    report = bench.export(function, rand(4), rand(4, dtype=np.float16)).convert()
    assert [output.rtol for output in report.checks[0].outputs] == [1e-2, 1e-3]


def test_bound_weights_reach_the_reference(bench):
    bench.export(lambda params, x: x @ params["w"], {"w": rand(3, 2)}, rand(1, 3))
    weights = bench.npz(w=rand(3, 2).astype(np.float64))
    assert bench.convert(weights=weights).verdict == "pass"
    assert bench.verify(weights=bench.npz(w=rand(3, 2, seed=1))).culprit.cause == "weights_differ"
    assert "send those" in bench.verify().summary


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_bug_in_the_compilers_reading_of_the_artifacts_weights_fails(bench, monkeypatch, dtype):
    split, weights = bytecode.split, jnp.asarray(LARGE, dtype)

    def shifted(code):
        code, found = split(code)
        return code, {marker: np.roll(data, 4) for marker, data in found.items()}

    bench.export(lambda x: x @ weights, rand(2, 200))
    assert bench.convert().verdict == "pass"
    monkeypatch.setattr(bytecode, "split", shifted)
    assert bench.convert().verdict == "fail"


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float8_e4m3fn])
def test_a_bug_in_the_compilers_reading_of_a_checkpoint_fails(bench, monkeypatch, dtype):
    read, weights = checkpoints.read_checkpoint, bench.file(safetensors.numpy.save({"w": rand(3, 2).astype(dtype)}))
    bench.export(lambda params, x: x @ params["w"], {"w": rand(3, 2)}, rand(1, 3))
    assert bench.convert(weights=weights).verdict == "pass"
    monkeypatch.setattr(checkpoints, "read_checkpoint", lambda path: {key: x[::-1] for key, x in read(path).items()})
    assert bench.convert(weights=weights).verdict == "fail"


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_ops_that_only_accelerators_have(bench, platform):
    def function(x, weights, groups):
        return lax.ragged_dot(x, weights, groups), lax.approx_max_k(x, 2), lax.approx_min_k(x, 3, 0)

    bench.export(function, rand(20, 24), rand(3, 24, 5), np.int32([1, 2, 3]), platforms=[platform])
    assert bench.convert().verdict == "pass"


@pytest.mark.parametrize("shapes", [None, ["b, _"]])
def test_approximate_top_k_breaks_ties_as_a_stable_sort_does(bench, shapes):
    def function(x):
        return [(top(x, 9), top(x, 2, aggregate_to_topk=False)) for top in (lax.approx_max_k, lax.approx_min_k)]

    x = rand(2, 300).round()
    report = bench.export(function, x, shapes=shapes).convert(samples=[bench.npz(x=x)])
    assert (report.verdict, [check.sample for check in report.checks if check.failed]) == ("pass", [])


def test_the_lapack_calls_of_an_old_release(bench):
    assert bench.convert(Path(__file__).parents[1] / "lowering/linalg/old_calls/forms.jaxexport").verdict == "pass"


def runnable_of(path):
    return Runnable(artifact.read(path), RULES, None, {})


def test_the_steps_of_an_unrolled_loop_share_their_kernels(bench, monkeypatch):
    def updates(x, rows):
        for i in range(40):
            x = x.at[i].add(jnp.tanh(x[i - 1] + rows[i]))
        return x

    compiled, made = xla.compiled, []
    monkeypatch.setattr(xla, "compiled", lambda *given: made.append(x := compiled(*given)) or x)
    assert bench.export(updates, rand(40, 3), rand(40, 3)).convert().verdict == "pass"
    assert len(set(re.findall(r"slice=\{.*?\}", made[0].hlo_modules()[0].to_string()))) < 5


@pytest.mark.slow
def test_a_great_many_outputs_share_their_kernels(cold_bench, monkeypatch):
    compiled, made, x = xla.compiled, [], rand(8)
    monkeypatch.setattr(xla, "compiled", lambda *given: made.append(x := compiled(*given)) or x)
    runnable = runnable_of(cold_bench.export(lambda x: [jnp.tanh(x * i) for i in range(2, 302)], x).artifact)
    np.testing.assert_allclose(runnable.compile([x.shape], quickly=True)([x], 9, 0).results[7], np.tanh(x * 9), 1e-5)
    assert "multiply_tanh_fusion" not in made[0].hlo_modules()[0].to_string()


def test_some_sample_has_several_frames_after_strided_layers(bench):
    def frames(x):
        return lax.reduce_window(x, -jnp.inf, lax.max, [400], [320], "VALID")

    report = bench.export(frames, rand(400), shapes=["n"], constraints=["n >= 400"]).convert()
    assert max(check.outputs[0].shape[0] for check in report.checks) > 1


def test_large_constants_stay_out_of_what_xla_compiles(cold_bench):
    def function(x):
        return lax.fori_loop(0, 3, lambda _, h: jax.jit(lambda h: jnp.tanh(h @ LARGE))(h), x)

    x = rand(2, 200) / 100
    runnable = runnable_of(cold_bench.export(function, x).artifact)
    assert len(runnable._code) < LARGE.nbytes / 10
    np.testing.assert_allclose(runnable.compile([x.shape], quickly=False)([x], 9, 0).results[0], function(x), atol=1e-3)


def test_an_unknown_custom_call_is_never_run_even_from_a_dead_branch(bench):
    def function(x):
        unknown = jax.ffi.ffi_call("not_on_the_list", jax.ShapeDtypeStruct(x.shape, x.dtype))
        return lax.platform_dependent(x, cpu=jnp.sin, default=unknown)

    allowed = [jax.export.DisabledSafetyCheck.custom_call("not_on_the_list")]
    exported = jax.export.export(jax.jit(function), platforms=["cpu", "tpu"], disabled_checks=allowed)(rand(3))
    bench.artifact = bench.file(exported.serialize())
    with pytest.raises(NotRunnable, match="not_on_the_list"):
        runnable_of(bench.artifact)
    report = bench.convert()
    assert report.verdict == "unverified"
    assert all(word in report.summary for word in ("not_on_the_list", "expected_", "parity=report"))


def test_expected_outputs_stand_in_where_xla_cannot_run(bench):
    x = rand(3, 3) + 3 * np.eye(3, dtype=np.float32)
    bench.export(lambda x: {"inverse": jnp.linalg.inv(x)}, x, platforms=["cuda"])
    assert bench.convert().verdict == bench.convert(samples=[bench.npz(x=x)]).verdict == "unverified"
    assert bench.convert(samples=[bench.npz(x=x, expected_inverse=np.linalg.inv(x))]).verdict == "pass"
    assert bench.convert(samples=[bench.npz(x=x, expected_inverse=x)]).verdict == "fail"


def test_a_loop_that_never_ends_in_jax_is_unverified(tmp_path):
    """In a process of its own, since XLA spins on until that ends."""
    (tmp_path / "a").write_bytes(export(lambda x: lax.while_loop(lambda x: jnp.sin(x) < 2, jnp.cos, x), rand()))
    script = """
import pathlib, emitter, schemas.limits, schemas.options
options, limits = schemas.options.Options(backend="direct"), schemas.limits.Limits(run_seconds=0.3)
report = emitter.convert(pathlib.Path("a"), pathlib.Path("m"), options, limits=limits)
print(report.verdict, report.summary)
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout[:49]) == (0, "unverified JAX itself had not finished after 0.3 "), result
