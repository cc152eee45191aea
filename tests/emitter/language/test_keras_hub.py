"""KerasHub's language models convert without a step function, and match their own forward pass without a cache."""

import io
import json
from functools import cache
from unittest import mock

import jax
import litert_lm
import numpy as np
import pytest

import jax2tflite
from jax2tflite.emitter.formats.litertlm.text import Text
from jax2tflite.files.tokenizer import Tokenizer
from jax2tflite.schemas import InvalidArtifact, InvalidOption, InvalidTokenizer
from tests.emitter.language import tiny
from tests.emitter.language.tiny import TEXT, VOCABULARY

hub = pytest.importorskip("keras_hub").models
sentencepiece = pytest.importorskip("sentencepiece")

SIZES = {"vocabulary_size": VOCABULARY, "num_layers": 2, "hidden_dim": 32, "intermediate_dim": 48}
GROUPED = {**SIZES, "num_query_heads": 4, "num_key_value_heads": 2}
WINDOW = 6
MIXED = "The fox isn't 1234 years old, é\n\n  dog"
GEMMA_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<start_of_turn>{{ m.role }}\n{{ m.content | trim }}<end_of_turn>\n"
    "{% endfor %}{% if add_generation_prompt %}<start_of_turn>assistant\n{% endif %}"
)


def seeded(name, tokenizer=None, **sizes):
    """The weights are large enough for attention to matter."""
    preprocessor = tokenizer and getattr(hub, f"{name}CausalLMPreprocessor")(tokenizer)
    zeros = dict.fromkeys(
        ["normal", "truncated_normal", "uniform"], lambda _, shape, dtype, **__: np.zeros(shape, dtype)
    )
    with mock.patch.multiple(jax.random, **zeros):  # Keras's initializers would take seconds to compile
        backbone, random = getattr(hub, f"{name}Backbone")(**sizes), np.random.default_rng(0)
    for weight in (x for x in backbone.weights if len(x.shape) > 1):
        weight.assign(random.normal(0, 0.2, weight.shape))
    return getattr(hub, f"{name}CausalLM")(backbone=backbone, preprocessor=preprocessor)


@cache
def gemma_tokenizer():
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([TEXT]),
        model_writer=(proto := io.BytesIO()),
        model_type="bpe",
        vocab_size=VOCABULARY - 4,
        byte_fallback=True,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        user_defined_symbols=["<start_of_turn>", "<end_of_turn>"],
        **{"pad_id": 3, "bos_piece": "<bos>", "eos_piece": "<eos>", "minloglevel": 2},
    )
    return hub.GemmaTokenizer(proto.getvalue())


def byte_pairs(kind, folder, **settings):
    """With the tokens of `tiny`'s tokenizer."""
    model = json.loads((tiny.write_tokenizer(folder) / "tokenizer.json").read_text())["model"]
    vocabulary = {"<|endoftext|>" if text == "<b>" else text: i for text, i in model["vocab"].items()}
    return kind(vocabulary, [" ".join(x) for x in model["merges"]], **settings)


def converted(model, folder, **options):
    (folder / "samples.txt").write_text(TEXT * 2)
    bundle = jax2tflite.convert(model, format="litertlm", samples=folder / "samples.txt", backend="direct", **options)
    return bundle.report, str(bundle.save(folder / "model.litertlm"))


def check_against_the_uncached_call(model, report, folder, tokenizer):
    """The check's passage is several times as long as the window, and its opening is read in two calls."""
    (passage,) = Text([folder / "samples.txt"], tokenizer, report.language.most_tokens).passages
    tokens = np.array([passage.tokens])
    assert passage.given > 2 * WINDOW
    logits = jax.jit(lambda x: model({"token_ids": x, "padding_mask": x >= 0}))(tokens)
    scores = jax.nn.log_softmax(logits[0, :-1].astype("float32"))[np.arange(tokens.size - 1), tokens[0, 1:]]
    perplexity = float(np.exp(-scores[passage.given - 1 :].mean()))
    tolerance = 1e-3 if model.compute_dtype == "float32" else 0.03
    for runtime in ("compiled_model", "litert_lm"):
        assert report.language.perplexity[runtime] == pytest.approx(perplexity, rel=tolerance)


def check_updated_in_place(report):
    caches = [x.shape for x in report.signatures[0].inputs if x.name.startswith("kv_cache")]
    assert [shape[2] for shape in caches] == ["c"] * 4 and report.language.grows
    assert not any("copies" in note or "reads all" in note for note in report.notes)
    assert report.model.ops["DYNAMIC_UPDATE_SLICE"] == 8


