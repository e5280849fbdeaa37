import pytest

from tests.end_to_end.lfs_server import Server
from tests.support import git


@pytest.fixture
def server():
    with Server() as running:
        yield running


@pytest.fixture
def other_server():
    with Server() as running:
        yield running


@pytest.fixture
def remote(repo, server):
    git("remote", "add", "origin", f"{server.url}/org/repo")
    git("config", "lfs.transfer.maxretries", "1")
    return server
