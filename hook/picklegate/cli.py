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
from picklegate.commands.parser import Parser
from picklegate.core.errors import Refused, UserError
from picklegate.escape import printable

COMMANDS = {
    "check": "check files, the index or a range of commits against the policy",
    "fix": "add what the failing files need to the policy, or convert them",
    "init": "write a first policy from what the repository holds",
    "allow": "add globals or a preset to the policy",
    "trust": "accept one exact file, whatever it holds",
    "prune": "remove the entries that nothing needs",
    "presets": "list the presets, or one's names",
    "inspect": "explain a file, or list the globals in many",
    "convert": "rewrite a checkpoint or a folder so that it runs no code",
    "hook": "what pre-commit runs",
    "action": "what the GitHub Action runs",
}
_UNLISTED = ("hook", "action")
_EXAMPLES = (
    "check runs",
    "check --staged",
    "check --no-policy downloaded-model",
    "fix",
    "fix --convert --dry-run",
    "init",
    "allow mymodels.Net --path 'runs/**'",
    "trust legacy/agent.pkl --reason 'Reviewed.'",
    "prune",
    "presets sklearn",
    "inspect model.pt",
    "convert model.pt --to torch",
    "convert run -o upload",
)
_EXIT_CODES = "exit codes: 0 passed, 1 findings or a refusal, 2 could not run, 130 interrupted"


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code: 0 passed, 1 findings, 2 could not run."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        if sys.stdout is None:
            raise BrokenPipeError
        try:
            return _dispatch(list(sys.argv[1:] if argv is None else argv))
        finally:
            sys.stdout.flush()
    except SystemExit as leaving:  # argparse, after --help or --version
        return int(leaving.code or 0)
    except (UserError, Refused) as error:
        _complain(*error.args)
        return 1 if isinstance(error, Refused) else 2
    except BrokenPipeError:
        _complain("standard output is closed, so the report is cut short")
    except OSError as error:
        cause = error.strerror or str(error)
        _complain(
            f"{error.filename}: {cause}" if error.filename else f"cannot read or write: {cause}"
        )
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
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(code)


def _dispatch(arguments: list[str]) -> int:
    # Only the chosen command is imported: most of a small run is imports.
    if not arguments or arguments[0] not in COMMANDS:
        description = "Keep unknown code out of checkpoints."
        parser = Parser(prog="picklegate", description=description, epilog=_epilog(""))
        parser.add_argument("--version", action="version", version=f"picklegate {__version__}")
        commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
        for name, summary in COMMANDS.items():
            if name not in _UNLISTED:
                commands.add_parser(name, help=summary)
        parser.parse_args(arguments[:1] or ["--help"])
    name, *rest = arguments
    parser = Parser(prog=f"picklegate {name}", description=COMMANDS[name], epilog=_epilog(name))
    code: int = import_module(f"picklegate.commands.{name}").main(parser, rest)
    return code


def _epilog(command: str) -> str:
    examples = "".join(f"  picklegate {each}\n" for each in _EXAMPLES if each.startswith(command))
    return f"examples:\n{examples}\n" * bool(examples) + _EXIT_CODES


def _complain(*lines: str) -> None:
    with contextlib.suppress(OSError):  # there is nowhere else to say it
        for line in lines if sys.stderr else ():
            print(printable(f"picklegate: error: {line}"), file=sys.stderr)
