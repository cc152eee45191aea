import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from jax2tflite import emitter
from jax2tflite.emitter.frontend.loading import load_entries
from jax2tflite.emitter.ir import workspace
from jax2tflite.emitter.parity.samples import read_samples
from jax2tflite.schemas import Options
from jax2tflite.schemas.limits import Limits
from jax2tflite.schemas.problem import InvalidSamples, LimitExceeded
from tests.support import export, rand

X, IDS = rand(2, 3), np.int32([1, 0])
Y = X[IDS]


@pytest.fixture
def bench(bench):
    return bench.export(lambda x, ids: {"y": x[ids]}, X, IDS)


def test_samples_as_numpy_saves_them(bench):
    positional = bench.folder / "positional.npz"
    np.savez(positional, X, IDS)
    samples = [
        bench.npz(x=X.astype(np.float64), ids=[1, 0], expected_y=Y.astype(np.float64)),
        bench.npz(np.savez_compressed, x=np.asfortranarray(X), ids=IDS.astype(">u2"), expected_y=np.asfortranarray(Y)),
        bench.npz(x=X, ids=[1.0, 0.0], expected_y=Y),
        positional,
    ]
    report = bench.convert(samples=samples)
    assert report.summary.startswith("The model matches JAX exactly on 4 given samples, ")


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": X}, "It lacks ids"),
        ({"x": X, "ids": IDS, "expected_z": Y}, "no input or output for expected_z"),
        ({"x": X.T, "ids": IDS}, r"x has the shape \[3, 2\], and the artifact wants \[2, 3\]"),
        ({"x": X[0], "ids": IDS}, r"x has the shape \[3\]"),
        ({"x": X, "ids": IDS, "expected_y": Y[0]}, r"y has the shape \[3\]"),
        ({"x": X, "ids": [0.5, 1]}, "cannot hold"),
        ({"x": X, "ids": [2**40, 1]}, "cannot hold"),
        ({"x": X + 1j, "ids": IDS}, "x is complex64"),
        ({"x": X, "ids": ["a", "b"]}, "ids is <U1"),
        ({"x": X, "ids": np.array([{}, {}])}, "Pickled"),
    ],
)
def test_a_sample_that_does_not_fit_is_refused(bench, arrays, cause):
    with pytest.raises(InvalidSamples, match=f"Sample 2 .*{cause}"):
        bench.convert(samples=[bench.npz(x=X, ids=IDS), bench.npz(**arrays)])


def test_other_files_are_refused(bench):
    whole = bench.npz(x=X, ids=IDS).read_bytes()
    for content in (b"", b"x,ids\n1,2\n", whole[:200], whole[:190] + bytes(8) + whole[198:]):
        with pytest.raises(InvalidSamples, match="not a readable"):
            bench.convert(samples=[bench.file(content)])


def test_samples_are_measured_before_they_are_unpacked(bench):
    bomb = bench.npz(np.savez_compressed, x=np.zeros(10**6), ids=IDS)
    with pytest.raises(LimitExceeded, match="limit of 100000 bytes"):
        bench.convert(samples=[bomb], limits=Limits(samples_bytes=100_000))


def test_bfloat16_is_taken_as_saved_or_rounded_for_the_model_and_jax(bench):
    x = rand(64)
    bench.export(lambda x: x.astype(jnp.float32), x.astype(ml_dtypes.bfloat16))
    report = bench.convert(samples=[bench.npz(x=x), bench.npz(x=x.astype(ml_dtypes.bfloat16))])
    assert "exactly on 2 given samples" in report.summary


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_an_npy_and_bfloat16_suit_any_float_input(bench, dtype):
    x = np.float32([1.5, -2, 3])
    bench.export(lambda x: {"y": x.astype(jnp.float32)}, x.astype(dtype))
    short, files = x.astype(ml_dtypes.bfloat16), [bench.folder / f"{name}.npy" for name in ("one", "stacked")]
    np.save(files[0], x)
    np.save(files[1], np.stack([short, short]))
    report = bench.convert(samples=[*files, bench.npz(x=short, expected_y=x), bench.npz(x=x, expected_y=short)])
    assert "exactly on 5 given samples" in report.summary


