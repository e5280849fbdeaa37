"""The rule `stale-conversion`, through the command and real git."""

import hashlib
import os
import random
import shutil
import time
from pathlib import Path

import pytest

from picklegate.core.blobs import Blob
from tests.support import (
    ROOT,
    call,
    check,
    commit,
    git,
    needs_lfs,
    pickled,
    picklegate,
    policy,
    posix_only,
    ref,
    run,
    shell,
    stage,
    text,
    torch_zip,
    write,
)

PICKLE = "run/pytorch_model.bin"
CONVERSION = "run/model.safetensors"
STALE = {("stale-conversion", None)}


def weights(number, key="weight"):
    """A torch file with one tensor of eight bytes, which spell the number."""
    storage = (
        b"(" + text("storage") + ref("torch.ByteStorage") + text("0") + text("cpu") + b"K\x08tQ"
    )
    layout = b"K\x00K\x08\x85K\x01\x85\x89" + call("collections.OrderedDict")
    tensor = call("torch._utils._rebuild_tensor_v2", storage, layout)
    return torch_zip(pickled(b"}", text(key), tensor, b"s"), [b"%08d" % number])


def number_in(conversion):
    return int(Path(conversion).read_bytes()[-8:])


def hook():
    return picklegate("hook", "--format", "json")


def ways_out(outcome):
    """The commands that convert the pickle, and that move it aside."""
    converting, moving = (fix["command"] for fix in outcome.findings[0]["fixes"])
    assert "--convert" in converting and "--set-aside" in moving
    return converting, moving


@pytest.fixture
def converted(repo):
    stage({"run/config.json": '{"model_type": "bert"}', PICKLE: weights(1)})
    assert picklegate("fix", "--convert").code == 0
    commit()


def leave(state, content, path=PICKLE):
    write(path, content)
    if state == "staged":
        git("add", path)
    if state == "ignored":
        write(".git/info/exclude", "*.bin\n")


@pytest.mark.parametrize("state", ["staged", "untracked", "ignored"])
def test_a_retrained_pickle_fails_every_check_and_the_same_one_passes(converted, state):
    leave(state, weights(2))
    for outcome in (hook(), check("--staged"), check("--all"), check("run"), check(PICKLE)):
        assert (outcome.failed, outcome.verdicts) == ([PICKLE], STALE)
    leave(state, weights(1))
    assert [hook().code, check("--all").code, check("run").code] == [0, 0, 0]


@posix_only
@pytest.mark.parametrize("state", ["staged", "untracked", "ignored"])
@pytest.mark.parametrize(("way", "committed"), [(0, 2), (1, 1)], ids=["convert", "set aside"])
def test_either_way_out_lets_the_commit_through_and_destroys_nothing(
    converted, state, way, committed
):
    leave(state, weights(2))
    assert shell(ways_out(hook())[way]).code == 0
    assert hook().code == 0
    commit()
    assert (number_in(CONVERSION), git("status", "--porcelain")) == (committed, "")
    assert weights(2) in [path.read_bytes() for path in Path().rglob("*") if path.is_file()]


@posix_only
def test_a_link_gets_no_command_that_would_refuse_it(converted):
    write("checkpoint-9/weights.bin", weights(9))
    os.symlink("../checkpoint-9/weights.bin", PICKLE)
    outcome = hook()
    assert outcome.verdicts == STALE
    (fix,) = outcome.findings[0]["fixes"]
    assert fix["command"] is None and "move the link" in fix["description"]
    os.remove(PICKLE)
    assert hook().code == 0


def test_the_message_says_who_committed_the_weights_and_not_which_is_newer(converted):
    git(
        "commit",
        "--amend",
        "--no-edit",
        "--date=2024-03-04T12:00",
        "--author=Trainer <t@x.invalid>",
    )
    git("mv", "run", "prod")
    commit()
    write("prod/pytorch_model.bin", weights(2))
    report = " ".join(picklegate("hook").out.split())
    assert "Trainer committed it on 2024-03-04" in report
    assert "newer" not in report and "older" not in report


def test_a_shallow_clone_does_not_blame_its_oldest_commit(converted):
    commit({PICKLE: weights(2)})
    git("clone", "-q", "--depth=1", Path.cwd().as_uri(), "../clone")
    os.chdir("../clone")
    outcome = check("--all")
    assert outcome.verdicts == STALE and "committed it" not in outcome.out


