import os
import shutil
import sysconfig

import pytest

pytest.register_assert_rewrite("tests.support")
from tests.hub_server import Hub  # noqa: E402
from tests.support import ROOT, commit, git  # noqa: E402


def pytest_make_parametrize_id(val, argname):
    """Bytes can have the time in them, as gzip's do, and workers must agree on each test's id."""
    return argname if isinstance(val, bytes) else None


@pytest.fixture(scope="session", autouse=True)
def neutral_environment(tmp_path_factory):
    """Keep the user's git settings, and any hook or CI run around the tests, out of them."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("GIT_", "GITHUB_", "PRE_COMMIT", "PICKLEGATE_")) or name == "CI":
                patch.delenv(name)
        config = tmp_path_factory.mktemp("home") / "gitconfig"
        config.write_text(
            "[user]\nname = picklegate tests\nemail = tests@example.invalid\n"
            '[init]\ndefaultBranch = main\n[protocol "file"]\nallow = always\n'
        )
        patch.setenv("GIT_CONFIG_GLOBAL", str(config))
        patch.setenv("GIT_CONFIG_NOSYSTEM", "1")
        patch.setenv("PICKLEGATE_DEBUG", "1")
        patch.setenv("no_proxy", ",".join(filter(None, [os.getenv("no_proxy"), "127.0.0.1"])))
        patch.setenv("PATH", sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"])
        yield


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    return tmp_path / "work"


@pytest.fixture
def repo(folder):
    git("init", "-q")
    return folder


@pytest.fixture
def hub(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
        monkeypatch.delenv(name)
    with Hub() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hub-home"))
        monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
        yield server


@pytest.fixture(scope="session")
def release(tmp_path_factory, neutral_environment):
    """This work tree's product as a git repository of its own, as users would fetch it."""
    target = tmp_path_factory.mktemp("release")
    shutil.copytree(ROOT / "hook", target / "hook", ignore=shutil.ignore_patterns("__pycache__"))
    for name in (".pre-commit-hooks.yaml", "action.yml", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, target)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(target)
        git("init", "-q")
        git("add", ".")
        commit()
        git("tag", "v0")
    return target
