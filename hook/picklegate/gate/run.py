"""One check: settle the policy, and judge the files by every way that a loader can reach them."""

import posixpath
from collections.abc import Iterator
from contextlib import suppress

from picklegate.core.policy.model import Policies
from picklegate.gate import aliases
from picklegate.gate.policies import settle
from picklegate.gate.project import Project
from picklegate.gate.scope import Scope
from picklegate.gate.verdicts import Gate
from picklegate.results import OFFLINE, Access, Notice, Report
from picklegate.sources.view import NOT_OPENED

_LARGEST_CONFIG = 1 << 24
_REMOTE_CODE = (
    "its `auto_map` names Python code that `trust_remote_code=True` would run;"
    " this folder's Python is not checked, so read it first"
)


def check(
    project: Project,
    scope: Scope,
    access: Access = OFFLINE,
    *,
    policy_ref: str | None = None,
    with_changes: bool = False,
) -> Report:
    """Judge the files in scope by the project's policies, or with its own as of `policy_ref`.

    `with_changes` is for a reviewer, who wants to know what the change does.
    """
    if project.no_policy or scope.view.is_remote:
        # These are a stranger's files, and a policy among them has no say.
        policies, notices = project.policies(), list(_about_remote_code(scope))
    else:
        policies, scope, notices = settle(project, scope, access, policy_ref)
    report = check_by(project, scope, policies, access)
    report = report._replace(
        notices=(*notices, *report.notices),
        policy_ref=policy_ref,
        why_no_policy="--no-policy" if project.no_policy else None,
    )
    if with_changes or policy_ref or any(notice.exempts for notice in notices):
        from picklegate.gate.review import reviewed

        report = reviewed(project, scope, access, report, with_changes=with_changes)
    return report


def check_by(
    project: Project, scope: Scope, policies: Policies, access: Access = OFFLINE
) -> Report:
    """Judge the files in scope by the given policies."""
    gate = Gate(project, policies, access.starting_from(scope.base))
    jobs = gate.jobs(scope.view, scope.paths)
    gate.prefetch(scope.view, jobs, is_a_change=scope.base is not None)

    verdicts = gate.judge_all(jobs)
    if not scope.view.is_remote:
        verdicts |= aliases.once_checked_out(gate, scope, jobs, verdicts)
        verdicts |= aliases.behind_dvc_pointers(gate, scope, verdicts)
        verdicts |= aliases.through_links(gate, scope, verdicts)
        if project.repository:
            from picklegate.gate.stale import beside_conversions

            verdicts |= beside_conversions(gate, scope, verdicts)

    notices = dict.fromkeys(gate.notices)  # A file that was judged twice has warned twice.
    return Report(tuple(verdicts.values()), policies, tuple(notices), set_aside=scope.set_aside)


def _about_remote_code(scope: Scope) -> Iterator[Notice]:
    """Warn, once for each folder, where a config tells transformers to import Python files."""
    import json

    warned_folders = set()
    # Tokenizers and processors have configs of their own, such as tokenizer_config.json.
    configs = [path for path in scope.paths if path.endswith("config.json")]
    for path in sorted(configs, key=len):
        config = None
        with suppress(*NOT_OPENED, ValueError, RecursionError), scope.view.open(path) as blob:
            config = json.loads(blob.read_at(0, _LARGEST_CONFIG))
        folder = posixpath.dirname(path)
        if isinstance(config, dict) and config.get("auto_map") and folder not in warned_folders:
            warned_folders.add(folder)
            yield Notice("remote-code", _REMOTE_CODE, path)
