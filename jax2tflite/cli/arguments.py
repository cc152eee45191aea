"""The command line's arguments."""

import argparse
from pathlib import Path
from typing import Literal, get_args, get_origin

from jax2tflite.execution.settings import PREFIX
from jax2tflite.schemas import VERSION
from jax2tflite.schemas.options import Options

_ARTIFACT = "the bytes of jax.export.Exported.serialize()"


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(prog="jax2tflite", description="Converts jax.export artifacts to TFLite models.")
    root.add_argument("--version", action="version", version=f"%(prog)s {VERSION}")
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        # No abbreviations: a new option would make one that a script relies on ambiguous.
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    convert = command("convert", "Convert an artifact, and check the model against JAX.")
    convert.add_argument("artifact", nargs="+", type=Path, help=f"{_ARTIFACT}; several give a signature each")
    convert.add_argument("-o", "--output", required=True, type=Path, metavar="FILE", help="written only on success")
    convert.add_argument("--save-recipe", type=Path, metavar="FILE", help="write each layer's precision there")
    convert.add_argument(
        "--tokenizer", type=Path, metavar="DIR", action="append", help="for --format litertlm: a Hugging Face folder"
    )
    _add_check_flags(convert)
    _add_task_flags(convert)

    inspect = command("inspect", "Show an artifact's inputs and outputs, and all that would not convert.")
    inspect.add_argument("artifact", nargs=1, type=Path, help=_ARTIFACT)
    inspect.add_argument("--json", action="store_true", help="print JSON, as /v1/inspect answers")
    _add_task_flags(inspect)

    verify = command("verify", "Check a .tflite from any converter against its artifact.")
    verify.add_argument("artifact", nargs=1, type=Path, help=_ARTIFACT)
    verify.add_argument("model", nargs=1, type=Path, help="the .tflite")
    _add_check_flags(verify)
    _add_task_flags(verify)

    serve = command("serve", "Serve the HTTP API, with a worker.")
    serve.add_argument("--port", type=int, default=8000, help="default: %(default)s")
    serve.add_argument("--no-worker", action="store_true", help="leave the jobs to `jax2tflite worker`")
    _add_node_flags(serve)

    worker = command("worker", "Run jobs from the queue.")
    worker.add_argument("--metrics-port", type=int, metavar="PORT", help="serve /metrics, /healthz and /readyz there")
    _add_node_flags(worker)
    return root


def _add_node_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument("--host", default="127.0.0.1", help="the address to listen on; default: %(default)s")
    command.add_argument("--data-dir", type=Path, metavar="DIR", help="default: ~/.local/share/jax2tflite")


def _add_check_flags(command: argparse.ArgumentParser) -> None:
    def add(flag: str, summary: str, action: str = "store") -> None:
        command.add_argument(flag, type=Path, metavar="FILE", help=summary, action=action)

    add(
        "--samples",
        "an .npz with an array per input, an .npy for the only one, or a .txt for litertlm; repeatable",
        "append",
    )
    add("--weights", "the arguments to bind as constants: a checkpoint's file, index or folder", "append")
    add("--report", "write the parity report there, whatever its verdict")
    add("--report-html", "write it there as a self-contained page")
    add("--junit-xml", "write it there as JUnit XML, for a build server")
    add("--failing-inputs", "if parity fails, write the inputs there as an .npz")


def _json_or_file(given: str) -> str | Path:
    return given if given.removeprefix("\N{BYTE ORDER MARK}").lstrip().startswith("{") else Path(given)


def _add_task_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--server",
        metavar="URL",
        help=f"have that service do the work; the bearer token is read from {PREFIX}TOKEN",
    )
    command.add_argument("-q", "--quiet", action="store_true", help="print nothing but errors")
    group = command.add_argument_group("options of the conversion")
    for name, field in Options.model_fields.items():
        flag = f"--{name.replace('_', '-')}"
        default = "" if field.default is None else f" Default: {field.default}."
        summary = f"{field.description}{default}".replace("%", "%%")
        if field.annotation is bool:
            group.add_argument(flag, action=argparse.BooleanOptionalAction, help=summary)
        elif name == "quantize_recipe":
            group.add_argument(flag, type=_json_or_file, metavar="JSON|FILE", help=summary)
        else:
            # The choices are only shown here. Options validates them, so the message is the same as over HTTP.
            values = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
            group.add_argument(flag, metavar="|".join(map(str, values)) or None, help=summary)
