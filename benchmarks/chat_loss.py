"""What a chat model loses against JAX in float32, on the second half of 2,048 tokens of text.

LiteRT-LM gives only the log-probability of each token of a text, so that is the measure for every runtime.
"""

from __future__ import annotations

import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

TOKENS = 2048
GIVEN = TOKENS // 2 + 1
"""llama-perplexity scores the tokens after these."""
Array = np.ndarray[Any, Any]


def in_jax(exported: Any, source: Path, tokens: list[int]) -> Array:
    import jax
    from safetensors.flax import load_file

    params = {name: x.astype(np.float32) for name, x in load_file(source / "model.safetensors").items()}
    (*_, specs), _ = exported.in_tree.unflatten(exported.in_avals)
    cache = jax.tree.map(lambda x: np.zeros((1, TOKENS, *x.shape[2:]), np.float32), specs)
    logits = exported.call(params, np.array([tokens], np.int32), np.arange(TOKENS, dtype=np.int32), cache)["logits"]
    return np.asarray(jax.nn.log_softmax(logits[0, GIVEN - 1 : -1]))[np.arange(TOKENS - GIVEN), tokens[GIVEN:]]


def in_litert_lm(model: Path, tokenizer: Any, tokens: list[int]) -> Array:
    """When it scores, release 0.18 writes the prompt's last token over the one before, so that is sent twice."""
    import litert_lm as lm

    parts = [tokens[: GIVEN - 1], tokens[GIVEN - 1 : GIVEN], tokens[GIVEN:]]
    start, last, rest = texts = [tokenizer.decode(part) for part in parts]
    with lm.Engine(str(model), lm.Backend.CPU(thread_count=1), cache_dir=":nocache") as engine:
        if list(map(engine.tokenize, texts)) != parts:
            raise SystemExit("The text is tokenized differently once it is cut. Drop its first word.")
        with engine.create_session(apply_prompt_template=False, sampler_config=lm.SamplerConfig(top_k=1)) as session:
            session.run_prefill([start, last, last])
            return np.array(session.run_text_scoring([rest]).token_scores[0])


def in_llama_cpp(model: Path, tokenizer: Any, tokens: list[int]) -> Array:
    """Each row of its file has a scale and an offset, and then the log-probabilities in 16 bits."""
    with tempfile.TemporaryDirectory() as folder:
        text, saved = Path(folder, "text"), Path(folder, "logits")
        text.write_text(tokenizer.decode(tokens) + " and" * (TOKENS + 8), "utf-8")  # it wants two contexts of text
        flags = "-c", str(TOKENS), "--chunks", "1", "-t", "1", "--no-escape", "--save-all-logits", saved
        subprocess.run(["llama-perplexity", "-m", model, "-f", text, *flags], check=True, capture_output=True)
        assert np.fromfile(saved, np.int32, TOKENS, offset=20).tolist() == tokens
        rows = np.fromfile(saved, np.uint16, offset=20 + 4 * TOKENS).reshape(TOKENS - GIVEN, -1)
    scales, offsets = rows[:, :4].copy().view(np.float32).T
    return np.asarray(offsets + scales * rows[np.arange(len(rows)), 4 + np.array(tokens[GIVEN:])])


def print_losses(exported: Any, source: Path, models: Mapping[str, Path], text: Path | None) -> None:
    from pydoc_data.topics import topics

    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    words = text.read_text("utf-8") if text else " ".join((topics["execmodel"] + topics["objects"]).split())
    tokens = tokenizer.encode(words).ids[:TOKENS]
    want = in_jax(exported, source, tokens)
    print("| | File | Mean error of a log-probability | Perplexity |\n| --- | --- | --- | --- |")
    print(f"| JAX in float32 | | | {np.exp(-want.mean()):.2f} |")
    for name, path in models.items():
        got = (in_llama_cpp if path.suffix == ".gguf" else in_litert_lm)(path, tokenizer, tokens)
        size, error = path.stat().st_size / 1e6, np.abs(got - want).mean()
        print(f"| {name} | {size:.0f} MB | {error:.3f} | {np.exp(-got.mean()):.2f} |", flush=True)