def test_a_partial_clone_fetches_the_half_of_a_pair_that_did_not_change(converted):
    commit({PICKLE: weights(1)})
    commit({PICKLE: weights(2)})
    git("config", "uploadpack.allowFilter", "true")
    git("config", "uploadpack.allowAnySHA1InWant", "true")
    git("clone", "-qn", "--filter=blob:none", Path.cwd().as_uri(), "../clone")
    os.chdir("../clone")
    assert check("--from-ref", "HEAD~", "--fetch").verdicts == STALE


def test_a_pickle_that_cannot_be_opened_counts_as_not_read(converted):
    write(PICKLE, "version https://git-lfs.github.com/spec/v1\noid sha256:cut short\n")
    assert hook().json["summary"]["not_read"] == 1


def test_a_pointer_without_a_sha256_is_compared_by_its_content(converted):
    for number, verdicts in [(1, set()), (2, STALE)]:
        content = weights(number)
        key = f"MD5E-s{len(content)}--{hashlib.md5(content).hexdigest()}.bin"
        write(f".git/annex/objects/Ab/cd/{key}/{key}", content)
        stage({PICKLE: f"/annex/objects/{key}\n"})
        assert hook().verdicts == verdicts


def test_a_moved_folder_is_followed_in_a_range_too(converted):
    start = git("rev-parse", "HEAD")
    git("mv", "run", "prod")
    stage({"prod/pytorch_model.bin": weights(2)})
    assert hook().verdicts == STALE
    commit()
    assert check("--from-ref", start).verdicts == STALE
    commit({"README.md": "text"})
    assert check("--from-ref", "HEAD~").code == 0


def test_the_staged_pickle_counts_even_if_the_disk_has_the_right_one(converted):
    stage({PICKLE: weights(2)})
    write(PICKLE, weights(1))
    assert hook().verdicts == STALE


def test_the_conversion_counts_as_it_would_be_committed(converted):
    write(PICKLE, weights(2))
    assert picklegate("convert", PICKLE, "--force").code == 0
    assert hook().verdicts == STALE
    git("add", CONVERSION)
    assert hook().code == 0


@pytest.mark.parametrize(
    ("options", "content", "output"),
    [
        ((), lambda number: pickled(b"K", bytes([number])), "best.json"),
        ((), weights, "best.safetensors"),
        (("--to", "torch"), weights, "best.plain.pt"),
    ],
)
def test_every_kind_of_conversion_knows_its_pickle(repo, options, content, output):
    write("best.pt", content(1))
    picklegate("convert", "best.pt", *options)
    git("add", output)
    assert hook().code == 0
    write("best.pt", content(2))
    assert hook().verdicts == STALE


@pytest.mark.parametrize("options", [("-o", "other.safetensors"), ("--key", "weight")])
def test_an_export_is_outside_the_rule(repo, options):
    write("best.pt", weights(1))
    picklegate("convert", "best.pt", *options)
    (output,) = Path().glob("*.safetensors")
    os.replace(output, "best.safetensors")
    commit({"best.pt": weights(2)})
    git("add", ".")
    assert hook().code == 0


def test_a_pair_that_picklegate_did_not_make_passes(repo):
    header = b'{"w":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}'
    theirs = len(header).to_bytes(8, "little") + header + b"\0"
    stage({CONVERSION: theirs, PICKLE: weights(1), "a.json": "[1", "a.pkl": pickled(b"N")})
    assert hook().code == 0


def test_another_pickle_of_the_same_stem_is_nobodys_business(converted):
    write("run/model.pkl", weights(2))
    assert hook().code == 0


def test_shards_differ_from_a_model_that_was_one_file(converted):
    write("run/pytorch_model-00001-of-00002.bin", weights(2))
    assert hook().verdicts == STALE


@pytest.mark.parametrize("pattern", ["run/", '"*.bin"'])
def test_exclude_applies(converted, pattern):
    policy(f"version: 1\nexclude: [{pattern}]\n")
    git("add", ".")
    write(PICKLE, weights(2))
    assert hook().code == 0


