"""`picklegate prune`"""

from picklegate.commands import check, editing
from picklegate.commands.parser import Parser
from picklegate.core.errors import Refused
from picklegate.core.policy.match import Policies
from picklegate.core.policy.model import Entry, Trust, days_left
from picklegate.gate import scope
from picklegate.gate.check import check_by
from picklegate.gate.project import Project
from picklegate.results import Access


def main(parser: Parser, arguments: list[str]) -> int:
    parser.add_policy_option()
    check.add_fetch_options(parser)
    args = parser.parse(arguments)
    with Project(args.policy) as project, editing.open_policy(project) as file:
        policy = file.policy
        files = scope.working_files(project)
        scopes = [files]
        if project.repository:
            scopes.append(scope.staged(project))

        needed: set[Entry | Trust] = set()
        for each in scopes:
            report = check_by(project, each, Policies(policy), check.access(args))
            results = report.files
            unread = [
                f"{result.path}: {finding.detail}"
                for result in results
                for finding in result.findings
                if finding.rule in ("unreadable", "content-missing")
            ]
            # A DVC output that is not here only warns.
            absent = {result.path for result in results if result.fetch}
            unread += [f"{n.path}: {n.message}" for n in report.notices if n.path in absent]
            if unread:
                raise Refused(
                    *unread,
                    "nothing was removed, since these files may need any entry;"
                    " repair, fetch (`--fetch`), trust or exclude them first",
                )
            needed.update(*(result.needs for result in results))
        if project.repository and not needed.issuperset((*policy.allow, *policy.trust)):
            # Files that git ignores may still be checked, before an upload.
            ignored = files._replace(paths=project.repository.untracked("--ignored"))
            results = check_by(project, ignored, Policies(policy), Access()).files
            needed.update(*(result.needs for result in results))

        unneeded = {
            key: [
                position
                for position, entry in enumerate(getattr(policy, key))
                if days_left(entry) < 0 or (key != "deny" and entry not in needed)
            ]
            for key in ("allow", "trust", "deny")
        }
        file.remove({key: positions for key, positions in unneeded.items() if positions})
        return editing.finish(project, file)
