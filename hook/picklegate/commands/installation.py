"""How to set up the hook and the Action, from the place that this copy was installed from."""

import json
import re
from importlib.metadata import distributions
from typing import NamedTuple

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
_PLACEHOLDER = "OWNER/picklegate"
_ABOUT_PLACEHOLDER = "\nFor OWNER, write whoever hosts your copy of picklegate on GitHub.\n"
_GITHUB_URL = re.compile(r"\w+://(?:git@)?github\.com/([\w.-]+/[\w.-]+?)(?:\.git)?/?")


class _Origin(NamedTuple):
    url: str
    rev: str


def snippets() -> str:
    origin = _installed_from()
    setup = "pre-commit install"
    if origin is None:
        origin = _Origin(f"https://github.com/{_PLACEHOLDER}", "main")
        # pre-commit wants a rev that stays put, and `autoupdate` turns a branch into one.
        setup = "pre-commit autoupdate && pre-commit install"
    on_github = _GITHUB_URL.fullmatch(origin.url)
    action = on_github[1] if on_github else _PLACEHOLDER
    text = _SNIPPETS.format(setup=setup, url=origin.url, rev=origin.rev, action=action)
    if action == _PLACEHOLDER:
        text += _ABOUT_PLACEHOLDER
    return text


def _installed_from() -> _Origin | None:
    """The URL and commit that pip records for an install from git."""
    installed = next(iter(distributions(name="picklegate")), None)
    if installed is None:
        return None
    try:
        record = json.loads(installed.read_text("direct_url.json") or "")
        return _Origin(_without_credentials(record["url"]), record["vcs_info"]["commit_id"])
    except (ValueError, LookupError):
        return None


def _without_credentials(url: str) -> str:
    """Over SSH the user's name is part of the address. Over HTTP it may be a token."""
    if url.startswith("ssh://"):
        url = re.sub(r"^(ssh://[^/:@]*):[^/]*@", r"\1@", url)
    else:
        url = re.sub(r"(?<=://)[^/]*@", "", url)
    return re.sub(r"[?#].*", "", url)