def test_gemma_with_a_sliding_window_sentencepiece_and_a_template(tmp_path):
    sliding = {"use_sliding_window_attention": True, "sliding_window_size": WINDOW, "attention_logit_soft_cap": 50}
    model = seeded("Gemma", tokenizer := gemma_tokenizer(), **GROUPED, head_dim=8, **sliding)
    (template := tmp_path / "chat_template.jinja").write_text(GEMMA_TEMPLATE)
    report, bundle = converted(model, tmp_path, tokenizer=template)
    check_updated_in_place(report)
    (tmp_path / "tokenizer.model").write_bytes(tokenizer.proto)
    check_against_the_uncached_call(model, report, tmp_path, Tokenizer({x.name: x for x in tmp_path.iterdir()}))
    stops = [[tokenizer.end_token_id], [tokenizer.token_to_id("<end_of_turn>")]]
    with litert_lm.Engine(bundle, cache_dir=":nocache") as engine:
        assert engine.tokenize(MIXED) == tokenizer(MIXED).tolist()
        assert (engine.bos_token_id, engine.eos_token_ids) == (tokenizer.start_token_id, stops)


def test_mistral_in_bfloat16_with_a_window_an_untied_head_and_a_published_tokenizer(tmp_path):
    model = seeded("Mistral", **GROUPED, sliding_window=WINDOW, dtype="bfloat16")
    assert not model.backbone.token_embedding.tie_weights
    report, _ = converted(model, tmp_path, tokenizer=tiny.write_tokenizer(tmp_path))
    check_updated_in_place(report)
    check_against_the_uncached_call(model, report, tmp_path, Tokenizer({x.name: x for x in tmp_path.iterdir()}))
    assert report.language.kl < 1e-9 and {x.compute_dtype for x in model.backbone.transformer_layers} == {"bfloat16"}


def test_gpt2_with_its_own_tokenizer_and_its_table_of_positions(tmp_path):
    tokenizer = byte_pairs(hub.GPT2Tokenizer, tmp_path)
    model = seeded("GPT2", tokenizer, **SIZES, num_heads=2, max_sequence_length=100)
    with pytest.warns(UserWarning, match="keeps no chat template"):
        report, bundle = converted(model, tmp_path)
    check_updated_in_place(report)
    assert report.language.most_tokens == 100 and any("no chat template" in note for note in report.notes)
    with litert_lm.Engine(bundle, cache_dir=":nocache") as engine:
        assert engine.tokenize(MIXED) == list(tokenizer(MIXED))
        assert (engine.bos_token_id, engine.eos_token_ids) == (0, [[0]])


def test_qwen_for_the_gpu_with_a_tokenizer_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: {"org/qwen": tmp_path}[name])
    model = seeded("Qwen", byte_pairs(hub.QwenTokenizer, tmp_path), **GROUPED | {"num_layers": 1})
    report, _ = converted(model, tmp_path, tokenizer="hf://org/qwen", target="gpu", dims={"c": 96})
    assert (report.language.backends, report.language.most_tokens) == (["cpu", "gpu"], 96)
    assert not any("no chat template" in note for note in report.notes)


def test_what_is_refused(tmp_path):
    model = seeded("Gemma", gemma_tokenizer(), **GROUPED | {"num_layers": 1}, head_dim=8)
    with pytest.raises(InvalidOption, match="give no examples"):
        jax2tflite.convert(model, np.zeros((1, 4), np.int32), format="litertlm")
    with pytest.raises(InvalidTokenizer, match="is not this model's tokenizer"):
        converted(model, tmp_path, tokenizer=tiny.write_tokenizer(tmp_path), parity="off")
    model.save_to_preset(preset := tmp_path / "preset")  # whose tokenizer.json describes a Keras object
    with pytest.warns(UserWarning, match="keeps no chat template"), pytest.raises(InvalidOption, match="Set `dims`"):
        converted(model, tmp_path, tokenizer=preset, target="gpu", parity="off")
    cached = model.call_with_cache
    model.call_with_cache = lambda token_ids, cache, cache_update_index: cached(token_ids, cache, 0)
    with pytest.raises(InvalidArtifact, match="other logits than the model does without a cache"):
        converted(model, tmp_path)


def test_sentencepiece_files(tmp_path):
    def read(**files):
        for name, text in files.items():
            (tmp_path / name).write_text(text)
        return Tokenizer({x.name: x for x in tmp_path.iterdir()})

    (tmp_path / "tokenizer.model").write_bytes(gemma_tokenizer().proto)
    assert (read().start, read().stops, read().decode([VOCABULARY])) == (1, [2], "")
    assert read(**{"tokenizer_config.json": '{"add_bos_token": false}'}).start is None
    with pytest.raises(InvalidTokenizer, match=r"writes <eos>, which tokenizer\.model would spell out"):
        assert read(**{"chat_template.jinja": GEMMA_TEMPLATE.replace("<end_of_turn>", "<eos>")}).stops
    for content in ("", "version https://git-lfs"):
        with pytest.raises(InvalidTokenizer, match="not a SentencePiece model"):
            read(**{"tokenizer.model": content})
