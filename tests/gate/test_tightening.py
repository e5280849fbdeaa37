"""A stricter policy never clears a failure, and no repository clears a base policy's."""

import hashlib
import json
import os
import random
from pathlib import Path

import pytest

from picklegate.core.policy import catalog
from tests.support import (
    BAD,
    GOOD,
    ROOT,
    bare,
    call,
    check,
    commit,
    git,
    naming,
    pickled,
    picklegate,
    policy,
    posix_only,
    ref,
    sample,
    stage,
    text,
    write,
    zipped,
)

BASE = ("--base-policy", "../org.yaml")
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n".encode()
ONLY_A_LIBRARY = zipped({"m/archive_format": "pt2", "m/data/aotinductor/model.so": b"\x7fELF"})
CROWDED = (ROOT / "tests/data/cases/no-pickle-crowded.pt").read_bytes()
CONTENTS = {
    "good.pkl": GOOD,
    "bad.pkl": BAD,
    "own.pkl": naming("pkg.Net", "collections.OrderedDict"),
    "cut.pkl": naming("pkg.Net")[:-3],
    "computed.pkl": pickled(call("builtins.str", text("pkg")), text("Net"), b"\x93"),
    "misused.pkl": pickled(call("collections.UserList")),
    "library.pt2": ONLY_A_LIBRARY,
    "crowded.pt": CROWDED,
    "deep.zip": zipped({"a": zipped({"b": zipped({"c": naming("pkg.Net")})})}),
    "deep-text.zip": zipped({"a": zipped({"b": zipped({"c": "text"})})}),
    "plain.pt": sample("torch/state_dict.pt"),
    "namespace.pt": sample("torch/checkpoint_namespace.pth.tar"),
    "cut.pt": sample("torch/state_dict.pt")[:300],
    "layer.pkl": naming("torch.nn.modules.linear.Linear"),
    "layer-called.pkl": pickled(call("torch.nn.modules.linear.Linear", b"K\x01")),
    "frame-stored.pkl": pickled(ref("pandas.core.internals.blocks.new_block")),
    "pointer.pt": POINTER,
    "pointer.png": POINTER,
    "notes.txt": b"text",
}
FILES = {f"{folder}/{name}": data for folder in "ab" for name, data in CONTENTS.items()}
PATTERNS = ["**", "a/", "b/**", "*.pkl", "*.zip", "a/*.pt*"]
GRAVE = ("bad.pkl", "cut.pkl", "computed.pkl", ".pt2", "crowded.pt", "pointer.pt")
NAMES = ["pkg.Net", "pkg.*", "os.system", "os.*", "collections.*", "torch.*", "pandas.*"]
PRESETS = ["torch-modules", "pandas", "lightning", "python", "torch"]


def entries(rng):
    forms = [{}, {"paths": [rng.choice(PATTERNS)], "reason": "reviewed"}]
    return [{"global": name, **rng.choice(forms)} for name in rng.sample(NAMES, rng.randint(1, 3))]


def some_of(rng, makers):
    return {key: make() for key, make in makers.items() if rng.random() < 0.5}


def restrictions(rng):
    makers = {
        "deny": lambda: entries(rng),
        "no-pickle": lambda: rng.sample(PATTERNS, 1),
        "weights-only": lambda: rng.sample(PATTERNS, 1),
    }
    return some_of(rng, makers)


def any_policy(rng):
    def trusts():
        paths = rng.sample(sorted(FILES), 8)
        return [{"path": path, "sha256": hashlib.sha256(FILES[path]).hexdigest()} for path in paths]

    makers = {
        "allow": lambda: entries(rng),
        "exclude": lambda: rng.sample(PATTERNS, 1),
        "trust": trusts,
        "limits": lambda: {"depth": rng.choice([1, 2])},
        "defaults": lambda: False,
        "presets": lambda: rng.sample(PRESETS, 2),
    }
    return restrictions(rng) | some_of(rng, makers)


def failing(own, base=None):
    policy(json.dumps(own))
    write("../org.yaml", json.dumps(base))
    return set(check(*(BASE if base is not None else ()), "a", "b").failed)


@pytest.mark.parametrize("seed", range(24))
def test_policies_only_tighten(seed):
    rng = random.Random(seed)
    for path, data in FILES.items():
        write(path, data)
    own, more = any_policy(rng), restrictions(rng)
    base = restrictions(rng) | {"strict": rng.random() < 0.3, "defaults": rng.random() < 0.7}
    stricter = own | {key: [*own.get(key, []), *items] for key, items in more.items()}
    before, with_base = failing(own), failing(own, base)
    assert before <= failing(stricter)
    assert before <= failing(own | {"presets": own.get("presets", [])[1:]})
    assert before <= failing(own | {"defaults": False})
    assert before <= with_base <= failing(stricter, base)
    # With everything excluded, only the base policy's own findings are left.
    by_base = failing({"exclude": ["**"]}, base)
    assert by_base <= with_base
    stricter_base = base | {key: [*base.get(key, []), *items] for key, items in more.items()}
    assert by_base <= failing({"exclude": ["**"]}, stricter_base)
    for path in FILES:
        if base.get("no-pickle") == ["**"] and path.endswith(".pkl"):
            assert path in by_base
        if base.get("weights-only") == ["**"] and path.endswith(("namespace.pt", "pointer.pt")):
            assert path in by_base
        if base["strict"] and path.endswith(GRAVE):
            assert path in by_base


