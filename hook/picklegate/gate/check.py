"""FORWARD"""

from picklegate.core.policy.model import Policies
from picklegate.gate import run
from picklegate.gate.project import Project
from picklegate.gate.runner import OnRead, Opened
from picklegate.gate.scope import Scope
from picklegate.results import Access, Options, Report


def check(
    project: Project, scope: Scope, options: Options, on_read: OnRead | None = None
) -> Report:  # FORWARD
    report = run.check(
        project,
        scope,
        options.access,
        policy_ref=options.policy_ref,
        with_changes=options.with_changes,
    )
    return replay(project, report, on_read)


def check_by(
    project: Project,
    scope: Scope,
    policies: Policies,
    access: Access,
    on_read: OnRead | None = None,
) -> Report:
    return replay(project, run.check_by(project, scope, policies, access), on_read)


def replay(project: Project, report: Report, on_read: OnRead | None) -> Report:
    allows_pickle = report.policies.allows_pickle
    for file in report.files:
        if on_read and file.reopen:
            with file.reopen() as blob:
                on_read(Opened(file, blob, file.contents, file.sha256, allows_pickle))
    return report
