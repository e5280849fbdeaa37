"""The argument parser and the printing that all commands share."""

import argparse
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn, TypeVar

from picklegate.core.errors import UserError
from picklegate.escape import printable
from picklegate.results import Access, Fetch

Value = TypeVar("Value")

_FILE_OPTIONS = {
    "--policy": "use this policy file",
    "--base-policy": "an organisation's policy (default: git config picklegate.basePolicy)",
}
_FLAGS = {
    "--no-policy": "the defaults alone: for other people's files",
    "--fetch": "read missing checkpoints from the LFS server",
    "--fetch-all": "the same for every LFS pointer",
    "--allow-missing": "warn of missing content instead of failing",
    "--verbose": "leave nothing out of the report",
}


class Parser(argparse.ArgumentParser):
    """An argument parser whose errors are one line, like all of picklegate's."""

    def __init__(self, **settings: Any) -> None:
        # Asking for the terminal's width would cost every run an import.
        formatter = partial(argparse.RawDescriptionHelpFormatter, width=96)
        # An abbreviation that works today could clash with tomorrow's option.
        super().__init__(allow_abbrev=False, formatter_class=formatter, **settings)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see `{self.prog} --help`")

    def add_shared(self, *options: str) -> None:
        """Add options that several commands have."""
        for option in options:
            if option in _FILE_OPTIONS:
                self.add_argument(option, metavar="FILE", help=_FILE_OPTIONS[option])
            else:
                self.add_argument(option, action="store_true", help=_FLAGS[option])

    def parse(self, arguments: list[str]) -> argparse.Namespace:
        """Parse options and names in any order. After `--`, everything is a name."""
        if "--" in arguments:
            return self.parse_args(arguments)
        args, left_over = self.parse_known_args(arguments)
        if left_over:
            # This formats the usage before it starts, which most runs can do without.
            return self.parse_intermixed_args(arguments)
        return args


def access_from(args: argparse.Namespace, *, allow_missing: bool = False) -> Access:
    """Turn `--fetch` and `--fetch-all` into what the gate may do about missing content."""
    fetch: Fetch = "none"
    if args.fetch_all:
        fetch = "all"
    elif args.fetch:
        fetch = "missing"
    token = os.environ.get("PICKLEGATE_TOKEN")
    return Access(
        fetch=fetch, allow_missing=allow_missing, token=token, progress=progress, runs_filters=True
    )


def checked(convert: Callable[[str], Value]) -> Callable[[str], Value]:
    """Make an argument type whose ValueError the user sees; argparse would say "invalid value"."""

    def convert_argument(text: str) -> Value:
        try:
            return convert(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert_argument


def say(*lines: str) -> None:
    """Print lines that may hold untrusted text."""
    for line in lines:
        print(printable(line))


@contextmanager
def progress(label: str, total: int | None = None) -> Iterator[Callable[[int], object]]:
    """Show a bar on a terminal. This yields the function to call with each count of bytes done."""
    if not sys.stderr.isatty():
        yield lambda count: None
        return
    import shutil

    from tqdm import tqdm

    # tqdm shows nothing on a terminal that reports no size, as some editors' and CI's do.
    columns = shutil.get_terminal_size().columns or 80
    with tqdm(
        desc=label, total=total, unit="B", unit_scale=True, leave=False, ncols=columns, nrows=24
    ) as bar:
        yield bar.update
