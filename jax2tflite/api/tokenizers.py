"""A chat model's tokenizer, from a KerasHub object, a path or a Hugging Face name to the files that a task takes."""

import importlib
import json
import os
import sys
import warnings
from pathlib import Path
from typing import Any

from jax2tflite.api.causal_lms import is_causal_lm
from jax2tflite.api.tasks import Request
from jax2tflite.files.folders import TOKENIZER_FILES, TOKENIZER_MODELS, files_of, tokenizer_among
from jax2tflite.files.tokenizer import Tokenizer
from jax2tflite.schemas.problem import InvalidTokenizer

_HUB = "hf://"
_PROBE = "The quick brown fox jumps over the lazy dog, and it isn't 42 years old."
_NO_TEMPLATE = (
    "KerasHub keeps no chat template, so the model will continue each message as plain text. For a chat model, pass "
    '`tokenizer="hf://ORG/NAME"`, its Hugging Face folder, or its chat_template.jinja.'
)


def add_tokenizer(request: Request, source: Any, given: Any) -> None:
    """Published files come first, since KerasHub drops their chat template, normalizer and rules for splitting text."""
    preprocessor = source.preprocessor if is_causal_lm(source) and request.options.is_chat_model else None
    own, files = getattr(preprocessor, "tokenizer", None), dict[str, Path]()
    if isinstance(given, str | os.PathLike):
        files = {x.name: x for x in _files_at(given, may_be_partial=own is not None)}
    elif given is not None:
        own = given
    if own is not None and files.keys().isdisjoint(TOKENIZER_MODELS):
        if not files:
            warnings.warn(_NO_TEMPLATE, stacklevel=3)
        for name, content in _files_of_keras(own, getattr(preprocessor, "add_start_token", True)).items():
            if name not in files:
                request.add("tokenizer", content, name)
    elif own is not None and (text := Tokenizer(files).decode(_tokens_of(own))).strip() != _PROBE:
        raise InvalidTokenizer(
            f"{given} is not this model's tokenizer: it reads the model's tokens for {_PROBE[:19]!r} as {text[:19]!r}. "
            "Give the tokenizer that the model was trained with."
        )
    for name, path in files.items():
        request.add("tokenizer", path, name)


def _files_at(given: str | os.PathLike[str], may_be_partial: bool) -> list[Path]:
    """With `may_be_partial`, a folder may hold only settings and a chat template."""
    path = _downloaded(given.removeprefix(_HUB)) if isinstance(given, str) and given.startswith(_HUB) else Path(given)
    if not (may_be_partial and path.is_dir()):
        return files_of("tokenizer", path)
    # In KerasHub's own presets, files of these names describe Keras objects.
    is_keras_preset = (path / "config.json").is_file() and b'"registered_name"' in (path / "config.json").read_bytes()
    return [path / name for name in tokenizer_among(lambda name: not is_keras_preset and (path / name).is_file())]


def _downloaded(name: str) -> Path:
    try:
        hub = importlib.import_module("huggingface_hub")  # `tokenizers` depends on it
        return Path(hub.snapshot_download(name, allow_patterns=list(TOKENIZER_FILES)))
    except Exception as error:  # those of the hub, of its HTTP client and of the file system
        raise InvalidTokenizer(f"The tokenizer of {_HUB}{name} could not be downloaded: {error}") from error


def _files_of_keras(tokenizer: Any, adds_start: bool) -> dict[str, bytes]:
    kinds = getattr(sys.modules.get("keras_hub"), "tokenizers", None)
    if not (kinds and isinstance(tokenizer, kinds.BytePairTokenizer | kinds.SentencePieceTokenizer)):
        raise InvalidTokenizer(
            f"The tokenizer is a {type(tokenizer).__name__}. Give a KerasHub BytePairTokenizer or "
            "SentencePieceTokenizer, a Hugging Face folder, or `hf://ORG/NAME`."
        )
    start, end = (getattr(tokenizer, name, None) for name in ("start_token", "end_token"))
    ends = [getattr(tokenizer, name, None) for name in ("end_token_id", "end_token2_id")]  # where `generate` stops
    settings = {
        "special_tokens_map.json": {"bos_token": start, "eos_token": end, "add_bos_token": bool(start and adds_start)},
        "generation_config.json": {"eos_token_id": [int(x) for x in ends if x is not None]},
    }
    files = {name: json.dumps(x).encode() for name, x in settings.items()}
    if isinstance(tokenizer, kinds.SentencePieceTokenizer):
        return files | {"tokenizer.model": tokenizer.proto}
    tokenizer._maybe_initialized_tokenizers()  # It runs on a Hugging Face tokenizer, to which there is no public way.
    return files | {"tokenizer.json": tokenizer._tokenizer.to_str().encode()}


def _tokens_of(tokenizer: Any) -> list[int]:
    """The tokens of the probe, without padding and other special tokens."""
    special = {*tokenizer.special_token_ids, getattr(tokenizer, "pad_token_id", 0)}
    return [x for x in map(int, tokenizer.tokenize(_PROBE)) if x not in special]
