"""`picklegate check`, and `picklegate hook`, which is the same with the files chosen for it.

A check has one part for the files here, and one for each address on the Hub. Each part is judged by
its own policies, with paths that count from its own root. In the joined report a file on the Hub
goes by its address, as in `hf://lab/bert/model.pt`.
"""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, NamedTuple, cast

from picklegate.commands.parser import Parser, access_from
from picklegate.core.errors import UserError
from picklegate.escape import shell_line
from picklegate.gate import run, scope
from picklegate.gate.project import Project
from picklegate.gate.scope import Scope
from picklegate.report import FORMATS, render
from picklegate.results import Access, Notice, Report, Verdict

if TYPE_CHECKING:
    from picklegate.report.fixes import Fix, Fixes
    from picklegate.sources.hub import HubView

_HUB_CLIENT = "huggingface_hub>=1.33"

# Gives the files here, from the paths that were named.
_Choose = Callable[[Project, list[str]], list[Scope]]


def check(parser: Parser, arguments: list[str]) -> int:
    parser.add_argument(
        "paths", nargs="*", metavar="PATH", help="files, folders or hf://ORG/NAME (default: --all)"
    )
    args = _parse(parser, arguments)
    has_range = args.from_ref is not None
    if args.paths and (args.staged or args.all or has_range):
        parser.error("paths cannot be combined with --staged, --all or --from-ref")

    def choose(project: Project, paths: list[str]) -> list[Scope]:
        if paths:
            return [scope.named(project, paths)]
        return [_scope_from_options(project, args) or scope.tracked(project)]

    return _run(args, choose, with_changes=has_range)


def hook(parser: Parser, arguments: list[str]) -> int:
    from picklegate.gate.pre_commit import hook_scope, once_per_run, untracked_names

    parser.add_argument("paths", nargs="*", metavar="NAME", help="the files that pre-commit passes")
    # pre-commit puts no `--` before the names, and a file can be called `--help`.
    arguments = [
        f"./{each}" if each.startswith("-") and os.path.lexists(each) else each
        for each in arguments
    ]
    args = _parse(parser, arguments)

    def choose(project: Project, names: list[str]) -> list[Scope]:
        by_options = _scope_from_options(project, args)
        chosen = by_options or hook_scope(project, names)
        options = repr(vars(args) | {"paths": None})
        scopes = [once_per_run(project, chosen, options, names)]
        if not by_options and (untracked := untracked_names(project, chosen, names)):
            scopes.append(scope.named(project, untracked))
        return scopes

    return _run(args, choose, with_changes=False)


def _parse(parser: Parser, arguments: list[str]) -> argparse.Namespace:
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--staged", action="store_true", help="the changes in the index")
    what.add_argument("--all", action="store_true", help="every tracked file")
    what.add_argument("--from-ref", metavar="A", help="what --to-ref changed since it left A")
    parser.add_argument("--to-ref", metavar="B", help="the end of that range (default: HEAD)")
    parser.add_shared("--policy")
    parser.add_argument("--policy-ref", metavar="REF", help="use the policy as of this commit")
    parser.add_shared("--no-policy", "--base-policy")
    parser.add_shared("--fetch", "--fetch-all", "--allow-missing", "--verbose")
    parser.add_argument("--format", choices=FORMATS, default="text")

    args = parser.parse(arguments)
    if args.no_policy and (args.policy or args.policy_ref):
        parser.error("--no-policy cannot be combined with --policy or --policy-ref")
    if args.to_ref is not None and args.from_ref is None:
        parser.error("--to-ref needs --from-ref")
    return args


def _scope_from_options(project: Project, args: argparse.Namespace) -> Scope | None:
    """The files that `--from-ref`, `--staged` or `--all` asks for, if one is given."""
    if args.from_ref is not None:
        return scope.between(project, args.from_ref, args.to_ref or "HEAD")
    if args.staged:
        return scope.staged(project)
    if args.all:
        return scope.tracked(project)
    return None


def _run(args: argparse.Namespace, choose: _Choose, *, with_changes: bool) -> int:
    access = access_from(args, allow_missing=args.allow_missing)
    with ExitStack() as resources:
        parts = check_parts(
            args, access, resources, choose, policy_ref=args.policy_ref, with_changes=with_changes
        )
        return _print(parts, access, args.format, verbose=args.verbose)


