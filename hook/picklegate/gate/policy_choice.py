"""FORWARD"""

from picklegate.core.policy.model import Policies
from picklegate.gate import policies
from picklegate.gate.project import Project
from picklegate.gate.scope import Scope
from picklegate.results import Notice, Options


def settle(
    project: Project, scope: Scope, options: Options
) -> tuple[Policies, Scope, list[Notice]]:
    return policies.settle(project, scope, options.access, options.policy_ref)  # FORWARD
