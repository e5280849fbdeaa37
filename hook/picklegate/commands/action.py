"""`picklegate action`: the step of action.yml, which passes its inputs in the environment."""

import os
import shutil
import sys

from picklegate.commands.check import CheckPart, joined_fixes
from picklegate.commands.parser import Parser
from picklegate.core.errors import UserError
from picklegate.escape import printable
from picklegate.gate import github_event, run
from picklegate.gate.project import Project
from picklegate.report import data, github, totals
from picklegate.report.fixes import Fixes
from picklegate.results import Access, Report


def action(parser: Parser, arguments: list[str]) -> int:
    try:
        parser.parse(arguments)
        return _run()
    except BaseException as error:
        # A later step may branch on `result`, so it is set whatever went wrong.
        _set_outputs(result="error", findings=0, sarif_file="")
        if isinstance(error, UserError):
            print(github.annotation("error", error.args, title="error"))
            _append_to("GITHUB_STEP_SUMMARY", github.error_summary(error.args))
        raise


def _run() -> int:
    should_fail = _choice("fail", "true", "false") == "true"
    sarif_file = _input("sarif-file")
    workspace = os.getcwd()

    report, fixes = _check(workspace)
    sys.stdout.write(github.log(report, fixes))
    sys.stdout.flush()
    if sarif_file:
        _write_sarif(os.path.join(workspace, sarif_file), data.as_sarif(report, fixes))
    # This comes after all that can go wrong, so that no error follows a summary that says "passed".
    _append_to("GITHUB_STEP_SUMMARY", github.step_summary(report, fixes))

    _set_outputs(
        result="fail" if report.failed else "pass",
        findings=totals.counts(report)["findings"],
        sarif_file=sarif_file,
    )
    return 1 if report.failed and should_fail else 0


def _check(workspace: str) -> tuple[Report, Fixes]:
    checks_everything = _choice("scope", "changed", "all") == "all"
    takes_policy_from_base = _choice("policy-from", "head", "base") == "base"
    fetches_lfs = _choice("fetch-lfs", "true", "false") == "true"
    token = _input("token") or None

    _enter_checkout(_input("working-directory") or ".")
    base_option = _input("base-policy") and os.path.join(workspace, _input("base-policy"))
    with Project(_input("policy"), base_option=base_option) as project:
        if project.repository is None:
            raise UserError(
                "there is no git repository here; run actions/checkout first,"
                " and if it has a `path`, give the same as `working-directory`"
            )
        # Only the workflow names the base policy. A runner's git configuration is not reviewed.
        if not base_option:
            project.base = None

        event = github_event.Event(project, token)
        scope, notices = event.scope(checks_everything)
        access = Access(token=token, fetch_blobs=True)
        if fetches_lfs:
            # Every LFS file of a change is read, but a full scan passes over images and the like.
            is_full_scan = checks_everything or scope.base is None
            access = access._replace(
                fetch="missing" if is_full_scan else "all",
                lfsconfig_from=event.lfsconfig_commit(scope),
            )
        policy_ref = event.policy_base(scope) if takes_policy_from_base else None
        report = run.check(project, scope, access, policy_ref=policy_ref, with_changes=True)
        report = report._replace(notices=(*notices, *report.notices))
        return report, joined_fixes([CheckPart(project, scope, report)], access)


def _enter_checkout(folder: str) -> None:
    if not shutil.which("git"):
        raise UserError(
            "git is not installed, so actions/checkout left files but no repository;"
            " install git in the job's image, or in a step before actions/checkout"
        )
    try:
        os.chdir(folder)
    except OSError as error:
        raise UserError(
            f"`working-directory` is {folder}: {error.strerror}; give actions/checkout's `path`"
        ) from None
    # In a container the checkout is another user's, which git accepts of a repository that is
    # named to it. Before 2.38, `safe.directory` would have to go into the job's own configuration.
    if os.path.exists(".git"):
        os.environ["GIT_DIR"] = os.path.abspath(".git")


def _input(name: str) -> str:
    variable = "PICKLEGATE_" + name.upper().replace("-", "_")
    return os.environ.get(variable, "").strip()


def _choice(name: str, default: str, other: str) -> str:
    """Read an input that has two valid values."""
    value = _input(name).lower() or default
    if value not in (default, other):
        raise UserError(f"the input `{name}` is `{_input(name)}`; use `{default}` or `{other}`")
    return value


def _write_sarif(path: str, sarif: str) -> None:
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        # The change under review could have put a link here, to have another file overwritten.
        if os.path.islink(path):
            os.unlink(path)
        with open(path, "w", encoding="utf-8") as file:
            file.write(sarif)
    except OSError as error:
        raise UserError(
            f"cannot write `sarif-file`: {error.filename or path}: {error.strerror};"
            " name a file in a folder that the job can write to"
        ) from None


def _set_outputs(*, result: str, findings: int, sarif_file: str) -> None:
    lines = f"result={result}\nfindings={findings}\nsarif-file={printable(sarif_file)}\n"
    _append_to("GITHUB_OUTPUT", lines)


def _append_to(variable: str, content: str) -> None:
    """Append to one of the files that the runner names in the environment."""
    path = os.environ.get(variable)
    if path:
        with open(path, "a", encoding="utf-8") as file:
            file.write(content)
