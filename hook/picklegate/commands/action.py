"""`picklegate action`: the step of action.yml, which passes its inputs in the environment."""

import os
import shutil
import sys

from picklegate.commands.checking import check_with_fixes
from picklegate.commands.parser import Parser
from picklegate.core.errors import UserError
from picklegate.escape import printable
from picklegate.gate import github_event
from picklegate.gate.project import Project
from picklegate.report import formats, github, markdown, wording
from picklegate.results import Access, Options, Report


def main(parser: Parser, arguments: list[str]) -> int:
    parser.parse(arguments)
    try:
        should_fail = _choice("fail", "true", "false") == "true"
        workspace, sarif_file = os.getcwd(), _input("sarif-file")
        outcome = _check()
        if sarif_file:
            _write_sarif(os.path.join(workspace, sarif_file), outcome)
    except UserError as error:
        print(github.annotation("error", list(error.args), "nothing was checked"))
        _append("GITHUB_OUTPUT", "result=error\nfindings=0\nsarif-file=\n")
        raise
    sys.stdout.write(github.render(outcome))
    _append("GITHUB_STEP_SUMMARY", markdown.render(outcome))
    outputs = {
        "result": "fail" if outcome.failed else "pass",
        "findings": wording.counts(outcome)["findings"],
        "sarif-file": printable(sarif_file),
    }
    _append("GITHUB_OUTPUT", "".join(f"{name}={value}\n" for name, value in outputs.items()))
    return 1 if outcome.failed and should_fail else 0


def _check() -> Report:
    everything = _choice("scope", "changed", "all") == "all"
    policy_from_base = _choice("policy-from", "head", "base") == "base"
    should_fetch = _choice("fetch-lfs", "true", "false") == "true"
    token = _input("token") or None
    base_policy = os.path.abspath(_input("base-policy")) if _input("base-policy") else None
    _enter_checkout(_input("working-directory") or ".")
    with Project(_input("policy") or None) as project:
        if project.repository is None:
            raise UserError(
                "there is no git repository here; run actions/checkout first,"
                " and if it has a `path`, give the same as `working-directory`"
            )
        event = github_event.Event(project, token)
        scope, notices = event.scope(everything)
        access = Access(token=token, fetch_blobs=True)
        if should_fetch:
            access = access._replace(
                fetch="missing" if everything or scope.base is None else "all",
                lfsconfig_from=event.lfsconfig_commit(scope),
            )
        policy_ref = event.policy_base(scope) if policy_from_base else None
        options = Options(policy_ref, base_policy, access, with_changes=True)
        outcome = check_with_fixes(project, scope, options)
    return outcome._replace(notices=(*notices, *outcome.notices))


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
    return os.environ.get("PICKLEGATE_" + name.upper().replace("-", "_"), "").strip()


def _choice(name: str, default: str, other: str) -> str:
    value = _input(name).lower() or default
    if value not in (default, other):
        raise UserError(f"the input `{name}` is `{_input(name)}`; use `{default}` or `{other}`")
    return value


def _write_sarif(path: str, outcome: Report) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    # The change under review could have put a link here, to have another file overwritten.
    if os.path.islink(path):
        os.unlink(path)
    with open(path, "w", encoding="utf-8") as file:
        file.write(formats.render(outcome, "sarif"))


def _append(variable: str, content: str) -> None:
    if path := os.environ.get(variable):
        with open(path, "a", encoding="utf-8") as file:
            file.write(content)
