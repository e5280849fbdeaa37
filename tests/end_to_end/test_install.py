import sys

import pytest

from tests.support import BAD, posix_only, run, sample, write


@posix_only
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_alone_it_runs_every_command(release, tmp_path, source):
    assert run(sys.executable, "-m", "venv", tmp_path / "env").code == 0
    pip, python, command = (tmp_path / "env/bin" / name for name in ("pip", "python", "picklegate"))
    requirement = f"git+{release.as_uri()}"
    if source == "wheel":
        assert run(pip, "wheel", "-q", "--no-deps", "-w", tmp_path, release).code == 0
        (requirement,) = tmp_path.glob("*.whl")
    assert run(pip, "install", "-q", requirement).code == 0
    assert run(python, "-c", "import numpy").code == run(python, "-c", "import torch").code == 1

    for name in ("hub/sft/training_args.bin", "pandas/frame.pkl.zst", "joblib/pipeline_lz4.joblib"):
        write(name, sample(name))
    assert run(command, "check", ".").code == 1
    assert run(command, "init").code == run(command, "check", ".").code == 0
    assert run(command, "convert", "hub/sft/training_args.bin").code == 0
    write("bad.pkl", BAD)
    assert "system('true')" in run(command, "inspect", "--decompile", "bad.pkl").out