def test_an_npy_has_the_same_guards(bench):
    np.save(file := bench.folder / "x.npy", X)
    with pytest.raises(InvalidSamples, match="It lacks ids"):
        bench.convert(samples=[file])
    with pytest.raises(LimitExceeded, match="limit of 100 bytes"):
        bench.convert(samples=[file], limits=Limits(samples_bytes=100))
    with pytest.raises(InvalidSamples, match="not a readable"):
        bench.convert(samples=[bench.file(file.read_bytes()[:-4])])
    np.save(file, np.array([{}]))
    with pytest.raises(InvalidSamples, match="Pickled"):
        bench.convert(samples=[file])


def test_inputs_named_like_a_position_or_an_answer(bench):
    x = rand(3)
    bench.export(lambda arr_1, expected_y: {"y": arr_1 - expected_y}, x, x)
    samples = [bench.npz(arr_1=x, expected_y=3 * x), bench.npz(arr_0=x, arr_1=3 * x, expected_y=-2 * x)]
    assert bench.convert(samples=samples).verdict == "pass"


def test_paths_may_be_text(bench):
    artifact, model, failing = str(bench.artifact), str(bench.folder / "model"), str(bench.failing)
    files = {"weights": str(bench.npz(ids=IDS)), "samples": [str(bench.npz(x=X, expected_y=-Y))]}
    assert emitter.convert({"a": artifact}, model, Options(backend="direct"), **files).verdict == "fail"
    assert emitter.verify(artifact, model, failing_inputs=failing, **files).verdict == "fail"
    assert bench.failing.exists()
    assert [x.name for x in emitter.inspect(artifact).inputs] == ["x", "ids"]


def test_symbolic_sizes_are_solved_for(bench):
    bench.export(lambda x, y: x.sum() + y.sum(), rand(6), rand(5), shapes=["2*n", "n + m"], constraints=["m >= 2"])
    assert bench.convert(samples=[bench.npz(x=rand(8), y=rand(7))]).checks[0].sizes == {"n": 4, "m": 3}
    with pytest.raises(InvalidSamples, match=r"x has the shape \[7\], and the artifact wants \[2\*n\]"):
        bench.convert(samples=[bench.npz(x=rand(7), y=rand(7))])
    with pytest.raises(InvalidSamples, match="break a constraint"):
        bench.convert(samples=[bench.npz(x=rand(8), y=rand(5))])


def test_a_batch_is_cut_to_its_pinned_size(bench):
    bench.export(lambda x: {"y": -x}, X, shapes=["b, 3"])
    rows = rand(6, 3)
    samples = [bench.npz(x=rows, expected_y=-rows)]
    assert "exactly on 3 given samples" in bench.convert(samples=samples, options={"dims": "b=2"}).summary
    with pytest.raises(InvalidSamples, match=r"x has the shape \[6, 3\], and the artifact wants \[4, 3\]"):
        bench.convert(samples=samples, options={"dims": "b=4"})


def test_a_sample_serves_the_signatures_that_it_fits(bench):
    artifacts = {"pick": bench.artifact, "double": bench.export(lambda z: 2 * z, X).artifact}
    report = bench.convert(artifacts, samples=[bench.npz(z=X)])
    origins = {(check.signature, check.origin) for check in report.checks if check.origin != "probe"}
    assert (report.verdict, origins) == ("pass", {("pick", "generated"), ("double", "user")})
    assert set(report.deployment.latency_ms) == set(artifacts)


@pytest.mark.parametrize(("batch", "rows", "count"), [(1, 5, 5), (2, 6, 3), (2, 5, 0)])
def test_rows_are_split_into_batches_of_a_fixed_size(tmp_path, batch, rows, count):
    (artifact := tmp_path / "a").write_bytes(export(lambda x, k: {"y": x * k}, rand(batch, 3), np.float32(0)))
    np.savez(samples := tmp_path / "s.npz", x=(x := rand(rows, 3)), k=2, expected_y=2 * x)
    with workspace():
        entries = load_entries(artifact, Options(), [], Limits(), lambda _: None)
        if not count:
            with pytest.raises(InvalidSamples, match=r"x has the shape \[5, 3\]"):
                read_samples([samples], entries, Limits())
            return
        [found] = read_samples([samples], entries, Limits()).values()
    assert [each.inputs["k"] for each in found] == [2] * count
    np.testing.assert_array_equal(np.concatenate([each.expected["y"] for each in found]), 2 * x)
