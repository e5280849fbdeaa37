"""Which LFS server to ask for ranges, and with what credentials. The unusual is left to git-lfs.

Promise: the change under review cannot choose the server. It controls `.lfsconfig`, so only an
earlier commit's copy of that file is ever read.
"""

import base64
import re

from picklegate.sources.git.network import TOKEN_USER, Network
from picklegate.sources.git.repository import Repository, parse_config
from picklegate.sources.git.urls import as_http

_DEFAULT_ENDING = ".git/info/lfs"
_NO_PROMPTS = {"GIT_ASKPASS": "", "SSH_ASKPASS": "", "GCM_INTERACTIVE": "never"}
_SECONDS_FOR_HELPER = 30


def trusted_lfsconfig(repository: Repository, network: Network, base: str | None) -> bytes:
    """`.lfsconfig` as of the change's base, or else of the remote's default branch."""
    commit = base or _default_branch(repository)
    if commit is None:
        return b""
    return network.attempt("cat-file", "blob", f"{commit}:.lfsconfig").stdout


def _default_branch(repository: Repository) -> str | None:
    if not repository.has_remote:
        return repository.commit("HEAD")  # every commit was made here
    for name in ("HEAD", "main", "master"):
        commit = repository.commit(f"refs/remotes/{repository.remote}/{name}")
        if commit:
            return commit
    return None


def server_url(repository: Repository, network: Network, lfsconfig: bytes) -> str | None:
    """The server's address. None where objects come from a disk or through a transfer agent."""
    if any(key.endswith(".standalonetransferagent") for key in repository.config):
        return None
    listed = repository.attempt("config", "--file=-", "--no-includes", "-lz", stdin=lfsconfig)
    settings = parse_config(listed.stdout.decode(errors="replace")) | repository.config
    configured = settings.get("lfs.url") or settings.get(f"remote.{repository.remote}.lfsurl")

    url = as_http(network.expand(configured or repository.remote))
    if url is None:
        return None
    url = url.rstrip("/")
    if configured:
        return url
    return url.removesuffix(".git") + _DEFAULT_ENDING


def has_proxy(repository: Repository, url: str) -> bool:
    """Whether git's configuration names a proxy, which only git-lfs knows how to use."""
    return bool(_setting(repository, "http.proxy", url))


def first_headers(repository: Repository, network: Network, url: str) -> dict[str, str]:
    """The credentials to send before the server has asked for any."""
    token = network.token_for(url)
    if token:
        return _basic(TOKEN_USER, token)
    name, _, value = _setting(repository, "http.extraheader", url).partition(":")
    if not name:
        return {}
    return {name.strip().title(): value.strip()}


def stored_credentials(repository: Repository, url: str) -> dict[str, str]:
    """What the URL or git's credential helper has for a server, without prompting."""
    done = repository.attempt(
        "credential",
        "fill",
        stdin=f"url={url}\n\n".encode(),
        environment=_NO_PROMPTS,
        timeout=_SECONDS_FOR_HELPER,
    )
    answer = dict(re.findall(r"^(\w+)=(.*)$", done.stdout.decode(errors="replace"), re.MULTILINE))
    if "password" not in answer:
        return {}
    return _basic(answer.get("username", ""), answer["password"])


def _setting(repository: Repository, key: str, url: str) -> str:
    """The value of `http.URL.*` that git-lfs would use for a server.

    For `https://host/org/repo.git/info/lfs` it also takes a setting for `https://host/org/repo`,
    which git does not. Azure Pipelines writes its credentials that way.
    """

    def value_for(address: str) -> str:
        return repository.ask("config", "--get-urlmatch", key, address) or ""

    value = value_for(url)
    if not url.endswith(_DEFAULT_ENDING):
        return value
    without_git = url.removesuffix(_DEFAULT_ENDING)
    # Git does not say which key matched. A value that the parent lacks is this repository's own.
    parent = without_git.rpartition("/")[0]
    if value and value != value_for(parent):
        return value
    return value_for(without_git + "/info/lfs")


def _basic(user: str, password: str) -> dict[str, str]:
    login = base64.b64encode(f"{user}:{password}".encode()).decode()
    return {"Authorization": f"Basic {login}"}
