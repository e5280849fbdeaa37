"""The command line: the only part that prints or chooses an exit code."""

import contextlib
import gc
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from picklegate import __version__
from picklegate.commands import Parser
from picklegate.core.errors import Refused, UserError
from picklegate.escape import printable

COMMANDS = {
    "check": "check files, the index or a range of commits against the policy",
    "init": "write a first policy from what the repository holds",
    "allow": "add globals or a preset to the policy",
    "trust": "accept one exact file, whatever it holds",
    "prune": "remove the entries that nothing needs",
    "presets": "list the presets, or one's names",
    "inspect": "explain one file",
    "convert": "rewrite a checkpoint as safetensors and JSON, without running it",
    "hook": "what pre-commit runs",
    "action": "what the GitHub Action runs",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code: 0 passed, 1 findings, 2 could not run."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        code = _dispatch(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
        return code
    except SystemExit as leaving:  # argparse, after --help or --version
        return int(leaving.code or 0)
    except (UserError, Refused) as error:
        _complain(*error.args)
        return 1 if isinstance(error, Refused) else 2
    except BrokenPipeError:
        pass  # the reader has seen enough
    except OSError as error:
        _complain(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except KeyboardInterrupt:
        _complain("interrupted")
        return 130
    except Exception as error:
        if os.environ.get("PICKLEGATE_DEBUG"):
            raise
        _complain(
            f"internal error, so nothing was checked: {type(error).__name__}: {error};"
            " please report it, with the output of a run with PICKLEGATE_DEBUG=1"
        )
    return 2


def launch() -> NoReturn:
    """The installed command. A run is short, so tidying the heap, then or at exit, is waste."""
    gc.set_threshold(100_000)
    code = main()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(code)


def _dispatch(arguments: list[str]) -> int:
    # Only the chosen command is imported: most of a small run is imports.
    if not arguments or arguments[0] not in COMMANDS:
        parser = Parser(prog="picklegate", description="Keep unknown code out of checkpoints.")
        parser.add_argument("--version", action="version", version=f"picklegate {__version__}")
        commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
        for name, summary in COMMANDS.items():
            commands.add_parser(name, help=summary)
        parser.parse_args(arguments[:1] or ["--help"])
    name, *rest = arguments
    parser = Parser(prog=f"picklegate {name}", description=COMMANDS[name])
    code: int = import_module(f"picklegate.commands.{name}").main(parser, rest)
    return code


def _complain(*lines: str) -> None:
    for line in lines:
        print(printable(f"picklegate: error: {line}"), file=sys.stderr)
