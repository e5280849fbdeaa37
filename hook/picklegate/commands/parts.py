"""A check of named paths in parts: one for those on disk, and one for each address on the Hub.

Each part is judged by its own policies, with paths that count from its own root. Their reports are
then joined, and there a file on the Hub goes by its address, as in `hf://lab/bert/model.pt`.
"""

import argparse
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, NamedTuple

from picklegate.commands.parser import is_on_hub
from picklegate.core.errors import UserError
from picklegate.escape import shell_line
from picklegate.gate import run, scope
from picklegate.gate.project import Project
from picklegate.gate.scope import Scope
from picklegate.remedies import Fix, Fixes
from picklegate.results import Access, Notice, Report, Verdict

if TYPE_CHECKING:
    from picklegate.sources.hub import HubView

_HUB_CLIENT = "huggingface_hub>=2.0"


class Part(NamedTuple):
    project: Project
    scope: Scope
    report: Report
    hub: "HubView | None" = None

    @property
    def prefix(self) -> str:
        """What the joined report puts before this part's paths."""
        return self.hub.prefix if self.hub else ""

    def renamed(self, verdict: Verdict) -> Verdict:
        return verdict._replace(path=self.prefix + verdict.path)


def check_parts(
    args: argparse.Namespace, access: Access, resources: ExitStack, policy_ref: str | None = None
) -> Iterator[Part]:
    """Check `args.paths`. The parts can be read again until `resources` are closed."""
    on_disk = [path for path in args.paths if not is_on_hub(path)]
    if on_disk:
        project = Project(args.policy, base_option=args.base_policy, no_policy=args.no_policy)
        resources.enter_context(project)
        project.grant(access)
        chosen = scope.named(project, on_disk)
        yield Part(project, chosen, run.check(project, chosen, access, policy_ref=policy_ref))
    for address in dict.fromkeys(filter(is_on_hub, args.paths)):
        # These are a stranger's files, so no policy counts unless it is named.
        project = Project(args.policy, base_option=args.base_policy, no_policy=not args.policy)
        yield _check_on_hub(resources.enter_context(project), address, access)


def _check_on_hub(project: Project, address: str, access: Access) -> Part:
    try:
        from picklegate.sources.hub import HubView
    except ImportError:
        python = sys.executable.replace("\\", "/")
        install = shell_line([python, "-m", "pip", "install", _HUB_CLIENT])
        raise UserError(f"{address} needs huggingface_hub; install it with: {install}") from None

    policies = project.policies()
    view = HubView(address, takes_any_suffix=access.fetch == "all" or policies.base.strict)
    chosen = Scope(view, view.named_paths, is_named=True)
    # The project's own LFS server has nothing to do with these files.
    report = run.check_by(project, chosen, policies, access._replace(fetch="none"))

    about_files = [*run.about_remote_code(chosen), *report.notices]
    notices = [each._replace(path=f"{view.prefix}{each.path}") for each in about_files]
    judged_by = project.policy_option or "the defaults"
    commit = Notice("commit", f"{address} is at commit {view.sha}, and was judged by {judged_by}")
    why_no_policy = None if project.policy_option else "no --policy for the Hub"
    report = report._replace(notices=(commit, *notices), why_no_policy=why_no_policy)
    return Part(project, chosen, report, view)


def joined_report(parts: Sequence[Part]) -> Report:
    """One report of all the files. Its policies are those of the first part."""
    files = {
        part.prefix + each.path: part.renamed(each) for part in parts for each in part.report.files
    }
    notices = [notice for part in parts for notice in part.report.notices]
    return parts[0].report._replace(files=tuple(files.values()), notices=tuple(notices))


def joined_fixes(parts: Sequence[Part], access: Access) -> Fixes:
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
            from picklegate.suggest.fixes import suggest

            fixes = suggest(part.project, part.scope, part.report, access)
        for path, failure in fixes.failures.items():
            failures[part.prefix + path] = failure._replace(path=part.prefix + path)
        shared += fixes.shared
        notes += fixes.notes
    return Fixes(failures, tuple(shared), tuple(dict.fromkeys(notes)))
