"""The command line's arguments."""

import argparse
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, get_args, get_origin

from jax2tflite.execution.settings import PREFIX
from jax2tflite.schemas import VERSION
from jax2tflite.schemas.options import GATE_OPTIONS, Options
from jax2tflite.schemas.project import PROJECT_FILE

_ARTIFACT = "the bytes of jax.export.Exported.serialize()"
_FILES = {
    "samples": "an .npz with an array per input, an .npy for the only one, or a .txt for litertlm; repeatable",
    "weights": "the arguments to bind as constants: a checkpoint's file, index or folder",
    "tokenizer": "for --format litertlm: a Hugging Face folder",
    "class_names": "for --task: a name on each line, or a .csv or .json of them; one file for each output",
    "vocabulary": "for a text --task: a WordPiece vocab.txt or tokenizer.json, or their Hugging Face folder",
    "baseline": "the last release's model, whose inputs and outputs the new one must keep",
}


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
    _add_files(convert, "samples", "weights", "tokenizer", "class_names", "vocabulary", "baseline")
    _add_check_flags(convert)
    _add_task_flags(convert)

    inspect = command(
        "inspect", "Show the inputs and outputs of an artifact or a .tflite, and all that would not convert."
    )
    inspect.add_argument("artifact", nargs=1, type=Path, help=f"{_ARTIFACT}, or a .tflite")
    inspect.add_argument("--json", action="store_true", help="print JSON, as /v1/inspect answers")
    _add_files(inspect, "samples", "weights", "tokenizer", "class_names", "vocabulary")
    _add_task_flags(inspect)

    verify = command("verify", "Check a .tflite from any converter against its artifact.")
    verify.add_argument("artifact", nargs=1, type=Path, help=_ARTIFACT)
    verify.add_argument("model", nargs=1, type=Path, help="the .tflite")
    _add_files(verify, "samples", "weights", "baseline")
    _add_check_flags(verify)
    _add_task_flags(verify)

    compare = command("compare", "Show how two .tflite files differ: signatures, size, ops, latency and outputs.")
    compare.add_argument("baseline", nargs=1, type=Path, metavar="OLD", help="the earlier .tflite")
    compare.add_argument("model", nargs=1, type=Path, metavar="NEW", help="the .tflite to compare with it")
    compare.add_argument("--json", action="store_true", help="print JSON, as /v1/compare answers")
    _add_files(compare, "samples")
    _add_task_flags(compare, GATE_OPTIONS)

    _add_build_flags(command("build", f"Make each variant of a {PROJECT_FILE} that is out of date."))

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


def _add_build_flags(build: argparse.ArgumentParser) -> None:
    build.add_argument("variant", nargs="*", help="MODEL, MODEL/VARIANT or a pattern such as '*/web'; default: all")
    build.add_argument("-f", "--file", type=Path, default=Path(PROJECT_FILE), help="default: %(default)s")
    build.add_argument("-o", "--output", type=Path, metavar="DIR", help="default: build/ beside the project file")
    build.add_argument("--force", action="store_true", help="build even what is up to date")
    baseline = build.add_mutually_exclusive_group()
    baseline.add_argument("--baseline", type=Path, metavar="DIR", help="compare with the models in this folder")
    baseline.add_argument("--no-baseline", action="store_true", help="compare with nothing, as for a first release")
    _add_running_flags(build)


def _add_files(command: argparse.ArgumentParser, *parts: str) -> None:
    for part in parts:
        command.add_argument(
            f"--{part.replace('_', '-')}", type=Path, metavar="PATH", help=_FILES[part], action="append"
        )


def _add_check_flags(command: argparse.ArgumentParser) -> None:
    def add(flag: str, summary: str) -> None:
        command.add_argument(flag, type=Path, metavar="FILE", help=summary)

    add("--report", "write the parity report there, whatever its verdict")
    add("--report-html", "write it there as a self-contained page")
    add("--junit-xml", "write it there as JUnit XML, for a build server")
    add("--failing-inputs", "if parity fails, write the inputs there as an .npz")


def _json_or_file(given: str) -> str | Path:
    return given if given.removeprefix("\N{BYTE ORDER MARK}").lstrip().startswith("{") else Path(given)


def _add_running_flags(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--server",
        metavar="URL",
        help=f"have that service do the work; the bearer token is read from {PREFIX}TOKEN",
    )
    command.add_argument("-q", "--quiet", action="store_true", help="print nothing but errors")


def _add_task_flags(command: argparse.ArgumentParser, options: Iterable[str] = Options.model_fields) -> None:
    _add_running_flags(command)
    group = command.add_argument_group("options of the task")
    for name in options:
        flag, field = f"--{name.replace('_', '-')}", Options.model_fields[name]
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
