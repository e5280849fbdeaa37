import random

import pytest
from pathspec import GitIgnoreSpec

from picklegate.core.policy import paths

SEGMENTS = ["a", "b", "ab", "*", "**", "a*", "*b", "?", "[ab]", "[!a]b", "[^b]", "a*b", "[*]"]
PARTS = ["a", "b", "ab", "bb", "axb", "*"]


def random_pattern(rng):
    body = "/".join(rng.choices(SEGMENTS, k=rng.randint(1, 4)))
    return rng.choice(["", "", "!"]) + rng.choice(["", "/"]) + body + rng.choice(["", "", "/"])


@pytest.mark.parametrize("seed", range(5))
def test_patterns_mean_what_they_do_in_pathspec(seed):
    rng = random.Random(seed)
    for _ in range(400):
        listed = tuple(random_pattern(rng) for _ in range(rng.choice([1, 1, 2, 3, 12])))
        # In pathspec's expressions a negated range matches `/` too, which git's does not.
        spec = GitIgnoreSpec.from_lines(
            [each.replace("[!a]", "[bx*]").replace("[^b]", "[ax*]") for each in listed]
        )
        for _ in range(10):
            path = "/".join(rng.choices(PARTS, k=rng.randint(1, 4)))
            assert paths.permits(listed, path) == spec.match_file(path), (listed, path)


@pytest.mark.parametrize(
    ("pattern", "path"), [("*a" * 40 + "*b", "a" * 250), ("**/a/" * 40 + "b", "a/" * 200 + "c")]
)
def test_a_pattern_that_would_backtrack_for_years_is_answered(pattern, path):
    assert not paths.permits((pattern,), path)
    assert paths.permits((pattern,), path[:-1] + "b")


def test_a_look_up_tries_only_the_patterns_that_could_match():
    shortlist = paths.Shortlist([[f"runs/exp{n}_*/checkpoint-*/model.pt"] for n in range(1000)])
    assert list(shortlist.at("runs/exp417_a/checkpoint-2/model.pt")) == [417]


def test_a_pattern_for_the_file_beats_one_for_its_folder_and_then_the_last_wins():
    listed = ("runs/", "!*.json", "runs/best/*.json")
    assert paths.permits(listed, "runs/a/model.pt")
    assert not paths.permits(listed, "runs/a/config.json")
    assert paths.permits(listed, "runs/best/config.json")
    assert not paths.permits(("!*.json", "runs/"), "runs/config.json")


@pytest.mark.parametrize(
    ("pattern", "folder", "expected"),
    [
        ("release/*.pkl", "release", True),
        ("runs/*/best/model.pt", "runs/a", True),
        ("**/best/model.pt", "runs/best", True),
        ("release/*.pkl", "other", False),
        ("!release/*.pkl", "release", False),
        ("*.pkl", "release", False),
    ],
)
def test_a_pattern_leads_through_the_folders_that_it_names(pattern, folder, expected):
    assert paths.leads_through((pattern,), folder) == expected


@pytest.mark.parametrize("count", range(1, 12))
def test_each_pattern_counts_in_a_list_of_any_length(count):
    listed = tuple(f"run{number}/" for number in range(count))
    assert all(paths.permits(listed, f"run{number}/model.pt") for number in range(count))


OTHER_SPELLINGS = [
    ("release/", "Release/model.pt"),
    ("/Release/*.PT", "release/model.pt"),
    ("[A-M]*.pt", "a/model.pt"),
    ("caf\u00e9/", "cafe\u0301/model.pt"),
    ("cafe\u0301/", "CAF\u00c9/model.pt"),
    ("caf?/", "cafe\u0301/model.pt"),
]


@pytest.mark.parametrize("crowd", [(), tuple(f"other{number}/" for number in range(50))])
@pytest.mark.parametrize(("pattern", "path"), OTHER_SPELLINGS)
def test_another_spelling_counts_only_against_a_file(pattern, path, crowd):
    assert paths.restricts((*crowd, pattern), path)
    assert not paths.permits((*crowd, pattern), path)
    assert paths.restricts((*crowd, "/*/", "!" + pattern), path)
    assert not paths.permits((*crowd, "/*/", "!" + pattern), path)


def test_ignoring_case_loses_no_exact_match():
    assert paths.restricts(("[!a-z]*.pt",), "Model.pt")
    assert paths.restricts(("stra?e/",), "stra\u00dfe/model.pt")


def test_a_restriction_leads_through_a_folder_in_any_case():
    assert paths.leads_through(("release/*.pkl",), "Release")


def test_a_name_that_an_ascii_locale_escaped_is_the_same_name():
    assert paths.permits(("caf\u00e9/",), "caf\udcc3\udca9/model.pt")
