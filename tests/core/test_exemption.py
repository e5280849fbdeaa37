import pytest

from picklegate.core.exemption import Treatment, stance, treat
from picklegate.core.policy.load import parse

# Each letter is something that a policy says of the file. T, for trust, needs the file's hash.
SETTINGS = {
    "E": "exclude: [m.pt]",
    "F": "no-pickle: [m.pt]",
    "W": "weights-only: [m.pt]",
    "D": "deny: [pkg.Net]",
    "S": "strict: true",
    "T": "",
}
TABLE = [
    ("", "", Treatment("nothing", "names")),
    ("", "F", Treatment("nothing", "no-pickle")),
    ("", "W", Treatment("nothing", "weights-only")),
    ("", "WF", Treatment("nothing", "no-pickle")),
    ("", "E", Treatment("nothing", "nothing", "excluded")),
    ("", "T", Treatment("nothing", "nothing", "trusted")),
    ("", "ETF", Treatment("nothing", "nothing", "excluded")),
    ("", "TF", Treatment("nothing", "nothing", "trusted")),
    ("", "EW", Treatment("nothing", "nothing", "excluded")),
    ("", "TW", Treatment("nothing", "nothing", "trusted")),
    ("D", "", Treatment("names", "names")),
    ("S", "F", Treatment("names", "no-pickle")),
    ("D", "E", Treatment("names", "nothing", "excluded")),
    ("S", "T", Treatment("names", "nothing", "trusted")),
    ("F", "", Treatment("no-pickle", "names")),
    ("F", "W", Treatment("no-pickle", "weights-only")),
    ("FD", "E", Treatment("no-pickle", "nothing", "excluded")),
    ("F", "T", Treatment("no-pickle", "nothing", "trusted")),
    ("W", "", Treatment("weights-only", "names")),
    ("WD", "E", Treatment("weights-only", "nothing", "excluded")),
    ("W", "T", Treatment("weights-only", "nothing", "trusted")),
    ("EFD", "F", Treatment("nothing", "nothing", "excluded", exempted_by_base=True)),
    ("TFD", "F", Treatment("nothing", "nothing", "trusted", exempted_by_base=True)),
    ("TW", "W", Treatment("nothing", "nothing", "trusted", exempted_by_base=True)),
    ("T", "E", Treatment("nothing", "nothing", "trusted", exempted_by_base=True)),
]


def stance_of(letters, is_base):
    policy = parse("\n".join(SETTINGS[letter] for letter in letters), "policy.yaml")
    return stance(policy, "m.pt", is_base=is_base, trusts="T" in letters)


@pytest.mark.parametrize(("base", "own", "expected"), TABLE)
def test_what_the_two_policies_mean_for_a_file(base, own, expected):
    assert treat(stance_of(base, is_base=True), stance_of(own, is_base=False)) == expected
    assert expected.is_read == ((expected.base, expected.own) != ("nothing", "nothing"))
