import os

import pytest

from picklegate.core.formats import contents
from tests.support import BAD, COMMAND, GOOD, picklegate, posix_only, run, shell, write


def test_an_internal_error_is_exit_2_with_a_message(monkeypatch):
    def broken(*arguments, **options):
        raise KeyError("surprise")

    monkeypatch.delenv("PICKLEGATE_DEBUG")
    monkeypatch.setattr(contents, "read_contents", broken)
    write("m.pkl", GOOD)
    outcome = picklegate("check", "m.pkl")
    assert (outcome.code, outcome.out) == (2, "")
    assert "internal error, so nothing was checked: KeyError" in outcome.err
    assert "PICKLEGATE_DEBUG" in outcome.err and "Traceback" not in outcome.err


@posix_only
@pytest.mark.parametrize(
    ("redirection", "cause"), [(">&-", "is closed"), (">/dev/full", "No space left")]
)
def test_output_that_cannot_be_written_gets_a_plain_message(redirection, cause):
    if "full" in redirection and not os.path.exists("/dev/full"):
        pytest.skip("needs /dev/full")
    outcome = shell(f"picklegate presets {redirection}")
    assert (outcome.code, outcome.err.count("\n")) == (2, 1)
    assert cause in outcome.err and "Errno" not in outcome.err


def test_help_has_examples_and_exit_codes_and_no_plumbing(repo):
    shown = picklegate("--help").out
    assert "picklegate fix --convert" in shown and "exit codes: 0 passed" in shown
    assert "hook" not in shown and "action" not in shown
    assert picklegate("hook").code == 0


def test_ctrl_c_while_the_command_is_imported_prints_no_traceback():
    write("interrupting/argparse.py", "raise KeyboardInterrupt")
    outcome = run("picklegate", "check", ".", env={"PYTHONPATH": "interrupting"})
    assert outcome.code == 130 and "Traceback" not in outcome.err


def test_a_name_survives_a_pipe_whose_code_page_lacks_it():
    write("\u6a21\u578b.pkl", BAD)
    outcome = run(*COMMAND, "check", ".", env={"PYTHONIOENCODING": "cp1252"})
    assert 'trust "\u6a21\u578b.pkl"' in outcome.out
