"""Deep in a conversation: attention reads only the rows in use, and an int8 cache stays close to JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from jax2tflite.schemas import InvalidOption, Options
from tests.emitter.language import tiny
from tests.emitter.language.tiny import HEADS, SHARED, WIDTH, exported, inputs, sizes, spec
from tests.support import BUILTINS, Model

GROUPS = HEADS // SHARED


def repeated(q, keys, values, masked):
    keys, values = (jnp.repeat(x, GROUPS, 1) for x in (keys, values))
    return jnp.einsum("htc,chw->thw", jax.nn.softmax(masked(jnp.einsum("thw,chw->htc", q, keys))), values)


def grouped(q, keys, values, masked):
    scores = jnp.einsum("thgw,chw->hgtc", q.reshape(-1, SHARED, GROUPS, WIDTH), keys)
    return jnp.einsum("hgtc,chw->thgw", jax.nn.softmax(masked(scores)), values)


def masked_twice(q, keys, values, masked):
    """As Keras's softmax is."""
    scores = jnp.einsum("thgw,chw->hgtc", q.reshape(-1, SHARED, GROUPS, WIDTH), keys)
    weights = jnp.where(masked(jnp.zeros(scores.shape[2:])) == 0, jax.nn.softmax(masked(scores)), 0)
    return jnp.einsum("hgtc,chw->thgw", weights, values)


def ungrouped(q, keys, values, masked):
    weights = jax.nn.softmax(masked(q[:, :SHARED].swapaxes(0, 1) @ keys.transpose(1, 2, 0)))
    return jnp.tile((weights @ values.swapaxes(0, 1)).swapaxes(0, 1), (1, GROUPS, 1))


MASKS = {
    "selected": lambda scores, at, row: jnp.where(row <= at, scores, -jnp.inf),
    "added": lambda scores, at, row: scores + (1 - (at * 1.0 >= row * 1.0)) * -1e9,
    "capped, in a window": lambda scores, at, row: jnp.where((row < at + 1) & (at - row < 9), jnp.tanh(scores), -1e30),
    "looking ahead": lambda scores, at, row: jnp.where(row <= at + 1, scores, -1e30),
    "without its own row": lambda scores, at, row: jnp.where(row < at, scores, -1e30),
    "weak": lambda scores, at, row: jnp.where(row <= at, scores, -20),
    "capped afterwards": lambda scores, at, row: 9 * jnp.tanh(jnp.where(row <= at, scores, -1e30)),
}


