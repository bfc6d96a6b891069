"""The `plannable` command. Each subcommand's file imports the library only when it runs."""

import io
import json
import os
import sys
from collections.abc import Sequence
from typing import Any

import tyro

from plannable.cli.command import Command
from plannable.cli.datasets import Collect, Export, Import, Inspect
from plannable.cli.models import Evaluate, Fit, Train
from plannable.cli.reports import Audit, Demo
from plannable.cli.serve import Serve, Token
from plannable.runtime.errors import PlannableError, is_out_of_memory

_ORDER = (Demo, Collect, Import, Export, Inspect, Train, Fit, Evaluate, Audit, Serve, Token)
COMMANDS: dict[str, Any] = {"eval" if kind is Evaluate else kind.__name__.lower(): kind for kind in _ORDER}


def parse(arguments: Sequence[str] | None) -> Command:
    return tyro.extras.subcommand_cli_from_dict(
        COMMANDS,
        prog="plannable",
        description="World models that you can plan with.",
        args=arguments,
        config=(tyro.conf.OmitArgPrefixes, tyro.conf.FlagCreatePairsOff),
    )


def main(arguments: Sequence[str] | None = None) -> None:
    as_json = "--json" in (arguments or sys.argv)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a pipe on Windows has no κ
            stream.reconfigure(errors="backslashreplace")
    try:
        command = parse(arguments)
        from plannable.cli.progress import progress_display
        from plannable.runtime.process import keep_freed_memory

        if arguments is None:  # the process is ours
            keep_freed_memory()
        with progress_display() as progress:
            result = command.run(progress)
    except (PlannableError, OSError) as error:
        _fail(as_json, str(error), 1)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        _fail(as_json, "Out of memory. Lower --batch, --image-size, --width or --goals, or use another --device.", 1)
    except KeyboardInterrupt:
        _fail(as_json, "Interrupted. Finished output is intact, and `train --resume` continues a run.", 130)
    else:
        if os.environ.get("RANK", "0") == "0":  # under torchrun, one process speaks
            print(json.dumps(result) if command.json else command.summarise(result))
        if status := command.status(result):
            sys.exit(status)


def _fail(as_json: bool, message: str, status: int) -> None:
    print(f"error: {message}", file=sys.stderr)
    if as_json:
        print(json.dumps({"error": message}))
    sys.exit(status)
