import pytest

from picklegate.core.policy.load import parse
from picklegate.core.policy.model import Demands, Policies

# Each letter is something that a policy says of the file. T, for trust, needs the file's hash.
SETTINGS = {
    "E": "exclude: [m.pt]",
    "F": "no-pickle: [m.pt]",
    "W": "weights-only: [m.pt]",
    "D": "deny: [pkg.Net]",
    "S": "strict: true",
    "T": f"trust: [{{path: m.pt, sha256: {'a' * 64}}}]",
}
LETTERS = {"N": "names", "F": "no-pickle", "W": "weights-only"}


def asks(of_base, of_own, *exemption, **by_whom):
    base, own = (frozenset(map(LETTERS.get, letters)) for letters in (of_base, of_own))
    return Demands(base, own, *exemption, **by_whom)


TABLE = [
    ("", "", asks("", "N")),
    ("", "F", asks("", "NF")),
    ("", "W", asks("", "NW")),
    ("", "WF", asks("", "NWF")),
    ("", "E", asks("", "", "excluded")),
    ("", "T", asks("", "", "trusted")),
    ("", "ETF", asks("", "", "excluded")),
    ("", "TF", asks("", "", "trusted")),
    ("", "EW", asks("", "", "excluded")),
    ("", "TW", asks("", "", "trusted")),
    ("D", "", asks("N", "N")),
    ("S", "F", asks("N", "NF")),
    ("D", "E", asks("N", "", "excluded")),
    ("S", "T", asks("N", "", "trusted")),
    ("F", "", asks("F", "N")),
    ("F", "W", asks("F", "NW")),
    ("FD", "E", asks("FN", "", "excluded")),
    ("F", "T", asks("F", "", "trusted")),
    ("W", "", asks("W", "N")),
    ("WD", "E", asks("WN", "", "excluded")),
    ("W", "T", asks("W", "", "trusted")),
    ("EFD", "F", asks("", "", "excluded", exempted_by_base=True)),
    ("TFD", "F", asks("", "", "trusted", exempted_by_base=True)),
    ("TW", "W", asks("", "", "trusted", exempted_by_base=True)),
    ("T", "E", asks("", "", "trusted", exempted_by_base=True)),
]


def policy_of(letters, source):
    return parse("\n".join(SETTINGS[letter] for letter in letters), source)


@pytest.mark.parametrize(("base", "own", "expected"), TABLE)
def test_what_the_two_policies_mean_for_a_file(base, own, expected):
    policies = Policies(policy_of(own, "own.yaml"), policy_of(base, "base.yaml"))
    trust = next(iter(policies.trusts_for("m.pt")), None)
    assert policies.demands("m.pt", trust) == expected
