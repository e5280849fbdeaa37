"""Which server to ask for ranges, and with what credentials. The unusual is left to git-lfs.

The change under review controls `.lfsconfig`, so only an earlier commit's copy is ever read.
"""

import base64
import re

from picklegate.sources.git.network import TOKEN_USER, Network, as_http
from picklegate.sources.git.repository import Repository, parse_config


def trusted_lfsconfig(repository: Repository, network: Network, base: str | None) -> bytes:
    """`.lfsconfig` as of the change's base, or else of the remote's default branch."""
    remote = repository.remote
    candidates = [f"refs/remotes/{remote}/{name}" for name in ("HEAD", "main", "master")]
    if f"remote.{remote}.url" not in repository.config:
        candidates = ["HEAD"]  # with no remote, every commit was made here
    commit = base or next(filter(None, map(repository.commit, candidates)), None)
    return network.attempt("cat-file", "blob", f"{commit}:.lfsconfig").stdout if commit else b""


def server_url(repository: Repository, network: Network, lfsconfig: bytes) -> str | None:
    """None where objects come from a remote on disk or through a transfer agent."""
    listed = repository.attempt("config", "--file=-", "--no-includes", "-lz", stdin=lfsconfig)
    settings = parse_config(listed.stdout.decode(errors="replace")) | repository.config
    remote = repository.remote
    if explicit := settings.get("lfs.url") or settings.get(f"remote.{remote}.lfsurl"):
        url = as_http(network.expand(explicit))
    else:
        url = as_http(network.remote_url)
        url = url and url.rstrip("/").removesuffix(".git") + ".git/info/lfs"
    has_agent = any(key.endswith(".standalonetransferagent") for key in repository.config)
    return url.rstrip("/") if url and not has_agent else None


def has_proxy(repository: Repository, url: str) -> bool:
    return bool(_setting(repository, "http.proxy", url))


def first_headers(repository: Repository, network: Network, url: str) -> dict[str, str]:
    if token := network.token_for(url):
        return _basic(TOKEN_USER, token)
    name, _, value = _setting(repository, "http.extraheader", url).partition(":")
    return {name.strip().title(): value.strip()} if name else {}


def stored_credentials(repository: Repository, url: str) -> dict[str, str]:
    """What the URL or git's credential helper has for a server, without prompting."""
    quiet = {"GIT_ASKPASS": "", "SSH_ASKPASS": "", "GCM_INTERACTIVE": "never"}
    question = f"url={url}\n\n".encode()
    done = repository.attempt("credential", "fill", stdin=question, environment=quiet, timeout=30)
    answer = dict(re.findall(r"^(\w+)=(.*)$", done.stdout.decode(errors="replace"), re.MULTILINE))
    return _basic(answer.get("username", ""), answer["password"]) if "password" in answer else {}


def _setting(repository: Repository, key: str, url: str) -> str:
    return repository.ask("config", "--get-urlmatch", key, url) or ""


def _basic(user: str, password: str) -> dict[str, str]:
    return {"Authorization": "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()}
