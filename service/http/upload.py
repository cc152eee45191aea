"""A request for a task: its options, and its files streamed to disk.

FastAPI's own form handling would spool every part before we could count or hash it, and then we would copy it again.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from jax2tflite.files.folders import TOKENIZER_FILES
from jax2tflite.schemas import text
from jax2tflite.schemas.options import Options
from jax2tflite.schemas.problem import InvalidArtifact, InvalidOption, TooLarge
from jax2tflite.schemas.task import PARTS, Kind
from jax2tflite.service.hooks import callback
from jax2tflite.service.input_writer import InputWriter
from jax2tflite.service.jobs.job_store import Submission
from jax2tflite.service.jobs.outbox import OutboxTask
from jax2tflite.service.settings import Settings

_CALLBACK, _FILENAME = "callback_url", "filename"
_FIELD_BYTES = 1 << 20
_BINARY = {"type": "string", "format": "binary"}
_ABOUT_FORM = "Each option of the query may be a field of the form instead."
_ABOUT_PARTS = {
    "artifact": "The bytes of `jax.export.Exported.serialize()`.",
    "model": "The .tflite to check, or to compare with the baseline.",
    "baseline": "An earlier .tflite, to compare the model with.",
    "samples": "An .npz with an array per input, or an .npy for the only one. Repeat the part for more samples. "
    "With `format=litertlm`, text in UTF-8.",
    "weights": "The arguments to bind as constants: a .safetensors, .npz or Flax .msgpack, or a zip of a "
    "checkpoint's folder. Repeat the part for each shard.",
    "tokenizer": "With `format=litertlm`, a file of the model's Hugging Face folder, under its own name. Repeat the "
    f"part for each of {', '.join(TOKENIZER_FILES)} that there is.",
    "class_names": "With a `task`, the classes' names: one on each line, or a .csv or .json of them. Repeat the part "
    "for each output.",
    "vocabulary": "With a text `task`, a WordPiece vocab.txt or tokenizer.json.",
}
_REQUIRED = {
    "convert": ["artifact"],
    "inspect": ["artifact"],
    "verify": ["artifact", "model"],
    "compare": ["baseline", "model"],
}

Fields = list[tuple[str, str]]


async def small_body(request: Request, most_bytes: int, what: str) -> bytes:
    """For a route that holds its body in memory."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > most_bytes:
            raise TooLarge(f"The body is over {most_bytes:,} bytes, which no {what} is.")
    return bytes(body)


def query_of(request: Request) -> Fields:
    """Not `request.query_params`, which replaces the bytes that are not UTF-8."""
    pairs = parse_qsl(request.scope["query_string"].decode("latin-1"), keep_blank_values=True, encoding="latin-1")
    return [_decoded(name.encode("latin-1"), value.encode("latin-1")) for name, value in pairs]


def _decoded(name: bytes, value: bytes | bytearray) -> tuple[str, str]:
    field = name.decode(errors="replace")
    return field, text.checked(value.decode(errors="surrogateescape"), f"`{field}`")


async def receive(request: Request, kind: Kind, query: Fields, folder: Path, settings: Settings) -> Submission:
    media_type, parameters = parse_options_header(request.headers.get("Content-Type"))
    filename = dict(query).get(_FILENAME, "")  # A form's parts have their own.
    query = [(name, value) for name, value in query if name != _FILENAME]
    with InputWriter(folder, settings.upload_bytes) as writer:
        writer.check_size(int(request.headers.get("Content-Length", 0)))
        if media_type.lower() == b"multipart/form-data":
            form = _Form(parameters.get(b"boundary", b""), PARTS[kind], writer)
            async for chunk in request.stream():
                await run_in_threadpool(form.write, chunk)
            options, on_finish = _interpret([*query, *form.fields()], settings)
        else:
            options, on_finish = _interpret(query, settings)
            writer.begin("artifact", filename)
            async for chunk in request.stream():
                await run_in_threadpool(writer.write, chunk)
        return writer.submission(kind, options, on_finish)


def _interpret(fields: Fields, settings: Settings) -> tuple[Options, OutboxTask | None]:
    given: dict[str, str] = {}
    for name, value in fields:
        if given.setdefault(name, value) != value:
            raise InvalidOption(f"{name} is given twice, as {given[name]!r} and as {value!r}. Give it once.")
    url = given.pop(_CALLBACK, None)
    return settings.options(given), None if url is None else callback.task_for(url, settings)


