"""The argument parser and the printing that all commands share."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, TypeVar

from picklegate.core.errors import UserError
from picklegate.escape import printable

Value = TypeVar("Value")


class Parser(argparse.ArgumentParser):
    """An argument parser whose errors are one line, like all of picklegate's."""

    def __init__(self, **settings: Any) -> None:
        # Asking for the terminal's width would cost every run an import.
        formatter = partial(argparse.RawDescriptionHelpFormatter, width=96)
        # An abbreviation that works today could clash with tomorrow's option.
        super().__init__(allow_abbrev=False, formatter_class=formatter, **settings)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}; see `{self.prog} --help`")

    def add_policy_option(self) -> None:
        self.add_argument("--policy", metavar="FILE", help="use this policy file")

    def parse(self, arguments: list[str]) -> argparse.Namespace:
        """Parse options and names in any order. After `--`, everything is a name."""
        if "--" in arguments:
            return self.parse_args(arguments)
        return self.parse_intermixed_args(arguments)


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