@pytest.mark.parametrize("seed", range(10))
def test_a_change_of_policy_that_fails_a_file_is_caught_when_it_is_staged(repo, seed):
    rng = random.Random(seed)
    old, other = any_policy(rng), any_policy(rng)
    write("../org.yaml", json.dumps({"defaults": rng.random() < 0.5, "limits": {"depth": 9}}))
    commit({**FILES, ".picklegate.yaml": json.dumps(old)})
    before = set(check("--all", *BASE).failed)
    for key in sorted({*old, *other, "presets"}):
        new = {name: value for name, value in old.items() if name != key}
        if key in other:
            new[key] = other[key]
        stage({".picklegate.yaml": json.dumps(new)})
        staged = check("--staged", *BASE)
        if len(staged.files) < len(FILES):
            assert set(check("--all", *BASE).failed) <= before.union(staged.failed), key


@pytest.mark.parametrize("preset", ["torch-modules", "pandas", "lightning", "sklearn"])
def test_turning_on_a_preset_fails_nothing_that_entries_allowed(preset):
    # So adding a preset needs no recheck, and removing one clears no failure.
    names = random.Random(0).sample(sorted(catalog.preset(preset).globals), 25)
    for name in names:
        uses = [ref(name), bare(name), call(name, b"K\x01"), call(name, ref("builtins.list"))]
        for number, use in enumerate([*uses, bare(name) + b"}b"]):
            write(f"a/{name}-{number}.pkl", pickled(use))
    write("b/good.pkl", GOOD)
    failures = failing({"allow": names})
    assert failures and failing({"allow": names, "presets": [preset]}) <= failures


@pytest.mark.parametrize(
    ("old", "new", "base", "rechecks"),
    [
        ("presets: [sklearn]", "version: 1", "", True),
        ("presets: [sklearn]", "version: 1", "presets: [sklearn]", False),
        ("version: 1", "presets: [sklearn]", "", False),
        ("defaults: true", "version: 1", "defaults: false", True),
        ("version: 1", "limits: {depth: 9}", "limits: {depth: 12}", True),
    ],
)
def test_which_changes_of_presets_and_limits_recheck(repo, old, new, base, rechecks):
    commit({"m.pkl": GOOD, ".picklegate.yaml": old})
    stage({".picklegate.yaml": new})
    write("../org.yaml", base)
    assert ("m.pkl" in check("--staged", *BASE).files) == rechecks


@pytest.mark.parametrize(
    ("data", "rules"),
    [(ONLY_A_LIBRARY, {"embedded-code"}), (CROWDED, {"embedded-code", "pickle-forbidden"})],
    ids=["library", "crowded"],
)
def test_no_pickle_clears_nothing(data, rules):
    write("m.pt2", data)
    policy("no-pickle: ['**']")
    assert {rule for rule, _ in check("m.pt2").verdicts} == rules


@pytest.mark.parametrize("exemption", ["exclude", "trust"])
def test_a_base_no_pickle_sees_what_a_checkout_makes_of_an_exempt_file(repo, exemption):
    recorded = BAD.decode("latin-1").encode()
    stage({"release/m.txt": recorded})
    trust = [{"path": "m.txt", "sha256": hashlib.sha256(recorded).hexdigest()}]
    own = json.dumps({exemption: trust if exemption == "trust" else ["release/"]})
    stage({".picklegate.yaml": own, ".gitattributes": "*.txt working-tree-encoding=ISO-8859-1"})
    write("../org.yaml", "no-pickle: [release/]")
    assert check("--staged").code == 0
    assert check("--staged", *BASE).verdicts == {("pickle-forbidden", None)}


@posix_only
@pytest.mark.parametrize(
    "links",
    [
        {"release/m.pkl": "../legacy/m.pkl"},
        {"release": "legacy"},
        {"release/m.pkl": "../latest/../legacy/m.pkl", "latest": "legacy", "loop": "."},
    ],
    ids=["file", "folder", "chain"],
)
def test_a_base_no_pickle_sees_through_links(repo, links):
    write("../org.yaml", "no-pickle: ['/release/**']")
    commit({".picklegate.yaml": "exclude: [legacy/, release/]", "legacy/m.pkl": "text"})
    for link, target in links.items():
        Path(link).parent.mkdir(exist_ok=True)
        os.symlink(target, link)
    git("add", "-A")
    assert check("--staged", *BASE).code == 0
    commit()
    stage({"legacy/m.pkl": GOOD})  # the link itself no longer changes
    for scope in ("--staged", "--all"):
        assert check(scope, *BASE).failed == ["release/m.pkl"]
        assert check(scope).code == 0


