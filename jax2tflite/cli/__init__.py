"""The `jax2tflite` command. Each subcommand imports only what it needs, so that a local conversion starts at once."""

import argparse
import io
import signal
import sys
from collections.abc import Sequence

from jax2tflite.cli.arguments import parser
from jax2tflite.execution.settings import Misconfigured
from jax2tflite.schemas.problem import Refusal


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A legacy encoding cannot hold every name. stderr does this already.
        sys.stdout.reconfigure(errors="backslashreplace")
    given = parser().parse_args(arguments)
    # SIGTERM becomes an exception, so that children are killed and temporary files removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        return _run_service(given) if given.command in ("serve", "worker") else _run_task(given)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (Misconfigured, Refusal, OSError) as error:
        print(f"jax2tflite: {error}", file=sys.stderr)
        return 2 if isinstance(error, Misconfigured) else 1


def _run_task(given: argparse.Namespace) -> int:
    if given.command == "build":
        from jax2tflite.cli.build import runner

        return runner.run(given)
    from jax2tflite.cli import commands

    return commands.run(given)


def _run_service(given: argparse.Namespace) -> int:
    if sys.platform == "win32":
        raise Misconfigured(f"`{given.command}` needs Linux or macOS. On Windows, run it in Docker or WSL.")
    from jax2tflite.service import server
    from jax2tflite.service.settings import Settings

    settings = Settings.load(data_dir=given.data_dir)
    if given.command == "serve":
        server.serve(settings, given.host, given.port, with_worker=not given.no_worker)
    else:
        server.work(settings, given.host, given.metrics_port)
    return 0
