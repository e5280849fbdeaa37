import pytest

from picklegate.core.exemption import Stance, Treatment, treat

# Each letter is something that a policy says of the file: it Excludes or Trusts it, Forbids
# pickles there, or Restricts names.
TABLE = [
    ("", "", Treatment("nothing", "names")),
    ("", "F", Treatment("nothing", "no-pickle")),
    ("", "E", Treatment("nothing", "nothing", "excluded")),
    ("", "T", Treatment("nothing", "nothing", "trusted")),
    ("", "ETF", Treatment("nothing", "nothing", "excluded")),
    ("", "TF", Treatment("nothing", "nothing", "trusted")),
    ("R", "", Treatment("names", "names")),
    ("R", "F", Treatment("names", "no-pickle")),
    ("R", "E", Treatment("names", "nothing", "excluded")),
    ("R", "T", Treatment("names", "nothing", "trusted")),
    ("F", "", Treatment("no-pickle", "names")),
    ("FR", "E", Treatment("no-pickle", "nothing", "excluded")),
    ("F", "T", Treatment("no-pickle", "nothing", "trusted")),
    ("EFR", "F", Treatment("nothing", "nothing", "excluded", True)),
    ("TFR", "F", Treatment("nothing", "nothing", "trusted", True)),
    ("T", "E", Treatment("nothing", "nothing", "trusted", True)),
]


@pytest.mark.parametrize(("base", "own", "expected"), TABLE)
def test_what_the_two_policies_mean_for_a_file(base, own, expected):
    stances = (Stance(*(letter in said for letter in "ETFR")) for said in (base, own))
    assert treat(*stances) == expected
    assert expected.is_read == (expected[:2] != ("nothing", "nothing"))
