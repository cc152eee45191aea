"""What format=litertlm refuses, what its check catches, and what it does with tokenizers and text."""

import json

import jax.numpy as jnp
import litert_lm
import numpy as np
import pytest

from jax2tflite.emitter import compiler
from jax2tflite.emitter.formats.litertlm.text import Text
from jax2tflite.emitter.parity.reference import Reference, TimedOut
from jax2tflite.emitter.runtimes import RunFailed, Worker
from jax2tflite.emitter.targets import litert
from jax2tflite.emitter.tflite import operators
from jax2tflite.files.tokenizer import Tokenizer
from jax2tflite.schemas import InvalidArtifact, InvalidOption, InvalidSamples, InvalidTokenizer, Options, Unsupported
from tests.emitter.language import tiny
from tests.emitter.language.tiny import TEXT, caches, exported, inputs, sizes, spec

ROWS = spec((1, 32, 4), np.float32)


def counting(tokens, positions, cache, *_):
    """The least that fits."""
    cache = cache.at[:, positions[0]].set(tokens[0, 0] * 1.0)
    return jnp.zeros((*tokens.shape, tiny.VOCABULARY)) + cache.sum() * jnp.linspace(0, 1e-3, tiny.VOCABULARY), cache


def tokenizer_in(folder):
    return Tokenizer({path.name: path for path in folder.glob("*") if path.suffix in (".json", ".jinja")})


@pytest.mark.parametrize(
    ("function", "specs", "message"),
    [
        (lambda tokens: tokens * 1.0, inputs(1)[:1], "It needs two"),
        (lambda tokens, positions: tokens * 1.0 + positions, inputs(1), "takes no cache"),
        (counting, (*inputs(1), ROWS, spec((4, 4), np.float32)), "give weights as `weights`"),
        (counting, (*inputs(8), ROWS), "takes 8 tokens at once"),
        (counting, (spec((2, 1), np.int32), inputs(1)[1], ROWS), "for one sequence"),
        (lambda *given: counting(*given)[1], (*inputs(1), ROWS), "gives no logits"),
        (lambda t, p, c: (counting(t, p, c)[0], c + 1), (*inputs(1), ROWS), "length is not known"),
        (
            lambda t, p, c, h: (*counting(t, p, c), h + 1),
            (*inputs(1), ROWS, spec((1, 3, 3), np.float32)),
            "a row for each",
        ),
        (counting, (*inputs(1), spec((1, sizes(())[1], 4), np.float32)), "`c=1024`"),
        (counting, (*inputs((both := sizes(["c >= t + 4"]))[0]), spec((1, both[1], 4), np.float32)), "as it grows"),
    ],
)
def test_what_does_not_fit_says_what_to_change(tmp_path, function, specs, message):
    with pytest.raises(InvalidArtifact, match=message):
        tiny.convert(tmp_path, exported(function, *specs))


@pytest.mark.parametrize("given", [{"quantize": "int8"}, {"target": "micro"}, {"gradient": True}])
def test_options_that_do_not_go_with_it(given):
    with pytest.raises(InvalidOption, match="format="):
        Options.parse({"format": "litertlm", **given})


def test_one_array_of_one_token_and_the_same_bytes_again(tmp_path):
    artifact = exported(counting, *inputs(1), ROWS)
    report, content = tiny.convert(tmp_path, artifact), (tmp_path / "model.litertlm").read_bytes()
    assert (report.verdict, report.language.most_tokens) == ("pass", 32), report.summary
    tiny.convert(tmp_path, artifact, parity="off")
    assert (tmp_path / "model.litertlm").read_bytes() == content


def test_a_token_that_sees_later_ones_fails(tmp_path):
    def step(tokens, positions, cache):
        visible = jnp.broadcast_to(
            jnp.arange(cache["k0"].shape[1]) <= positions[-1], (positions.size, cache["k0"].shape[1])
        )
        return tiny.step(tokens, positions, cache, visible=visible)

    t, c = sizes()
    report = tiny.convert(tmp_path, exported(step, *inputs(t), caches(c)))
    assert report.verdict == "fail" and "attends to a later one" in report.summary


def test_quantized_on_the_tf_back_end_with_a_start_token(tmp_path):
    tiny.write_tokenizer(tmp_path, adds_start=True, chat_template="{{ bos_token }}" + tiny.TEMPLATE)
    report = tiny.convert(tmp_path, tiny.usual(), text=None, backend="tf", quantize="int4_weights")
    assert report.verdict == "pass" and 0 < report.language.kl < 0.1, report.summary
    assert [x.name for x in report.signatures] == ["decode", "prefill"] and report.quantization.weight_bytes["int4"]
    with litert_lm.Engine(str(tmp_path / "model.litertlm"), cache_dir=":nocache") as engine:
        assert (engine.bos_token_id, engine.eos_token_ids) == (0, [[2]])
        with engine.create_conversation(system_message="Be brief.") as talk:
            assert talk.render_message_to_string(" Hi ").endswith("Be brief.</s><s>user\nHi</s><s>assistant\n")