def rotated(x, positions):
    angle = positions[:, None, None] * np.float32(1e4 ** -np.linspace(0, 1, WIDTH // 2))
    low, high = jnp.split(x, 2, -1)
    return jnp.concatenate(
        [low * jnp.cos(angle) - high * jnp.sin(angle), high * jnp.cos(angle) + low * jnp.sin(angle)], -1
    )


def model(attend=grouped, mask="selected", outlier=0):
    """The second layer's cache holds the first one's result, so that prefill computes attention too."""

    def step(tokens, positions, cache):
        x, written = tiny.embedded(tokens, positions)[0], []
        for i, (keys, values) in enumerate(cache):
            w = tiny.layer_weights(i)
            q, k, v = ((x @ w[name]).reshape(x.shape[0], -1, WIDTH) for name in "qkv")
            k += outlier * (np.arange(WIDTH) == WIDTH // 2 - 1)
            keys, values = (
                jax.lax.dynamic_update_slice(old, new, (positions[0], 0, 0))
                for old, new in ((keys, rotated(k, positions)), (values, v))
            )
            written.append((keys, values))
            at, row = positions[:, None], jnp.arange(keys.shape[0])
            mixed = attend(rotated(q, positions), keys, values, lambda scores: MASKS[mask](scores, at, row))  # noqa: B023
            x += mixed.reshape(x.shape) @ w["o"]
        return tiny.logits(x), written

    return step


def converted(folder, step, rows=None, **options):
    t, c = sizes()
    t = t if rows is None else jax.export.symbolic_shape("t", constraints=[f"t <= {rows}"])[0]
    cache = [(spec((rows or c, SHARED, WIDTH), np.float32),) * 2] * 2
    return tiny.convert(folder, exported(step, *inputs(t), cache), **options)


def reads_all(report):
    return any("reads all of the cache" in note for note in report.notes)


def last_logits(folder, report, tokens, turns, rows, stale=0):
    """After prefill of `turns` tokens each, and one step. Rows well past the last token hold `stale`."""
    content = (folder / "model.litertlm").read_bytes()
    interpreter = Interpreter(model_content=content[content.index(b"TFL3") - 4 :])
    decode, at = report.signatures[0], 0
    shapes = {x.name: ([rows if n == "c" else n for n in x.shape], x.dtype) for x in decode.inputs if x.role == "state"}
    cache = {name: np.zeros(*each) for name, each in shapes.items()}
    for x in cache.values() if stale else ():
        x[:, :, len(tokens) + 16 :] = stale
    for count in (*turns, 1):
        name = "decode" if at == sum(turns) else "prefill" if report.language.grows else f"prefill_{count}"
        given = {"tokens": tokens[None, at : at + count], "input_pos": np.arange(at, at + count, dtype=np.int32)}
        cache = interpreter.get_signature_runner(name)(**given, mask=np.ones((1, 1, count, rows), bool), **cache)
        at += count
    return cache["logits"].ravel()


def in_jax(step, tokens):
    cache = [(np.zeros((len(tokens), SHARED, WIDTH), np.float32),) * 2] * 2
    return np.asarray(jax.jit(step)(tokens[None], np.arange(len(tokens)), cache)[0][-1])


def tokens_of(count):
    return np.random.default_rng(0).integers(0, tiny.VOCABULARY, count, np.int32)


@pytest.mark.parametrize(
    ("attend", "mask", "rows", "turns", "backend"),
    [
        (repeated, "selected", None, (1, 2, 70, 37), "direct"),
        (grouped, "added", None, (5, 99), "tf"),
        (ungrouped, "capped, in a window", None, (41, 3), "direct"),
        (repeated, "added", 300, (16, 128, 1), "direct"),
        (masked_twice, "capped, in a window", 300, (128, 16), "direct"),
    ],
)
def test_rows_past_the_last_token_are_not_read(tmp_path, attend, mask, rows, turns, backend):
    step, tokens = model(attend, mask), tokens_of(sum(turns) + 1)
    report = converted(tmp_path, step, rows, parity="off", backend=backend)
    assert not reads_all(report)
    got = last_logits(tmp_path, report, tokens, turns, 300, stale=np.nan)
    np.testing.assert_allclose(got, in_jax(step, tokens), atol=2e-4)


@pytest.mark.parametrize("mask", ["looking ahead", "without its own row", "weak", "capped afterwards"])
def test_a_mask_that_is_not_causal_reads_all_rows(tmp_path, mask):
    assert reads_all(converted(tmp_path, model(mask=mask), parity="off"))


@pytest.mark.parametrize(("backend", "rows"), [("direct", None), ("tf", None), ("tf", 300)])
def test_the_int8_cache_is_read_and_written_by_the_fast_kernels(tmp_path, backend, rows):
    converted(tmp_path, model(), rows, parity="off", quantize="int8_weights", backend=backend)
    content = (tmp_path / "model.litertlm").read_bytes()
    unpacked = Model(content[content.index(b"TFL3") - 4 :]).unpacked
    on_int8 = {
        BUILTINS[unpacked.operatorCodes[op.opcodeIndex].builtinCode]
        for graph in unpacked.subgraphs
        for op in graph.operators
        if any(graph.tensors[i].type == schema.TensorType.INT8 for i in (op.inputs[0], op.outputs[0]))
    }
    assert {"SLICE", "QUANTIZE", "DEQUANTIZE"} <= on_int8 and not {"STRIDED_SLICE", "CAST"} & on_int8


def types_in(report):
    return sorted(x.dtype for x in report.signatures[0].inputs if x.role == "state")


@pytest.mark.parametrize("rows", [None, 64])
def test_an_int8_cache_runs_in_the_engine(tmp_path, rows):
    report = converted(tmp_path, model(), rows, quantize="int8_weights")
    assert report.verdict == "pass" and types_in(report) == ["float32", *["int8"] * 4], report.summary
    assert not any("copies" in note for note in report.notes)
    for signature in report.signatures:
        given, returned = ({x.name: x.shape for x in side} for side in (signature.inputs, signature.outputs))
        assert all(given[name] == shape for name, shape in returned.items() if name != "logits")


def test_an_int8_cache_keeps_an_outlier_channel_apart_at_unseen_positions(tmp_path):
    """At 3,000 tokens, the channel has turned a third of a radian into its partner."""
    step, tokens, errors = model(outlier=60), tokens_of(3000), {}
    tiny.write_tokenizer(tmp_path, model_max_length=4096)
    want = in_jax(step, tokens)
    for kind in ("float", "int8"):
        report = converted(tmp_path, step, quantize="int8_weights", quantize_cache=kind, parity="off")
        assert ("int8" in types_in(report)) == (kind == "int8")
        errors[kind] = np.std(last_logits(tmp_path, report, tokens, [2999], 3000) - want)
    assert errors["int8"] < 1.25 * errors["float"]


@pytest.mark.parametrize("given", [{"target": "gpu", "quantize": "int8_weights"}, {"quantize": "float16"}])
def test_the_cache_is_quantized_only_with_integer_weights_on_the_cpu(given):
    with pytest.raises(InvalidOption, match="`quantize_cache` has no effect"):
        Options.parse({"format": "litertlm", "quantize_cache": "float", **given})
