"""The entry point: pick the command, and turn every error into a message and an exit code."""

import contextlib
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from picklegate import __version__
from picklegate.commands.parser import Parser
from picklegate.core.errors import Refused, UserError
from picklegate.escape import printable

# Each is a function of that name in commands/. Its module has the name too, unless it is shared.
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
_SHARED_MODULES = {"hook": "check", "trust": "allow", "prune": "upkeep", "presets": "upkeep"}
_UNLISTED = ("hook", "action")  # Nobody types these.
_EXAMPLES = (
    "check runs",
    "check --staged",
    "check --no-policy downloaded-model",
    "check hf://ORG/NAME",
    "fix",
    "fix --convert --dry-run",
    "init",
    'allow mymodels.Net --path "runs/**"',
    'trust legacy/agent.pkl --reason "Reviewed."',
    "prune",
    "presets sklearn",
    "inspect model.pt",
    "convert model.pt --to torch",
    "convert run -o upload",
)
_EXIT_CODES = "exit codes: 0 passed, 1 findings or a refusal, 2 could not run, 130 interrupted"


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code. Every error ends here, as a message."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # Names are printed as the file system spells them. On Windows that is UTF-8, while
            # a pipe, such as pre-commit's, would get a code page that lacks most characters.
            stream.reconfigure(encoding=sys.getfilesystemencoding(), errors="backslashreplace")
    try:
        if sys.stdout is None:  # Python was started with it closed.
            raise BrokenPipeError
        try:
            return _run(list(sys.argv[1:] if argv is None else argv))
        finally:
            sys.stdout.flush()  # Output that cannot be written is an error, even at the very end.
    except SystemExit as leaving:  # from argparse, after --help or --version
        return int(leaving.code or 0)
    except Refused as error:
        _complain(*error.args)
        return 1
    except KeyboardInterrupt:
        _complain("interrupted")
        return 130
    except UserError as error:
        _complain(*error.args)
    except BrokenPipeError:
        _complain("standard output is closed, so the report is cut short")
    except OSError as error:
        _complain(f"{error.filename or 'cannot read or write'}: {error.strerror or error}")
    except Exception as error:
        if os.environ.get("PICKLEGATE_DEBUG"):
            raise
        _complain(
            f"internal error, so nothing was checked: {type(error).__name__}: {error};"
            " please report it, with the output of a run with PICKLEGATE_DEBUG=1"
        )
    return 2


def _run(arguments: list[str]) -> int:
    if not arguments or arguments[0] not in COMMANDS:
        # This prints the help, the version or an error, and so never returns.
        _top_level_parser().parse_args(arguments[:1] or ["--help"])
    name, *rest = arguments
    parser = Parser(prog=f"picklegate {name}", description=COMMANDS[name], epilog=_epilog(name))
    # Only the chosen command is imported, since most of a small run is imports.
    module = import_module(f"picklegate.commands.{_SHARED_MODULES.get(name, name)}")
    code: int = getattr(module, name)(parser, rest)
    return code


def _top_level_parser() -> Parser:
    description = "Keep unknown code out of checkpoints."
    parser = Parser(prog="picklegate", description=description, epilog=_epilog())
    parser.add_argument("--version", action="version", version=f"picklegate {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        if name not in _UNLISTED:
            commands.add_parser(name, help=summary)
    return parser


def _epilog(command: str = "") -> str:
    """Write the end of the help: the examples of one command or of all, and the exit codes."""
    examples = [f"  picklegate {each}" for each in _EXAMPLES if each.startswith(command)]
    if not examples:
        return _EXIT_CODES
    return "\n".join(["examples:", *examples, "", _EXIT_CODES])


def _complain(*lines: str) -> None:
    if sys.stderr is None:
        return
    with contextlib.suppress(OSError):  # There is nowhere else to say it.
        for line in lines:
            print(printable(f"picklegate: error: {line}"), file=sys.stderr, flush=True)