@posix_only
def test_each_link_to_one_folder_gives_a_path_of_its_own(repo):
    stage({"weights/m.pkl": GOOD, "view/notes.txt": "text"})
    os.symlink("view", "release")
    for name in "abc":
        os.symlink("../weights", f"view/{name}")
    git("add", "-A")
    write("../org.yaml", "no-pickle: [/release/]")
    assert sorted(check("--staged", *BASE).failed) == [f"release/{name}/m.pkl" for name in "abc"]


@posix_only
def test_links_that_multiply_without_end_are_refused(repo):
    stage({f"24/{number}.txt": "text" for number in range(500)})
    for level in range(24):
        os.mkdir(str(level))
        for name in "ab":
            os.symlink(f"../{level + 1}", f"{level}/{name}")
    git("add", "-A")
    write("../org.yaml", "no-pickle: [/release/]")
    outcome = picklegate("check", "--staged", *BASE)
    assert outcome.code == 2 and "links inside linked folders" in outcome.err


@posix_only
def test_a_link_leads_to_what_a_checkout_makes_of_a_file(repo):
    os.symlink("m.txt", "release")
    git("add", "-A")
    commit({".picklegate.yaml": "exclude: [m.txt]", "m.txt": BAD.decode("latin-1").encode()})
    write("../org.yaml", "no-pickle: [/release]")
    stage({".gitattributes": "*.txt working-tree-encoding=ISO-8859-1"})
    assert check("--staged", *BASE).failed == ["release"]


def test_a_format_that_is_not_read_may_still_become_a_pickle_on_checkout(repo):
    recorded = BAD.decode("latin-1").encode().ljust(511) + "\x89HDF\r\n".encode()
    stage({"m.txt": recorded})
    assert check("--staged").json["summary"]["not_read"] == 1
    stage({".gitattributes": "*.txt working-tree-encoding=ISO-8859-1"})
    assert check("--staged").failed == ["m.txt"]


@pytest.mark.parametrize(
    ("denied", "module", "name", "fails"),
    [
        ("pkg.touch", "pkg", "touch.__call__", True),
        ("pkg.touch", "other", "pkg.touch", True),
        ("pkg.touch", "pkg", "touching", False),
        ("pkg.Net", "pkg.v2", "Net", False),
        ("os.*", "posix", "system", True),
        ("os.system", "nt", "system", True),
        ("posix.system", "os", "system", True),
        ("os.*", "glob", "os.system", True),
        ("pickle.*", "_pickle", "loads", True),
        ("builtins.open", "_io", "open", True),
        ("torch.load", "torch.serialization", "load", True),
        ("codecs.*", "_codecs", "encode", False),
    ],
)
def test_deny_covers_a_name_however_it_is_pickled(denied, module, name, fails):
    write("m.pkl", pickled(ref(module, name)))
    write("../org.yaml", f"deny: ['{denied}']")
    policy("exclude: [m.pkl]")
    assert check(*BASE, "m.pkl").verdicts == ({("denied", f"{module}.{name}")} if fails else set())


def test_strict_stops_a_repository_from_admitting_danger_but_not_its_own_classes():
    write("bad.pkl", BAD)
    write("own.pkl", naming("pkg.Net"))
    write("release/photo.png", POINTER)
    write("photo.png", POINTER)
    policy("allow: [pkg.Net, {global: os.system, paths: [bad.pkl], reason: ours}]")
    write("../org.yaml", "no-pickle: [release/]")
    assert check(*BASE, ".").code == 0
    write("../org.yaml", "no-pickle: [release/]\nstrict: true")
    assert check(*BASE, ".").failed == ["bad.pkl", "release/photo.png"]
    write("../org.yaml", "strict: true\nallow: [{global: os.system, paths: ['*'], reason: ours}]")
    assert check(*BASE, ".").code == 0


@posix_only
def test_a_path_that_goes_up_from_a_link_is_the_one_that_a_loader_opens():
    write("m.pkl", GOOD)
    write("runs/m.pkl", BAD)
    os.mkdir("runs/7")
    os.symlink("runs/7", "latest")
    assert check("latest/../m.pkl").failed == ["runs/m.pkl"]
    assert check("latest/..").failed == ["runs/m.pkl"]


def test_many_findings_of_one_rule_crowd_out_no_other():
    code = {f"a/m{number}.py": "" for number in range(30)}
    write("m.pt", zipped({"a/.data/extern_modules": "", **code, "a/z": b"\x1f\x8b\x08junk"}))
    write("../org.yaml", "no-pickle: ['**']")
    policy("exclude: [m.pt]")
    assert check(*BASE, "m.pt").verdicts == {("unreadable", None)}
