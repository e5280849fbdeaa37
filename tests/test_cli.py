from picklegate.gate import files
from tests.support import GOOD, picklegate, write


def test_an_internal_error_is_exit_2_with_a_message(monkeypatch):
    def broken(*arguments, **options):
        raise KeyError("surprise")

    monkeypatch.delenv("PICKLEGATE_DEBUG")
    monkeypatch.setattr(files, "read_contents", broken)
    write("m.pkl", GOOD)
    outcome = picklegate("check", "m.pkl")
    assert (outcome.code, outcome.out) == (2, "")
    assert "internal error, so nothing was checked: KeyError" in outcome.err
    assert "PICKLEGATE_DEBUG" in outcome.err and "Traceback" not in outcome.err
