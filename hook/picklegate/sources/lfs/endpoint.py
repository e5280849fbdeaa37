"""Which server to ask, and with what credentials.

The change under review controls `.lfsconfig`, so only an earlier commit's copy is ever read.
"""

import base64
import os
import re
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from picklegate.sources.git.repository import Repository, parse_config


class Endpoint(NamedTuple):
    url: str | None  # without credentials; None where there is no HTTP server to ask
    headers: dict[str, str]
    for_git_lfs: str | None  # the same server, as git-lfs is to be told it
    is_ssh: bool = False


def origin_of(url: str) -> tuple[str, str | None, int | None]:
    try:
        parts = urlsplit(url)
        return (
            parts.scheme,
            parts.hostname,
            parts.port or {"http": 80, "https": 443}.get(parts.scheme),
        )
    except ValueError:
        return "", None, None


def basic_authorization(user: str, password: str) -> str:
    return "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()


def find_endpoint(repository: Repository, base: str | None, token: str | None) -> Endpoint:
    remote = repository.remote
    settings = _committed_settings(repository, base, remote) | repository.config
    explicit = settings.get("lfs.url") or settings.get(f"remote.{remote}.lfsurl")
    remote_url = repository.ask("remote", "get-url", "--", remote) or ""
    given = explicit or remote_url
    url = _as_http(given)
    if url is None:
        if given and "://" not in given:
            given = "file://" + os.path.join(repository.root, given).replace(os.sep, "/")
        return Endpoint(None, {}, given or None)
    if not explicit:
        url = url.rstrip("/").removesuffix(".git") + ".git/info/lfs"
    is_ssh = not given.startswith(("http://", "https://", "git://"))

    parts = urlsplit(url)
    bare = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl().rstrip("/")
    headers = {}
    homes = (_as_http(remote_url), os.environ.get("GITHUB_SERVER_URL"))
    if token and origin_of(bare) in (origin_of(home) for home in homes if home):
        headers["Authorization"] = basic_authorization("x-access-token", token)
    elif parts.password:
        user = unquote(parts.username or "")
        headers["Authorization"] = basic_authorization(user, unquote(parts.password))
    elif extra := repository.ask("config", "--get-urlmatch", "http.extraheader", bare):
        name, _, value = extra.partition(":")
        headers[name.strip().title()] = value.strip()
    return Endpoint(bare, headers, given if is_ssh else url, is_ssh)


def token_environment(repository: Repository, token: str | None) -> dict[str, str]:
    """Variables that make `git fetch` send a token to its remote, unless git already has one."""
    url = repository.ask("remote", "get-url", "--", repository.remote) or ""
    if not token or not url.startswith(("http://", "https://")):
        return {}
    if repository.ask("config", "--get-urlmatch", "http.extraheader", url):
        return {}
    count = int(os.environ.get("GIT_CONFIG_COUNT") or 0)
    return {
        "GIT_CONFIG_COUNT": str(count + 1),
        f"GIT_CONFIG_KEY_{count}": f"http.{url}.extraheader",
        f"GIT_CONFIG_VALUE_{count}": "Authorization: "
        + basic_authorization("x-access-token", token),
    }


def stored_credentials(repository: Repository, url: str) -> dict[str, str]:
    """What git's credential helper has for a server, without prompting."""
    quiet = {"GIT_ASKPASS": "", "SSH_ASKPASS": "", "GCM_INTERACTIVE": "never"}
    question = f"url={url}\n\n".encode()
    done = repository.attempt("credential", "fill", stdin=question, environment=quiet, timeout=30)
    answer = dict(re.findall(r"^(\w+)=(.*)$", done.stdout.decode(errors="replace"), re.MULTILINE))
    if "password" not in answer:
        return {}
    return {"Authorization": basic_authorization(answer.get("username", ""), answer["password"])}


def _committed_settings(repository: Repository, base: str | None, remote: str) -> dict[str, str]:
    """`.lfsconfig` as of the change's base, or else of the remote's default branch."""
    candidates = [f"refs/remotes/{remote}/{name}" for name in ("HEAD", "main", "master")]
    if f"remote.{remote}.url" not in repository.config:
        candidates = ["HEAD"]  # with no remote, every commit was made here
    commit = base or next(filter(None, map(repository.commit, candidates)), None)
    listing = commit and repository.ask("config", "--blob", f"{commit}:.lfsconfig", "--list", "-z")
    return parse_config(listing or "")


def _as_http(url: str) -> str | None:
    if url.startswith(("http://", "https://")):
        return url if origin_of(url)[1] and url.isprintable() else None
    ssh = re.fullmatch(r"(?:(?:git\+)?ssh|git)://(?:[^@/]+@)?([^:/]+)(?::\d+)?/(.+)", url)
    ssh = ssh or re.fullmatch(r"(?:[^@/]+@)?([\w.-]{2,}):(?!//)/?(.+)", url)
    return f"https://{ssh[1]}/{ssh[2]}" if ssh else None
