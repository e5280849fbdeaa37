"""Command-line options that several commands take."""

import argparse
import os

from picklegate.commands.parser import Parser
from picklegate.commands.progress import progress
from picklegate.results import Access, Fetch


def add_base_policy(parser: Parser) -> None:
    parser.add_argument(
        "--base-policy",
        metavar="FILE",
        help="an organisation's policy (default: git config picklegate.basePolicy)",
    )


def add_fetch(parser: Parser) -> None:
    parser.add_argument(
        "--fetch", action="store_true", help="read missing checkpoints from the LFS server"
    )
    parser.add_argument("--fetch-all", action="store_true", help="the same for every LFS pointer")


def add_allow_missing(parser: Parser) -> None:
    parser.add_argument(
        "--allow-missing", action="store_true", help="warn of missing content instead of failing"
    )


def add_verbose(parser: Parser) -> None:
    parser.add_argument("--verbose", action="store_true", help="leave nothing out of the report")


def access(args: argparse.Namespace, *, allow_missing: bool = False) -> Access:
    """Turn the options of `add_fetch` into what the gate may do about missing content."""
    fetch: Fetch = "none"
    if args.fetch_all:
        fetch = "all"
    elif args.fetch:
        fetch = "missing"
    token = os.environ.get("PICKLEGATE_TOKEN")
    return Access(fetch=fetch, allow_missing=allow_missing, token=token, progress=progress)
