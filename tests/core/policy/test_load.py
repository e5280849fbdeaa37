import json
import random
import subprocess
import sys

import jsonschema
import pytest
import yaml

from picklegate.core.errors import UserError
from picklegate.core.policy import catalog, load, syntax
from picklegate.core.records import Limits
from tests.support import ROOT, check, naming, picklegate, policy, write

FULL = (ROOT / "tests/data/released/1/picklegate.yaml").read_text(encoding="utf-8")
SCHEMA = json.loads((ROOT / "docs/policy.schema.json").read_text())


def meaning(data):
    loaded = load.load(data.encode() if isinstance(data, str) else data, "p")
    entries = [[item[:4] for item in each] for each in (loaded.allow, loaded.deny, loaded.trust)]
    return loaded._replace(text=None, allow=(), deny=(), trust=()), entries


def test_a_version_1_policy_opens_whole():
    loaded = load.parse(FULL, "p")
    assert (loaded.presets, loaded.defaults, loaded.limits) == (
        ("huggingface",),
        True,
        {"depth": 9},
    )
    assert (loaded.no_pickle, loaded.exclude) == (("release/**",), ("tests/fixtures/**",))
    assert [entry.name for entry in loaded.allow + loaded.deny] == [
        "mymodels.layers.*",
        "training.arguments.CustomTrainingArguments",
        "argparse.Namespace",
    ]
    assert loaded.allow[1][1:3] == (("données/**/training_args.bin",), "Écrit par nous.")
    assert str(loaded.allow[1].expires) == "2099-06-30"
    assert loaded.trust[0][:3] == ("legacy/agent.zip", "01" * 32, "Reviewed.")


@pytest.mark.parametrize(
    "data",
    [
        FULL.encode("utf-8-sig"),
        FULL.replace("\n", "\r\n").encode("utf-16"),
        FULL.encode("utf-16-be"),
        ("\ufeff" + FULL).encode("utf-16-be"),
        FULL.encode("utf-32"),
        FULL.replace("\n", "\r"),
        "---\n" + FULL.rstrip(),
        FULL.replace("[huggingface]", "huggingface").replace('["release/**"]', "release/**"),
        FULL.replace("2099-06-30", '"2099-06-30"'),
        FULL.replace("version: 1", "version: '1'"),
    ],
    ids=range(10),
)
def test_a_policy_as_people_save_it(data):
    assert meaning(data) == meaning(FULL)


@pytest.mark.parametrize("content", ["", "# nothing yet\n", "---\n", "allow:\npresets:\nlimits:\n"])
def test_empty_means_the_defaults(content):
    assert meaning(content) == meaning("version: 1")


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("release/", ("release/",)),
        ('[./release, "!release/old.pt"]', ("/release", "!release/old.pt")),
        ("false", ()),
        ("", ()),
        ('"true"', ("true",)),
        ('"a, b.pt"', ("a, b.pt",)),
        ("my models/", ("my models/",)),
        ("\n  - runs/lr=1,bs=2/", ("runs/lr=1,bs=2/",)),
    ],
)
@pytest.mark.parametrize("key", ["no-pickle", "weights-only", "exclude"])
def test_a_list_of_paths(key, value, expected):
    assert getattr(load.parse(f"{key}: {value}", "p"), key.replace("-", "_")) == expected


@pytest.mark.parametrize(
    "value",
    [
        "true",
        "Yes",
        "a.pkl, b.pkl",
        "a.pkl,b.pkl",
        "\n      -a.pkl",
        "\n      a.pkl\n      b.pkl",
        ">\n      a.pkl\n      b.pkl",
        "\n      - a.pkl, b.pkl",
        "\n      - a.pkl\n        - b.pkl",
    ],
)
@pytest.mark.parametrize(
    "key", ["no-pickle", "weights-only", "exclude", "deny:\n  - global: a.B\n    paths"]
)
def test_a_slip_in_a_list_of_paths_is_an_error(key, value):
    with pytest.raises(UserError, match=r"(?s)takes a list of paths|would be one path"):
        load.parse(f"{key}: {value}\n", "p")


def test_paths_that_are_switched_off_do_not_mean_everywhere():
    with pytest.raises(UserError, match="`paths` is empty"):
        load.parse("allow: [{global: a.B, paths: no}]", "p")


def outline(node):
    """All that the loader and the editor ask of a node."""
    marks = [(mark.index, mark.line, mark.column) for mark in (node.start_mark, node.end_mark)]
    value = node.value
    if node.id == "mapping":
        value = [outline(part) for pair in value for part in pair]
    elif node.id == "sequence":
        value = [outline(item) for item in value]
    return node.id, marks, value, syntax.is_empty(node), node.tag.startswith("!")


def test_the_parts_of_pyyaml_compose_as_the_whole_does():
    chance = random.Random(0)
    pieces = [*"\n\r\t\0\x1b\x7f\x85\x9f\xa0\u2028\ufeff\uffff !&*~'\"[{:,#|>-", "\r\n", " null\n"]
    composed = 0
    for _ in range(400):
        index = chance.randrange(len(FULL))
        text = FULL[:index] + chance.choice(pieces) + FULL[index + chance.randrange(9) :]
        try:
            expected = outline(yaml.compose(text, yaml.SafeLoader))
        except yaml.YAMLError:
            with pytest.raises(UserError):
                syntax.compose(text, "p")
        else:
            assert outline(syntax.compose(text, "p")) == expected
            composed += 1
    assert composed > 100


def test_loading_a_policy_imports_nothing_costly():
    program = (
        "import sys; from picklegate.core.policy.load import load;"
        "load(b'presets: [sklearn]\\nno-pickle: [release/]', 'p'); print(*sys.modules)"
    )
    imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"yaml", "json", "datetime"}.intersection(imported)


