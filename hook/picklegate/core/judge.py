# FORWARD: use `judge` and `decisions` in core/policy/judge.py.
from types import SimpleNamespace
from typing import Any

from picklegate.core.policy import judge as new
from picklegate.core.policy.judge import Decision as Verdict
from picklegate.core.policy.judge import decisions as verdicts
from picklegate.core.policy.model import Demands

__all__ = ["Verdict", "combine", "judge", "judge_by_base", "verdicts"]


class _Pair(SimpleNamespace):
    def __iter__(self) -> Any:
        return iter((self.findings, self.entries))


def judge(contents: Any, path: str, policies: Any, demand: Any) -> Any:
    own = frozenset([demand]) - {"nothing"}
    findings, entries = new.judge(contents, path, policies, Demands(own=own))
    return _Pair(findings=findings, entries=entries)


def judge_by_base(contents: Any, path: str, policies: Any, demand: Any) -> Any:
    return new._judge_by_base(contents, path, policies, frozenset([demand]) - {"nothing"})


def combine(by_base: Any, own: Any) -> Any:
    said = {new._subject(finding) for finding in by_base}
    is_forbidden = any(finding.rule == "pickle-forbidden" for finding in by_base)
    kept = [each for each in own if not (is_forbidden and each.name is not None)]
    return [*by_base, *(each for each in kept if new._subject(each) not in said)]
