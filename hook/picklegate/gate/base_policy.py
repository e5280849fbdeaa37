"""Find the base policy: an organisation's rules, which lie under each repository's own."""

import os

from picklegate.core.errors import UserError
from picklegate.core.policy.model import Policy
from picklegate.gate.project import Project, read_policy
from picklegate.sources.disk_view import DiskView

_SETTING = "picklegate.basePolicy"
_NOT_SET = 1  # the exit code of `git config --get` for a missing key


def find(project: Project, option: str | None = None, *, no_policy: bool = False) -> Policy | None:
    """Return the policy that `--base-policy` names, or else the one in git's configuration.

    `--no-policy` promises that a passing file is only data. A setting that the user may have
    forgotten, or that came in a stranger's `.git`, must not loosen that, so only its
    restrictions count there.
    """
    if option:
        return read(project, option)
    configured = _configured_path(project)
    if not configured:
        return None
    try:
        policy = read(project, project.location(configured))
    except UserError as error:
        raise UserError(*error.args, f"`git config {_SETTING}` names this base policy") from None
    if no_policy:
        return _restrictions_of(policy)
    return policy


def read(project: Project, path: str) -> Policy:
    """Read a base policy from the disk, whichever commit is being judged."""
    return read_policy(DiskView(project.root), project.path_of(path))


def _configured_path(project: Project) -> str:
    """Ask git, which expands `~` and knows the global settings outside a repository too."""
    import subprocess

    command = ["git", "config", "--null", "--type=path", "--get", _SETTING]
    try:
        done = subprocess.run(command, capture_output=True)
    except FileNotFoundError:
        return ""  # Git is not installed.
    if done.returncode not in (0, _NOT_SET):
        cause = os.fsdecode(done.stderr).strip()
        raise UserError(f"cannot read `git config {_SETTING}`: {cause}")
    return os.fsdecode(done.stdout).removesuffix("\0")


def _restrictions_of(policy: Policy) -> Policy:
    return policy._replace(presets=(), defaults=None, allow=(), trust=(), exclude=(), limits={})