class _Form:
    """A multipart form. A part is a file or an option by its name, whether or not it carries a file name."""

    def __init__(self, boundary: bytes, parts: Iterable[str], writer: InputWriter) -> None:
        self._parts, self._writer = tuple(parts), writer
        self._fields: list[tuple[str, bytearray]] = []
        self._field_bytes = 0
        self._headers = bytearray()
        self._unopened: str | None = None
        self._in_file = self._complete = False
        if not 0 < len(boundary) <= 70:
            raise InvalidArtifact(
                "The form's Content-Type has no valid boundary. Let your HTTP client set that header."
            )
        self._parser = MultipartParser(
            boundary,
            {
                "on_header_field": self._on_header_text,
                "on_header_value": self._on_header_text,
                "on_header_end": lambda: self._headers.extend(b"\n"),
                "on_headers_finished": self._on_headers_finished,
                "on_part_data": self._on_data,
                "on_end": self._on_end,
            },
        )

    def write(self, chunk: bytes) -> None:
        try:
            self._parser.write(chunk)
        except FormParserError as error:
            raise InvalidArtifact(f"The body is not the multipart form that its Content-Type says: {error}.") from None

    def fields(self) -> Fields:
        """The form's fields, except empty ones: a browser sends an untouched field as empty."""
        if not self._complete:
            raise InvalidArtifact("The form ends before its last boundary, so the upload was cut short. Send it again.")
        return [_decoded(name.encode(), value) for name, value in self._fields if value]

    def _on_header_text(self, data: bytes, start: int, end: int) -> None:
        self._count(end - start)
        self._headers += data[start:end]

    def _on_headers_finished(self) -> None:
        # Each line is a header's name and its value, run together.
        lines = [line for line in bytes(self._headers).split(b"\n") if line.lower().startswith(b"content-disposition")]
        _, disposition = parse_options_header(lines[0] if lines else None)
        self._headers.clear()
        name, raw = disposition.get(b"name", b"").decode(errors="replace"), disposition.get(b"filename", b"")
        filename = text.checked(raw.decode(errors="surrogateescape"), f"The file name of `{name}`")
        self._in_file, self._unopened = name in self._parts, None
        if self._in_file and filename:
            self._writer.begin(name, filename)
        elif self._in_file:
            self._unopened = name  # With no name and no content, it is a browser's file input with no file chosen.
        elif filename and name not in Options.model_fields:
            raise InvalidOption(f"This route takes no file {name!r}. Its parts are {', '.join(self._parts)}.")
        else:
            self._fields.append((name, bytearray()))

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        if not self._in_file:
            self._count(end - start)
            self._fields[-1][1].extend(data[start:end])
        elif end > start:
            if self._unopened:
                self._writer.begin(self._unopened, "")
                self._unopened = None
            self._writer.write(data[start:end])

    def _on_end(self) -> None:
        self._complete = True

    def _count(self, size: int) -> None:
        self._field_bytes += size
        if self._field_bytes > _FIELD_BYTES:
            raise TooLarge(f"The form's options are over {_FIELD_BYTES:,} bytes. Files go in {', '.join(self._parts)}.")


def described(*kinds: Kind) -> dict[str, Any]:
    """The OpenAPI description of a route that calls `receive`.

    Options are listed only for the query. Swagger UI fills a form's fields with made-up values, and sends them all.
    """
    fields = {name: _without_null(schema) for name, schema in Options.model_json_schema()["properties"].items()}
    fields["backend"].pop("default")  # It is a setting.
    fields[_CALLBACK] = {"type": "string", "description": "Gets the job, signed, when it ends."}
    parts = {part: {**_BINARY, "description": _ABOUT_PARTS[part]} for kind in kinds for part in PARTS[kind]}
    required = [part for part in _REQUIRED[kinds[0]] if all(part in _REQUIRED[kind] for kind in kinds)]
    form = {"type": "object", "properties": parts, "required": required, "description": _ABOUT_FORM}
    bodies: dict[str, Any] = {"multipart/form-data": {"schema": form}}
    if "model" not in required:
        bodies["application/octet-stream"] = {"schema": _BINARY}
        fields[_FILENAME] = {"type": "string", "description": "The artifact's name, where it is the whole body."}
    return {
        "parameters": [
            {"name": name, "in": "query", "description": schema.get("description", ""), "schema": schema}
            for name, schema in fields.items()
        ],
        "requestBody": {"required": True, "content": bodies},
    }


def _without_null(schema: dict[str, Any]) -> dict[str, Any]:
    """An option is unset by leaving it out: a query string cannot say null."""
    [present, *_] = [choice for choice in schema.pop("anyOf", [{}]) if choice.get("type") != "null"]
    return {**present, **{key: value for key, value in schema.items() if value is not None}}