def test_a_budget_that_is_missed(tmp_path):
    report = tiny.convert(tmp_path, tiny.usual(), quantize="int8_weights", max_kl=1e-9)
    assert (report.verdict, report.culprit.cause) == ("fail", "quantization") and "`max_kl` is 1e-09" in report.summary


@pytest.mark.parametrize(("slow", "verdict"), [("JAX", "unverified"), ("the model", "fail")])
def test_a_run_that_is_out_of_time_names_the_limit(tmp_path, monkeypatch, slow, verdict):
    def out_of_time(*_, **__):
        raise TimedOut("JAX itself had not finished") if slow == "JAX" else RunFailed.hang(120)

    monkeypatch.setattr(*((Reference, "run") if slow == "JAX" else (Worker, "request")), out_of_time)
    report = tiny.convert(tmp_path, tiny.usual())
    assert report.verdict == verdict and "Raise JAX2TFLITE_LIMIT_RUN_SECONDS" in report.summary


def test_a_cache_that_is_read_before_it_is_written(tmp_path):
    def step(tokens, positions, cache):
        logits = counting(tokens, positions, cache)[0] + cache.max(1).sum() * jnp.linspace(1e-3, 0, tiny.VOCABULARY)
        return logits, counting(tokens, positions, cache)[1]

    report = tiny.convert(tmp_path, exported(step, *inputs(1), ROWS))
    assert report.verdict == "pass" and any("copies the cache" in note for note in report.notes), report.summary


def test_the_files_beside_a_tokenizer(tmp_path):
    tiny.write_tokenizer(tmp_path, adds_start=True, chat_template=None, model_max_length=10**30)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 7]}), "utf-8-sig")
    (tmp_path / "config.json").write_text(json.dumps({"n_positions": 77}))
    found = tokenizer_in(tmp_path)
    assert (found.stops, found.most_tokens, found.start, found.chats) == ([2, 7], 77, 0, False)
    (tmp_path / "chat_template.jinja").write_bytes(b"{% if true %}\r\n<s>{% endif %}")
    assert tokenizer_in(tmp_path).prompt("") == [1]
    (tmp_path / "chat_template.jinja").write_bytes(b"")
    assert not tokenizer_in(tmp_path).chats


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", "{}", "not a tokenizer"),
        ("tokenizer_config.json", "version https://git-lfs", "not JSON"),
        ("tokenizer_config.json", "{}", "ends an answer"),
        ("chat_template.jinja", "{{ raise_exception('no') }}", "fails on one message"),
    ],
)
def test_a_tokenizer_that_will_not_do(tmp_path, name, content, message):
    (tiny.write_tokenizer(tmp_path) / name).write_text(content)
    with pytest.raises(InvalidTokenizer, match=message):
        tiny.convert(tmp_path, exported(counting, *inputs(1), ROWS))


def test_text_as_it_is_saved(tmp_path):
    tokenizer, path, lines = tokenizer_in(tiny.write_tokenizer(tmp_path)), tmp_path / "text", f"{TEXT}é\n" * 60

    def read(content):
        path.write_bytes(content)
        return Text([path], tokenizer, 2048)

    clean = read(lines.encode())
    assert clean.is_held_out and read(lines.replace("\n", "\r\n").encode("utf-8-sig")).passages == clean.passages
    for content in (lines.encode("utf-16"), lines.encode("utf-16-le"), lines.encode("cp1252"), b" \n"):
        with pytest.raises(InvalidSamples, match=r"UTF-8|Send some pages"):
            read(content)


def test_the_targets_checks_apply(tmp_path, monkeypatch):
    monkeypatch.setitem(vars(litert.TARGET), "faults", lambda model: [(operators(model)[0], "It is not allowed.")])
    with pytest.raises(Unsupported, match="It is not allowed"):
        tiny.convert(tmp_path, exported(counting, *inputs(1), ROWS))


def test_only_the_models_signatures_are_legalized(tmp_path, monkeypatch):
    legalize, seen = compiler.legalize, []
    monkeypatch.setattr(compiler, "legalize", lambda *given: seen.append(given) or legalize(*given))
    report = tiny.convert(tmp_path, exported(counting, *inputs(1), ROWS), parity="off")
    assert len(seen) == len(report.signatures)


def test_passages_of_different_lengths(tmp_path):
    """A passage that is cut inside a character gets more tokens."""
    report = tiny.convert(tmp_path, tiny.usual(), text="日本語" * 15 + TEXT * 12)
    first, *_, last = Text([tmp_path / "samples.txt"], tokenizer_in(tmp_path), 2048).passages
    assert len(first.tokens) > len(last.tokens) and report.verdict == "pass", report.summary
