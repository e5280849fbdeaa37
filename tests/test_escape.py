import json
import os
import shutil
import sys

import pytest

from picklegate.escape import shell_line
from tests.support import run, write

AWKWARD_WORDS = [
    *("a b", "it's", 'a"b', "\u2018x\u2019", "\u201cx\u201d", "a b\\", "", "--", "./--%", "#x"),
    *("$x", "$(echo x)", "`n", "@x", "%PATH%", "~", "*", "[a]", "{a,b}", "a;b", "a&b|c", "<x>"),
    *("1kb", "0x10", "1.10", "007", ".5kb", "2027-06-30", "a!b", "-x.y", "--key=-x", "-I"),
    *("a\nb", "a\u202eb", "\u6a21\u578b", "##[x]", "##[\U0001f600", "a\U000e0001b"),
]


@pytest.mark.parametrize("program", ["sh", "pwsh"])
def test_a_real_shell_passes_each_word_on_unchanged(program):
    if not shutil.which(program) or (program == "sh" and os.name == "nt"):
        pytest.skip(f"needs {program}")
    write("echo.py", "import json, sys; print(json.dumps(sys.argv[1:]))")
    line = shell_line([sys.executable, "echo.py", *AWKWARD_WORDS], windows=program == "pwsh")
    options = ["-NoProfile", "-Command"] if program == "pwsh" else ["-c"]
    outcome = run(program, *options, line, env={"POWERSHELL_TELEMETRY_OPTOUT": "1"})
    assert json.loads(outcome.out) == AWKWARD_WORDS


@pytest.mark.parametrize("windows", [False, True])
def test_ordinary_words_have_one_spelling_on_every_system(windows):
    words = ["picklegate", "allow", "a.Net", "--path", "runs/**", "it's (1).pt", "\u6a21\u578b"]
    expected = 'picklegate allow a.Net --path "runs/**" "it\'s (1).pt" "\u6a21\u578b"'
    assert shell_line(words, windows=windows) == expected


def test_other_words_are_spelled_for_powershell_and_stay_text_for_cmd():
    words = ["C:/Program Files/picklegate.exe", "trust", '$x" & y.pt', "a\n\U0001f600"]
    assert shell_line(words, windows=True) == (
        'C:/"Program Files/picklegate.exe" trust "$([char]36)x$([char]34) $([char]38) y.pt"'
        ' "a$([char]10)$([char]::ConvertFromUtf32(128512))"'
    )
