"""Models of target=web, in LiteRT.js in Chromium."""

import json
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax2tflite import emitter
from jax2tflite.reports.snippets import name_files
from jax2tflite.schemas import InvalidOption, Options
from tests.emitter.formats.test_guides import FEATURES, blocks, command, follow
from tests.reports.test_snippets import logged_by
from tests.support import assert_matches, convert, export, rand

ON_BOTH = """
import { Tensor, loadAndCompile, loadLiteRt } from "@litertjs/core";
await loadLiteRt("node_modules/@litertjs/core/wasm/", { jspi: true });
for (const accelerator of ["wasm", "webgpu"]) {
  const model = await loadAndCompile("model.tflite", { accelerator });
  const outputs = await model.run({
    pixels: new Tensor(new Uint8Array(PIXELS), [1, 4, 5, 3]),
    state: new Tensor(new Float32Array(STATE), [6]),
    ids: new Tensor(new Int32Array(IDS), [2]),
  });
  for (const name of Object.keys(outputs).sort()) console.log(await outputs[name].data());
}
"""


@pytest.fixture(scope="module")
def gpu_flags():
    return ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader", "--enable-unsafe-swiftshader"]


def test_the_guide_runs_on_webgpu(tmp_path, monkeypatch, page):
    monkeypatch.chdir(tmp_path)
    predict = follow("from-jax2tf.md")["predict"]
    (_, line), (_, code), *_ = blocks("browser.md")
    command(line.split())
    code += 'console.log([accelerator === "webgpu", model.isFullyAccelerated]);'
    scores, facts = logged_by(code, tmp_path, page)
    assert_matches([np.float32([scores])], predict(FEATURES))
    assert facts == [True, True]


def test_the_reports_code_runs_on_webgpu(tmp_path, page):
    (tmp_path / "a").write_bytes(export(lambda x: jnp.tanh(x + 1), rand(1, 4)))
    report = emitter.convert(
        tmp_path / "a", tmp_path / "m.tflite", Options(backend="direct", parity="off", target="web")
    )
    name_files(report, ["m"])
    [(language, code)] = report.signatures[0].code.items()
    result, facts = logged_by(
        f'{code}console.log([accelerator === "webgpu", model.isFullyAccelerated]);', tmp_path, page
    )
    assert (language, facts, result) == ("javascript", [True, True], pytest.approx([np.tanh(1)] * 4, abs=1e-3))


def test_both_accelerators_are_right_with_a_loop_left_to_webassembly(tmp_path, page):
    def function(pixels, state, ids):
        pooled = nn.avg_pool(pixels / 255, (3, 3), padding="SAME")
        grown = jax.lax.while_loop(lambda y: jnp.abs(y).sum() < 99, lambda y: y * 2, state + rand(6, seed=1))
        rows = jnp.asarray(rand(5, 4)).at[ids].get(mode="clip")
        return {"a": pooled[:, ::-1], "b": state, "c": grown, "d": grown, "e": rows.argmax(1)}

    given = {"PIXELS": np.uint8(np.arange(60) * 4).reshape(1, 4, 5, 3), "STATE": rand(6), "IDS": np.int32([4, 1])}
    Path(tmp_path, "model.tflite").write_bytes(convert(export(function, *given.values()), target="web").content)
    code = "".join(f"const {name} = {json.dumps(x.ravel().tolist())};" for name, x in given.items()) + ON_BOTH
    wanted = 2 * [np.ravel(x) for x in jax.tree.leaves(function(*given.values()))]
    got = logged_by(code, tmp_path, page)
    assert_matches([np.array(x, want.dtype) for x, want in zip(got, wanted, strict=True)], wanted)


def test_a_refusal_says_what_to_pin_or_to_cast():
    with pytest.raises(InvalidOption, match="`b=1`"):
        convert(export(jnp.tanh, rand(2, 3), shapes=("b, 3",)), target="web")
    with pytest.raises(InvalidOption, match=r"mask is bool\[3\].*astype"):
        convert(export(lambda x: {"mask": x > 0}, rand(3)), target="web")
