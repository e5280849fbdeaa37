"""How to set up the hook and the Action from the place that this copy came from."""

import json
import re
from importlib.metadata import distributions

_SNIPPETS = """\
To check each commit, add this to .pre-commit-config.yaml and run `{setup}`:

repos:
  - repo: {url}
    rev: {rev}
    hooks:
      - id: picklegate

To check each pull request, add this step after actions/checkout:

      - uses: {action}@{rev}
"""
_ANYONES = "OWNER/picklegate"


def snippets() -> str:
    url, commit = _origin() or (f"https://github.com/{_ANYONES}", None)
    on_github = re.fullmatch(r"\w+://(?:git@)?github\.com/([\w.-]+/[\w.-]+?)(?:\.git)?/?", url)
    action = on_github[1] if on_github else _ANYONES
    text = _SNIPPETS.format(
        # pre-commit wants a rev that stays put, and `autoupdate` turns a branch into one.
        setup="pre-commit install" if commit else "pre-commit autoupdate && pre-commit install",
        url=url,
        rev=commit or "main",
        action=action,
    )
    note = "\nFor OWNER, write whoever hosts your copy of picklegate on GitHub.\n"
    return text + note * (action == _ANYONES)


def _origin() -> tuple[str, str] | None:
    """The URL and commit that pip records for an install from git, less any credentials."""
    installed = next(iter(distributions(name="picklegate")), None)
    try:
        record = json.loads((installed and installed.read_text("direct_url.json")) or "")
        url, commit = record["url"], record["vcs_info"]["commit_id"]
    except (ValueError, LookupError):
        return None
    # Over SSH the user's name is part of the address. Over HTTP it may be a token.
    url = re.sub(r"^(ssh://[^/:@]*)(:[^/]*)@", r"\1@", url)
    return re.sub(r"(?<=://)(?<!ssh://)[^/]*@|[?#].*", "", url), commit
