"""`picklegate action`: the step of action.yml, which passes its inputs in the environment."""

import os
import sys

from picklegate import report
from picklegate.commands import Parser
from picklegate.commands.check import check_with_fixes
from picklegate.core.errors import UserError
from picklegate.escape import printable
from picklegate.gate import github_event
from picklegate.gate.project import Project
from picklegate.report import github, markdown, wording
from picklegate.results import Access, Options, Report


def main(parser: Parser, arguments: list[str]) -> int:
    parser.parse(arguments)
    try:
        should_fail = _choice("fail", "true", "false") == "true"
        outcome = _check()
        sarif_file = _input("sarif-file")
        if sarif_file:
            _write_sarif(sarif_file, outcome)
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
    with Project(_input("policy") or None) as project:
        if project.repository is None:
            raise UserError("there is no git repository here; run actions/checkout first")
        event = github_event.Event(project, token)
        scope, notices = event.scope(everything)
        is_full_scan = everything or scope.base is None
        access = Access(token=token)
        if should_fetch:
            lfsconfig_from = event.lfsconfig_commit(scope)
            access = Access("missing" if is_full_scan else "all", False, token, lfsconfig_from)
        policy_ref = event.policy_base(scope) if policy_from_base else None
        outcome = check_with_fixes(
            project, scope, Options(policy_ref, _input("base-policy") or None, access)
        )
    return outcome._replace(notices=(*notices, *outcome.notices))


def _input(name: str) -> str:
    return os.environ.get("PICKLEGATE_" + name.upper().replace("-", "_"), "").strip()


def _choice(name: str, default: str, other: str) -> str:
    value = _input(name).lower() or default
    if value not in (default, other):
        raise UserError(f"the input `{name}` is `{_input(name)}`; use `{default}` or `{other}`")
    return value


def _write_sarif(path: str, outcome: Report) -> None:
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    # The change under review could have put a link here, to have another file overwritten.
    if os.path.islink(path):
        os.unlink(path)
    with open(path, "w", encoding="utf-8") as file:
        file.write(report.render(outcome, "sarif"))


def _append(variable: str, content: str) -> None:
    if path := os.environ.get(variable):
        with open(path, "a", encoding="utf-8") as file:
            file.write(content)
