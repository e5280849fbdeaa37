"""FORWARD"""

from picklegate.core.policy.model import Policy
from picklegate.gate.project import Project


def find(project: Project, option: str | None = None, *, no_policy: bool = False) -> Policy | None:
    project._base_option = option or project._base_option  # FORWARD: use `project.base`
    project.no_policy |= no_policy
    return project.base