def test_a_mark_with_only_a_name_is_compared_by_its_tensors(repo):
    shutil.copytree(ROOT / "tests/data/name-only", "run")
    git("add", ".")
    write(PICKLE, weights(1))
    assert hook().code == 0
    write(PICKLE, weights(2))
    assert hook().verdicts == STALE
    write(PICKLE, weights(1, key="renamed"))
    assert hook().verdicts == STALE


@needs_lfs
def test_a_conversion_whose_content_is_not_here_counts_as_not_read(repo):
    git("lfs", "install", "--local")
    git("lfs", "track", "*.safetensors")
    stage({"run/config.json": '{"model_type": "bert"}', PICKLE: weights(1)})
    git("add", ".gitattributes")
    picklegate("fix", "--convert")
    commit()
    write(PICKLE, weights(2))
    assert hook().verdicts == STALE
    os.remove(CONVERSION)
    shutil.rmtree(".git/lfs/objects")
    write(PICKLE, weights(3))
    outcome = picklegate("hook")
    assert outcome.code == 0 and "1 not read" in outcome.out


def test_a_pickle_that_stays_is_hashed_once_and_again_when_it_changes(converted, monkeypatch):
    hashed = []
    sha256 = Blob.sha256
    monkeypatch.setattr(Blob, "sha256", lambda blob: hashed.append(blob.size()) or sha256(blob))
    write(PICKLE, weights(1))
    time.sleep(0.05)  # A file that changed in the clock's present tick is not remembered.
    assert [hook().code, hook().code, hook().code] == [0, 0, 0]
    assert hashed == [len(weights(1))]

    before = os.stat(PICKLE)
    write(PICKLE, weights(2))
    os.utime(PICKLE, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert os.name == "nt" or hook().verdicts == STALE


class Team:
    """Two clones that share one model, with the hook installed in each."""

    def __init__(self, seed, root):
        self.random = random.Random(seed)
        self.trainings = 1
        self.commits = []  # whether each passed
        self.clones = [root / "first", root / "second"]
        git("clone", "-q", "--bare", ".", root / "hub")
        for clone in self.clones:
            git("clone", "-q", root / "hub", clone)
            write(clone / ".git/hooks/pre-commit", "#!/bin/sh\nexec picklegate hook\n")
            os.chmod(clone / ".git/hooks/pre-commit", 0o755)

    def play(self):
        os.chdir(self.random.choice(self.clones))
        steps = [self.convert, self.retrain, self.restore, self.move, self.ignore, self.pull]
        self.random.choice([*steps, self.retrain, self.commit, self.commit, self.commit])()

    @property
    def folder(self):
        return Path(git("ls-files", "*/config.json")).parent

    def convert(self):
        if (self.folder / "pytorch_model.bin").exists():
            picklegate("fix", "--convert", self.folder / "pytorch_model.bin")

    def retrain(self):
        self.trainings += 1
        write(self.folder / "pytorch_model.bin", weights(self.trainings))

    def restore(self):
        number = number_in(self.folder / "model.safetensors")
        write(self.folder / "pytorch_model.bin", weights(number))

    def move(self):
        git("mv", self.folder, f"run{self.random.getrandbits(32)}")

    def ignore(self):
        write(".git/info/exclude", self.random.choice(["*.bin\n", ""]))

    def pull(self):
        git("fetch", "-q")
        git("reset", "-q", "--hard", "origin/main")

    def commit(self):
        if self.random.random() < 0.5:
            git("add", "-A")
        passed = run("git", "commit", "-a", "--allow-empty", "-m", "change").code == 0
        self.commits.append(passed)
        pickle = self.folder / "pytorch_model.bin"
        converted_from = weights(number_in(self.folder / "model.safetensors"))
        differs = pickle.exists() and pickle.read_bytes() != converted_from
        assert passed == (not differs)
        if passed:
            git("push", "-qf")
        elif self.random.random() < 0.7:
            assert shell(self.random.choice(ways_out(hook()))).code == 0
            assert hook().code == 0


@posix_only
@pytest.mark.parametrize("seed", range(6))
def test_no_commit_passes_beside_a_pickle_that_differs(converted, tmp_path, seed):
    team = Team(seed, tmp_path)
    for _ in range(45):
        team.play()
    assert set(team.commits) == {True, False}