def test_a_dot_slash_path_and_the_yml_name_work(repo):
    write(".picklegate.yml", "allow: [{global: a.B, paths: ./runs/m.pkl}]")
    write("runs/m.pkl", naming("a.B"))
    assert check("runs\\m.pkl").files["runs/m.pkl"]["status"] == "pass"
    policy("")
    assert "both .picklegate.yaml and .picklegate.yml" in picklegate("check", ".").err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("alow: []", "p:1: `alow` is not a key of the policy; did you mean `allow`?"),
        ("Allow: []", "lower case, so write `allow`"),
        ("no_pickle: []", "did you mean `no-pickle`?"),
        ("presets: [hugging-face]", "did you mean `huggingface`?"),
        ("allow: []\ndeny: []\nallow: []", "p:3: duplicate key `allow`; merge it into line 1"),
        ("allow:\n- global: a.B\n  global: c.D", "p:3: duplicate key `global`"),
        ("allow:\n\t- a.B", "p:2: not valid YAML"),
        ("allow:\n\t- a.B", "tabs"),
        ("allow: ['*']", "bare `*`"),
        ("allow: [a.*.B]", "is no global"),
        ("allow: [Net]", "is no global"),
        ("allow:\n-\n", "empty"),
        ("allow: [{paths: [a]}]", "needs `global`"),
        ("allow: [{global: a.B, paths: []}]", "`paths` is empty"),
        ("allow: [{global: a.B, expires: 01/02/2030}]", "year-month-day"),
        ("allow: [{global: a.B, expires: 2030-02-30}]", "not a date"),
        ("exclude: [runs\\old]", "backslash"),
        ('exclude: ["runs\\data"]', "backslash"),
        ('exclude: ["runs\\new"]', "backslash"),
        ("exclude:\n- *.pt", "needs quotes"),
        ("exclude:\n- !keep x", "needs quotes"),
        ("exclude: ['a[']", "not closed"),
        ("exclude: [../a]", "outside the repository"),
        ("no-pickle: ['C:/release']", "outside the repository"),
        ("no-pickle: ['~/release']", "outside the repository"),
        ("no-pickle: [.]", "matches nothing"),
        ("no-pickle: ['#release']", "matches nothing"),
        ('no-pickle: ["a\\tb"]', "control character"),
        ("no-pickle: [\u201crelease/\u201d]", "typographic quotes"),
        ("no-pickle: ['run[9-0]']", "malformed `[...]` range"),
        ("no-pickle: [[release/]]", "one value is due"),
        ("limits: {depth: 65}", "64 at most"),
        ("trust: [{path: a, sha256: abc}]", "64 hex digits"),
        ("weights_only: [a]", "did you mean `weights-only`?"),
        ("weights-only: true", 'write ["**"] for every file'),
        ("weights-only: Yes", 'write ["**"] for every file'),
        ("weights-only: a/*.pt, b/*.pt", "would be one path"),
        ("weights-only:\n  -release/", "p:2: `-release/` would be one path"),
        ("weights-only: |\n  a/\n  b/", "give each path its own `- ` line"),
        ("limits: {depth: 0}", "above zero"),
        ("limits: {size: 1}", "choose from depth, members, bytes"),
        ("version: 2", "upgrade picklegate"),
        ("defaults: maybe", "neither"),
        ("- a.B", "`key: value` pairs"),
        ("a: 1\n---\nb: 2", "one YAML document"),
        ("[" * 5000, "nested too deeply"),
        ("# café".encode("cp1252"), "save it as UTF-8"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_wrong_policy_says_where_and_why(content, message):
    with pytest.raises(UserError) as caught:
        meaning(content)
    assert message in "\n".join(caught.value.args)


def test_all_errors_come_at_once_with_exit_2():
    policy("alow: []\npresets: [sklern]\nversion: 3\n")
    outcome = picklegate("check", ".")
    assert (outcome.code, outcome.out) == (2, "")
    assert [line.split(":")[3] for line in outcome.err.splitlines()] == ["1", "2", "3"]


def test_the_schema_keeps_in_step_with_the_loader():
    definitions = SCHEMA["definitions"]
    assert tuple(SCHEMA["properties"]) == load.KEYS
    assert tuple(definitions["entry"]["anyOf"][1]["properties"]) == load.ENTRY_KEYS
    assert tuple(definitions["trust"]["properties"]) == load.TRUST_KEYS
    assert tuple(SCHEMA["properties"]["limits"]["properties"]) == Limits._fields
    assert sorted(definitions["preset"]["enum"]) == catalog.names()
    for good in (FULL, "", "presets: sklearn\nallow:\nexclude: a"):
        jsonschema.validate(json.loads(json.dumps(yaml.safe_load(good), default=str)), SCHEMA)
    for bad in ("alow: []", "allow: ['*']", "trust: [{path: a}]", "limits: {depth: 65}"):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(yaml.safe_load(bad), SCHEMA)
        with pytest.raises(UserError):
            meaning(bad)


def test_values_at_the_edge_of_what_is_allowed_are_taken():
    loaded = load.parse("limits: {depth: 64}\nexclude: ['run[0-9]', 'run[1-1]']", "p")
    assert (loaded.limits, loaded.exclude) == ({"depth": 64}, ("run[0-9]", "run[1-1]"))


@pytest.mark.parametrize("nothing", ["null", "~"])
def test_null_is_no_reason(nothing):
    (entry,) = load.parse(f"allow: [{{global: a.B, reason: {nothing}}}]", "p").allow
    assert entry.reason is None
