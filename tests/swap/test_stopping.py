"""`fix --convert`, stopped at each change that it makes to a file, in real repositories."""

import errno
import itertools
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest

from picklegate.cli import main
from tests.support import COMMAND, git, naming, picklegate, policy, posix_only, run, shell, write
from tests.swap.runs import (
    ARGUMENTS,
    RNG_STATE,
    converted_lengths,
    kept,
    save_model,
    state,
    way_back,
    work_tree,
)

pytestmark = [posix_only, pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")]

NEVER_STOPPED = 77


def changes_a_file(event, arguments):
    """Whether an audit event comes just before a change to a file that matters."""
    if event == "open":
        return bool(arguments[2] & os.O_CREAT)
    if event == "os.remove":
        return os.path.isabs(arguments[0])  # `rmtree` clears drafts away by relative names
    return event in ("os.rename", "os.link")


def kill(steps_since):
    os.kill(os.getpid(), signal.SIGKILL)


def interrupt_once(steps_since):
    if steps_since == 0:
        signal.raise_signal(signal.SIGINT)


def interrupt_again_and_again(steps_since):
    signal.raise_signal(signal.SIGINT)


def fill_the_disk(steps_since):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def stopped_at(step, fault, command=("fix", "--convert")):
    """Run the command in a child process, with a fault from this step on. Returns what it said."""
    with tempfile.TemporaryFile("w+") as output:
        child = os.fork()
        if child == 0:
            steps = itertools.count(-step)

            def hook(event, arguments):
                if changes_a_file(event, arguments) and (steps_since := next(steps)) >= 0:
                    fault(steps_since)

            code = 99
            try:
                sys.stdout = sys.stderr = output
                sys.dont_write_bytecode = True
                signal.signal(signal.SIGINT, signal.default_int_handler)
                sys.addaudithook(hook)
                code = main(command)
                output.flush()
                code = code if next(steps) > 0 else NEVER_STOPPED
            finally:
                os._exit(code)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        output.seek(0)
        return code, output.read()


def stage_a_run():
    """One file to rename, one to rewrite under its own name, and a policy to edit."""
    write("m/training_args.bin", ARGUMENTS)
    write("m/rng_state.pth", RNG_STATE)
    write("own.pkl", naming("pkg.Net"))
    policy("# ours\n")
    git("add", "-A")


def copy_of(template, git_dir=None):
    """Enter a fresh copy of a repository, with its git directory elsewhere if one is given."""
    target = template.parent / "copy"
    os.chdir(template)
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(template, target)
    os.chdir(target)
    if git_dir:
        shutil.rmtree(git_dir, ignore_errors=True)
        shutil.move(".git", git_dir)
        write(".git", f"gitdir: {git_dir}\n")


@pytest.fixture
def other_file_system(folder):
    if not os.path.isdir("/dev/shm") or os.stat("/dev/shm").st_dev == folder.stat().st_dev:
        pytest.skip("there is no second file system")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
        yield Path(scratch)


@pytest.mark.parametrize(
    ("fault", "is_git_dir_apart"),
    [
        (kill, False),
        (interrupt_once, False),
        (interrupt_again_and_again, True),
        (fill_the_disk, True),
    ],
)
def test_every_original_survives_and_a_rerun_finishes(repo, request, fault, is_git_dir_apart):
    git_dir = request.getfixturevalue("other_file_system") / "git" if is_git_dir_apart else None
    stage_a_run()
    before = state()
    copy_of(repo)
    assert picklegate("fix", "--convert").code == 0
    after = state()

    for step in itertools.count():
        copy_of(repo, git_dir)
        code, said = stopped_at(step, fault)
        if code == NEVER_STOPPED:
            break
        assert code in (2, 130, -signal.SIGKILL), said
        present = [content for content, _ in work_tree().values()] + kept(git_dir or ".git")
        assert all(content in present for content, _ in before[0].values()), step
        files, index = state()
        assert index in (before[1], after[1]), step
        files = {path: each for path, each in files.items() if ".picklegate-" not in path}
        if code == 130:
            is_done = "Converted and staged" in said
            assert (files, index) == (after if is_done else before), step
        if "nothing was" in said:
            assert (files, index) == before, step
        if state() == before and not leftovers(git_dir):
            continue  # a rerun would be a first run

        assert picklegate("fix", "--convert").code == 0, step
        assert state() == after, step
        assert kept(git_dir or ".git").count(RNG_STATE) == 1
        assert not leftovers(git_dir), step
    assert step > 20


def leftovers(git_dir):
    names = os.listdir(git_dir or ".git")
    return [name for name in names if name.startswith(("index.", "picklegate-"))]


def kill_half_way():
    """Kill a run when the index has changed, and no file has yet."""
    old_index = os.stat(".git/index").st_ino

    def kill_if_staged(steps_since):
        if os.stat(".git/index").st_ino != old_index:
            kill(steps_since)

    assert stopped_at(0, kill_if_staged)[0] == -signal.SIGKILL


def test_the_rerun_gives_the_way_back_of_the_run_that_it_finishes(repo):
    stage_a_run()
    before = state()
    kill_half_way()
    half_done = state()
    assert picklegate("fix", "--convert", "--dry-run").code == 2 and state() == half_done
    assert shell(way_back(picklegate("fix", "--convert").out)).code == 0
    assert state() == before


def test_a_model_saved_after_the_kill_is_not_replaced_by_the_older_draft(repo):
    save_model(1)
    stage_a_run()
    kill_half_way()
    os.unlink(".git/index.lock")  # as git advises
    save_model(2)
    git("add", "-A")
    outcome = picklegate("fix", "--convert")
    assert outcome.code == 0 and "m/pytorch_model.bin has changed since" in outcome.out
    assert converted_lengths() == [2]


@pytest.mark.parametrize("was_converted", [False, True])
def test_the_advice_after_a_kill_and_a_retraining_commits_the_new_weights(repo, was_converted):
    if was_converted:
        save_model(3)
        git("add", "-A")
        assert picklegate("fix", "--convert").code == 0
        git("commit", "-m", "convert")
    save_model(1)
    stage_a_run()
    _, index_before = state()
    kill_half_way()
    save_model(2)

    outcome = picklegate("fix", "--convert")
    assert outcome.code == 1 and "abandoned" in outcome.out and way_back(outcome.out)
    assert state()[1] == index_before and not leftovers(None)
    assert shell(outcome.err.rpartition("stage them: ")[2]).code == 0
    assert picklegate("fix", "--convert").code == 0
    git("commit", "-m", "train")
    assert converted_lengths() == [2] and git("status", "--short") == ""


def test_a_model_saved_while_it_runs_is_left_alone(repo):
    save_model(1)
    git("add", "-A")

    def save_again(steps_since):
        if os.path.exists(".git/index.lock") and not os.path.exists("saved"):
            os.mkdir("saved")
            save_model(2)

    code, said = stopped_at(0, save_again)
    assert code == 2 and "changed while this was running" in said
    assert sorted(os.listdir("m")) == ["config.json", "pytorch_model.bin"]


def test_gits_own_lock_is_respected(repo):
    stage_a_run()
    before = state()
    write(".git/index.lock", "")
    for _ in range(2):
        assert "index.lock exists" in picklegate("fix", "--convert").err
    assert state() == before and os.path.exists(".git/index.lock")


def test_a_git_directory_on_a_small_disk_that_really_fills_up(repo, tmp_path):
    if not shutil.which("unshare") or run("unshare", "-rm", "mount", "-t", "tmpfs", "x", ".").code:
        pytest.skip("this user cannot mount a file system of their own")
    git("init", "-q", "--separate-git-dir", tmp_path / "git")
    stage_a_run()
    before = work_tree()
    del before["own.pkl"]  # which is not replaced
    os.rename(tmp_path / "git", tmp_path / "saved")
    os.mkdir(tmp_path / "git")
    # Free one more page before each try, so that the disk fills at each write in turn.
    script = """
        mount -t tmpfs -o size=1m small ../git && cp -R ../saved/. ../git
        cat /dev/zero > ../git/filler 2> /dev/null
        sha256sum m/* .picklegate.yaml ../git/index > ../sums
        until "$@"; do
            [ $? = 2 ] && [ $((tries += 1)) -lt 30 ] || exit 1
            sha256sum --quiet --check ../sums && truncate -s -4096 ../git/filler || exit 1
            rm -f ../git/objects/*/tmp_obj_*  # git leaves these when it runs out of space
        done
        cp -R ../git/picklegate ../saved
    """
    outcome = run("unshare", "-rm", "sh", "-c", script, "sh", *COMMAND, "fix", "--convert")
    assert outcome.code == 0 and outcome.err.count("picklegate: error") > 5, outcome
    assert all(content in kept("../saved") for content, _ in before.values())
