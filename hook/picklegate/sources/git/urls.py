"""The addresses of git remotes and LFS servers."""

import re
from urllib.parse import urlsplit

# `ssh://git@host:22/org/repo`, and its short form `git@host:org/repo`. One letter is a drive.
_SSH_URL = re.compile(r"(?:(?:git\+)?ssh|git)://(?:[^@/]+@)?(?P<host>[^:/]+)(?::\d+)?/(?P<path>.+)")
_SHORT_SSH_URL = re.compile(r"(?:[^@/]+@)?(?P<host>[\w.-]{2,}):(?!//)/?(?P<path>.+)")


def origin_of(url: str) -> str:
    """The scheme, host and port, which decide who may see a credential. "" if there is no host.

    The origin of `https://me@Host:443/repo` is `https://host`.
    """
    try:
        parts = urlsplit(url)
    except ValueError:
        return ""
    default_port = ":443" if parts.scheme == "https" else ":80"
    host = parts.netloc.rpartition("@")[2].lower().removesuffix(default_port)
    if not host:
        return ""
    return f"{parts.scheme}://{host}"


def as_http(url: str) -> str | None:
    """The same place over HTTP, as git-lfs guesses it. None for a remote on disk."""
    if url.startswith(("http://", "https://")):
        if origin_of(url) and url.isprintable():
            return url
        return None
    ssh = _SSH_URL.fullmatch(url) or _SHORT_SSH_URL.fullmatch(url)
    if ssh is None:
        return None
    return f"https://{ssh['host']}/{ssh['path']}"
