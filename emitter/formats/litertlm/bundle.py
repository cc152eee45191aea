"""The .litertlm file: the model, its tokenizer, and what the runtime must know to chat with it."""

import contextlib
import hashlib
import io
import re
import uuid
from pathlib import Path

import litert_lm_builder as builder
from litert_lm_builder.litertlm_core import BLOCK_SIZE
from litert_lm_builder.runtime.proto.llm_metadata_pb2 import LlmMetadata

from jax2tflite.emitter.formats.litertlm.template import Template
from jax2tflite.files.tokenizer_models import SentencePiece
from jax2tflite.schemas import Language

_GPU_PRECISION = "fp32"
"""The runtime would default to float16, which many models overflow."""
_UUID = re.compile(rb"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_TIME = re.compile(rb"\d{4}-\d\d-\d\dT[\d:.]+")
_EPOCH = b"1970-01-01T00:00:00.000000"


def write(model: Path, template: Template, facts: Language, output: Path) -> None:
    """Leaves the other sections' files beside `model`."""
    tokenizer = template.tokenizer
    metadata = LlmMetadata(max_num_tokens=facts.most_tokens, jinja_prompt_template=template.source)
    metadata.llm_model_type.generic_model.SetInParent()
    if tokenizer.start is not None:
        metadata.start_token.token_ids.ids.append(tokenizer.start)
    for token in tokenizer.stops:
        metadata.stop_tokens.add().token_ids.ids.append(token)
    model.with_name("metadata.pb").write_bytes(metadata.SerializeToString())
    is_sentencepiece = isinstance(tokenizer.model, SentencePiece)
    tokenizer_file = model.with_name("tokenizer.model" if is_sentencepiece else "tokenizer.json")
    tokenizer_file.write_bytes(tokenizer.model.content)

    bundle = builder.LitertLmFileBuilder()
    bundle.add_llm_metadata(str(model.with_name("metadata.pb")))
    (bundle.add_sentencepiece_tokenizer if is_sentencepiece else bundle.add_hf_tokenizer)(str(tokenizer_file))
    precision = None if facts.backends == ["cpu"] else _GPU_PRECISION
    with contextlib.redirect_stdout(io.StringIO()):  # the builder prints the precision
        bundle.add_tflite_model(str(model), builder.TfLiteModelType.PREFILL_DECODE, ",".join(facts.backends), precision)
    with output.open("wb") as file:
        bundle.build(file)
    _make_reproducible(output)


def _make_reproducible(path: Path) -> None:
    """The builder stamps the header with the time and a random id. The id becomes a digest of the sections."""
    with path.open("r+b") as file:
        header = file.read(BLOCK_SIZE)
        identity = uuid.UUID(bytes=hashlib.file_digest(file, "sha256").digest()[:16], version=4)
        file.seek(0)
        file.write(_TIME.sub(lambda time: _EPOCH[: len(time[0])], _UUID.sub(str(identity).encode(), header)))