def print_report(
    project: Project, chosen: Scope, report: Report, access: Access, *, verbose: bool = False
) -> int:
    """Print a report of the files here as `check` would, and return its exit code."""
    return _print([CheckPart(project, chosen, report)], access, "text", verbose=verbose)


def _print(parts: "Sequence[CheckPart]", access: Access, format_name: str, *, verbose: bool) -> int:
    report = joined_report(parts)
    fixes = joined_fixes(parts, access) if report.failed else None
    sys.stdout.write(render(report, fixes, format_name, verbose=verbose))
    return 1 if report.failed else 0


# The parts


class CheckPart(NamedTuple):
    project: Project
    scope: Scope
    report: Report
    prefix: str = ""  # what the joined report puts before this part's paths

    @property
    def hub(self) -> "HubView | None":
        return cast("HubView", self.scope.view) if self.scope.view.is_remote else None

    def renamed(self, verdict: Verdict) -> Verdict:
        return verdict._replace(path=self.prefix + verdict.path) if self.prefix else verdict


def check_parts(
    args: argparse.Namespace,
    access: Access,
    resources: ExitStack,
    choose: _Choose = lambda project, paths: [scope.named(project, paths)],
    *,
    policy_ref: str | None = None,
    with_changes: bool = False,
) -> list[CheckPart]:
    """Check `args.paths`. The parts can be read again until `resources` are closed."""
    addresses = [path for path in args.paths if path.startswith("hf://")]
    paths = [path for path in args.paths if not path.startswith("hf://")]
    parts = []
    if paths or not addresses:
        project = Project(args.policy, base_option=args.base_policy, no_policy=args.no_policy)
        resources.enter_context(project)
        project.grant(access)
        for chosen in choose(project, paths):
            report = run.check(
                project, chosen, access, policy_ref=policy_ref, with_changes=with_changes
            )
            parts.append(CheckPart(project, chosen, report))
    for address in dict.fromkeys(addresses):
        # These are a stranger's files, so no policy counts unless it is named.
        project = Project(args.policy, base_option=args.base_policy, no_policy=not args.policy)
        parts.append(_check_on_hub(resources.enter_context(project), address, access))
    return parts


def _check_on_hub(project: Project, address: str, access: Access) -> CheckPart:
    try:
        from picklegate.sources.hub import HubView
    except ImportError:
        python = sys.executable.replace("\\", "/")
        install = shell_line([python, "-m", "pip", "install", _HUB_CLIENT])
        raise UserError(f"{address} needs huggingface_hub; install it with: {install}") from None

    is_strict = project.policies().base.strict
    view = HubView(address, takes_any_suffix=access.fetch == "all" or is_strict)
    chosen = Scope(view, view.named_paths, is_named=True)
    # The project's own LFS server has nothing to do with these files.
    report = run.check(project, chosen, access._replace(fetch="none"))

    notices = [each._replace(path=f"{view.prefix}{each.path}") for each in report.notices]
    judged_by = project.policy_option or "the defaults"
    commit = Notice("commit", f"{address} is at commit {view.sha}, and was judged by {judged_by}")
    why_no_policy = None if project.policy_option else "no --policy for the Hub"
    report = report._replace(notices=(commit, *notices), why_no_policy=why_no_policy)
    return CheckPart(project, chosen, report, view.prefix)


def joined_report(parts: Sequence[CheckPart]) -> Report:
    """One report of all the files. Its policies are those of the first part."""
    files = {
        part.prefix + each.path: part.renamed(each) for part in parts for each in part.report.files
    }
    notices = dict.fromkeys(notice for part in parts for notice in part.report.notices)
    return parts[0].report._replace(files=tuple(files.values()), notices=tuple(notices))


def joined_fixes(parts: Sequence[CheckPart], access: Access) -> "Fixes":
    from picklegate.report.fixes import Fixes

    failures = {}
    shared: list[Fix] = []
    notes: list[str] = []
    for part in parts:
        if not part.report.failed:
            continue
        if part.hub:
            from picklegate.suggest.hub_fixes import suggest_for_hub

            fixes = suggest_for_hub(part.project, part.hub, part.report)
        else:
            from picklegate.suggest.local_fixes import suggest

            fixes = suggest(part.project, part.scope, part.report, access)
        for path, failure in fixes.failures.items():
            failures[part.prefix + path] = failure._replace(path=part.prefix + path)
        shared += fixes.shared
        notes += fixes.notes
    return Fixes(failures, tuple(shared), tuple(dict.fromkeys(notes)))
