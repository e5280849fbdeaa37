import hashlib
from datetime import date, timedelta

import pytest

from tests.support import (
    BAD,
    GOOD,
    bare,
    binary,
    call,
    check,
    naming,
    pickled,
    policy,
    ref,
    text,
    write,
    zipped,
)

GETATTR = "builtins.getattr"
LOAD = "torch.storage._load_from_bytes"
STATE = "accelerate.state.PartialState"
ENUM = "transformers.trainer_utils.SchedulerType"


def verdicts(data, rules="", path="runs/a/model.pkl"):
    policy(rules)
    write(path, data)
    return check(path).verdicts


def rules_of(*arguments):
    return {rule for rule, _ in verdicts(*arguments)}


@pytest.mark.parametrize(
    ("module", "name", "entry", "rule"),
    [
        ("pkg", "Net", "pkg.Net", None),
        ("pkg.sub", "Net", "pkg.*", None),
        ("pkgx", "Net", "pkg.*", "not-allowed"),
        ("pkg", "Outer.Inner", "pkg.*", "not-allowed"),
        ("pkg", "Outer.Inner", "pkg.Outer.Inner", None),
        ("pkg", "os.system", "pkg.*", "dangerous"),
        ("pkg", "torch.load", "pkg.*", "dangerous"),
        ("pkg", "glob.glob", "pkg.*", "dangerous"),
        ("pkg", "name__", "pkg.*", None),
        ("pkg", "__a__", "pkg.*", "dangerous"),
        ("pandas", "read_csv", "pandas.*", "dangerous"),
        ("subprocess", "PIPE", "subprocess.PIPE", "dangerous"),
        ("pkg", "compileall", "pkg.*", "not-allowed"),
        ("pkg", "plumbum", "pkg.*", "not-allowed"),
        ("pkg", "os", "pkg.*", "not-allowed"),
        ("pkg", "__builtins__", "pkg.*", "dangerous"),
        ("pkg.__main__", "run", "pkg.*", "not-allowed"),
        ("__main__", "Net", "__main__.*", None),
        ("torch", "load", "torch.*", "dangerous"),
        ("torch", "serialization.load", "torch.*", "dangerous"),
        ("torch.nn", "Linear", "torch.*", None),
        ("posix", "system", "posix.system", "dangerous"),
        ("__builtin__", "eval", "a.b", "dangerous"),
        ("commands", "Job", "commands.Job", None),
        ("glob", "glob", "glob.*", "dangerous"),
        ("imitation.data.types", "Trajectory", "imitation.*", None),
        ("numpy.core.extra", "Thing", "numpy._core.extra.Thing", None),
        ("numpy._core.extra", "Thing", "numpy.core.*", None),
        ("pathlib._local", "PosixPath", "a.b", None),
        ("copy_reg", "_reconstructor", "a.b", "not-allowed"),
        ("uuid", "UUID", "a.b", None),
    ],
)
def test_matching(module, name, entry, rule):
    assert rules_of(pickled(ref(module, name)), f"allow: ['{entry}']") == (
        {rule} if rule else set()
    )


def test_a_dangerous_name_needs_an_exact_entry_with_paths_and_a_reason():
    assert rules_of(BAD, "allow: [{global: os.system, paths: [runs/]}]") == {"dangerous"}
    assert rules_of(BAD, "allow: [{global: os.system, reason: ok}]") == {"dangerous"}
    assert rules_of(BAD, "allow: [{global: os.*, paths: [runs/], reason: ok}]") == {"dangerous"}
    assert rules_of(BAD, "allow: [{global: os.system, paths: [runs/], reason: ok}]") == set()


def test_paths_and_expiry_narrow_an_entry():
    data, today = naming("pkg.Net"), date.today()
    entry = "allow: [{global: pkg.Net, %s}]"
    assert not verdicts(data, entry % "paths: ['runs/**/model.pkl']")
    assert verdicts(data, entry % "paths: ['other/**']")
    assert verdicts(data, entry % "paths: ['*.pkl', '!runs/a/*']")
    assert not verdicts(data, entry % f"expires: {today}")
    assert "expires on" in check(".").json["warnings"][0]["message"]
    assert verdicts(data, entry % f"expires: {today - timedelta(1)}")
    assert "expired on" in check(".").findings[0]["message"]
    assert not verdicts(data, entry % f"expires: {today + timedelta(15)}")
    assert check(".").json["warnings"] == []


def test_the_first_key_that_applies_decides():
    data = naming("collections.OrderedDict")
    trust = f"trust: [{{path: runs/a/model.pkl, sha256: '{hashlib.sha256(data).hexdigest()}'}}]\n"
    deny, forbid = (
        "deny: [collections.*]\nallow: [collections.OrderedDict]\n",
        "no-pickle: [runs]\n",
    )
    assert rules_of(data, "defaults: false") == {"not-allowed"}
    assert rules_of(data, deny) == {"denied"}
    assert rules_of(data, deny + forbid) == {"pickle-forbidden"}
    assert rules_of(data, deny + forbid + trust) == set()
    assert rules_of(GOOD, forbid + trust) == {"pickle-forbidden"}
    assert rules_of(BAD, forbid + "exclude: [runs/a]") == set()
    assert rules_of(b"plain text", forbid) == set()


def test_nothing_overrides_a_base_policys_deny_or_no_pickle():
    write("../org.yaml", "deny: [pkg.Bad]\nno-pickle: [release/]\nallow: [pkg.Good]\n")
    policy("allow: [pkg.Bad]\nexclude: ['**']\nlimits: {depth: 1}")
    write("a.zip", zipped({"a": zipped({"b": naming("pkg.Bad", "pkg.Other")})}))
    write("release/b.pkl", GOOD)
    outcome = check("--base-policy", "../org.yaml", ".")
    assert outcome.verdicts == {("denied", "pkg.Bad"), ("pickle-forbidden", None)}
    assert not {"allow", "trust"} & {f["kind"] for each in outcome.findings for f in each["fixes"]}
    policy("")
    write("c.pkl", naming("pkg.Good"))
    assert check("--base-policy", "../org.yaml", "c.pkl").code == 0


def test_a_base_policys_trust_in_one_file_does_not_extend_to_its_namesake():
    trust = f"trust: [{{path: agent.pkl, sha256: '{hashlib.sha256(GOOD).hexdigest()}'}}]"
    write("../org.yaml", f"no-pickle: ['**']\n{trust}")
    write("a/agent.pkl", GOOD)
    write("b/agent.pkl", BAD)
    own_trust = f"trust: [{{path: b/agent.pkl, sha256: '{hashlib.sha256(BAD).hexdigest()}'}}]"
    for exemption in ("exclude: [b/]", own_trust):
        policy(exemption)
        assert check("--base-policy", "../org.yaml", ".").failed == ["b/agent.pkl"]


def test_an_excluded_file_that_cannot_be_read_fails_under_a_base_no_pickle():
    like_a_pointer = b"version https://git-lfs.github.com/spec/v1".ljust(0x80)
    write("release/m.pkl", b"\x8c\x80" + like_a_pointer + BAD)
    policy("exclude: [release/]")
    write("../org.yaml", "no-pickle: [release/]")
    assert check("--base-policy", "../org.yaml", ".").verdicts == {("unreadable", None)}
    assert check(".").code == 0


def test_getattr_is_judged_as_what_it_fetches():
    allowed = "presets: [huggingface]\nallow: [pkg.*]"
    assert not verdicts(pickled(call(GETATTR, ref(ENUM), text("LINEAR"))), allowed)
    for owner in (ref("pkg.Color"), bare("pkg.Color")):
        for attribute in ("RED", "method"):
            data = pickled(call(GETATTR, owner, text(attribute)))
            assert verdicts(data, allowed) == {("not-allowed", f"pkg.Color.{attribute}")}
    assert not verdicts(pickled(call(GETATTR, ref("pkg.Color"), text("RED"))), "allow: [pkg.Color]")
    through_module = pickled(call(GETATTR, ref("pkg.os"), text("system")))
    assert ("dangerous", "pkg.os.system") in verdicts(through_module, allowed)


@pytest.mark.parametrize(
    "opcodes",
    [
        ref(GETATTR),
        b"]" + ref(GETATTR) + b"a",
        call("collections.defaultdict", ref(GETATTR)),
        ref(GETATTR) + b"\x94(" + ref(ENUM) + text("LINEAR") + b"tR0h\x00",
        ref(GETATTR) + b"2(" + ref(ENUM) + text("LINEAR") + b"tR\x86",
        call(GETATTR, ref(ENUM), text("__class__")),
        call(GETATTR, ref(ENUM), call("builtins.str", text("LINEAR"))),
        call(GETATTR, ref(ENUM), text("LINEAR"), b"N"),
        call(GETATTR, call(GETATTR, ref(ENUM), text("LINEAR")), text("NAME")),
        call(GETATTR, ref(ENUM), text("inner.LINEAR")),
        ref(GETATTR) + b"]R",
        call(GETATTR, text("{0}"), text("format")),
    ],
)
def test_any_other_use_of_getattr_is_dangerous(opcodes):
    for data in (pickled(opcodes), zipped({"inner": pickled(opcodes)})):
        assert ("dangerous", GETATTR) in verdicts(data, "presets: [huggingface]")


def test_load_from_bytes_passes_only_on_bytes_that_were_read():
    assert not verdicts(pickled(call(LOAD, binary(GOOD))))
    assert verdicts(pickled(call(LOAD, binary(BAD)))) == {("dangerous", "os.system")}
    assert not verdicts(pickled(call(LOAD, call("_codecs.encode", b"U\2N.", text("latin1")))))
    assert rules_of(pickled(call(LOAD, binary(b"junk")))) == {"unreadable"}
    for opcodes in (
        call("torch._tensor._rebuild_from_type_v2", ref(LOAD), b"N(" + binary(BAD) + b"tN"),
        call(LOAD),
        call(LOAD, binary(GOOD), b"N"),
        call(LOAD, call("_codecs.encode", text("N."))),
        call(LOAD, call("_codecs.encode", b"N", text("latin1"))),
        call(LOAD, call("_codecs.encode", text("N.\N{EURO SIGN}"), text("latin1"))),
        call(LOAD, call("_codecs.encode", text("abc"), text("hex"))),
        call(LOAD, b"\x96" + len(GOOD).to_bytes(8, "little") + GOOD),
        call(LOAD, binary(GOOD)) + b"0" + ref("torch", "storage._load_from_bytes"),
    ):
        assert ("dangerous", LOAD) in verdicts(pickled(opcodes))


def test_a_state_only_class_passes_only_when_created_bare():
    preset = "presets: [huggingface]"
    arguments = b"(" + ref(STATE) + ref("builtins.object") + b"Nt"
    by_helper = ref("copyreg._reconstructor") + arguments + b"\x94R"
    assert not verdicts(pickled(bare(STATE), b"}b"), preset)
    assert not verdicts(pickled(by_helper), preset)
    padding = b"N0" * 10_000
    for opcodes in (
        call(STATE),
        padding + call(STATE),
        bare(STATE) + padding + call("collections.defaultdict", ref(STATE)),
        by_helper + ref("collections.defaultdict") + b"h\x00R",
    ):
        assert verdicts(pickled(opcodes), preset) == {("dangerous", STATE)}


@pytest.mark.parametrize(
    "opcodes",
    [call("builtins.str", text("pkg")) + text("Net") + b"\x93", b"\x82\x01"],
    ids=["computed", "extension"],
)
def test_a_name_known_only_at_load_time_fails_whatever_is_allowed(opcodes):
    assert rules_of(pickled(opcodes), "allow: [pkg.*]") == {"unresolved"}
    assert [fix["kind"] for fix in check(".").findings[0]["fixes"]] == ["remove", "trust"]


def test_a_class_entry_does_not_cover_a_member_that_is_fetched_from_an_instance():
    data = pickled(call(GETATTR, bare("pkg.Color"), text("RED")))
    assert verdicts(data, "allow: [pkg.Color]") == {("not-allowed", "pkg.Color.RED")}


@pytest.mark.parametrize(
    ("denied", "name", "rules"),
    [
        ("torch.load", "torch.serialization.load", {"denied"}),
        ("builtins.open", "_io.open", {"denied"}),
        ("io.open", "builtins.open", {"denied"}),
        ("builtins.open", "os.system", set()),
        ("pkg.Net", "pkg.layers.Net", set()),
    ],
)
def test_deny_knows_a_dangerous_name_by_its_public_spelling(denied, name, rules):
    admitted = f"allow: [{{global: {name}, paths: [runs/], reason: ok}}]"
    assert rules_of(pickled(ref(name)), f"{admitted}\ndeny: [{denied}]") == rules


@pytest.mark.parametrize("others", [1, 7, 8, 20])
def test_an_entry_without_paths_holds_among_any_number_with_paths(others):
    elsewhere = [f"{{global: builtins.set, paths: [old{number}/]}}" for number in range(others)]
    rules = f"deny: [{', '.join(elsewhere)}, builtins.set]"
    assert rules_of(pickled(ref("builtins.set")), rules) == {"denied"}


@pytest.mark.parametrize("source", [".picklegate.yaml", "../org.yaml"])
def test_an_archive_without_a_pickle_passes_under_no_pickle(source):
    write("../org.yaml", "")
    write(source, "no-pickle: ['**']")
    write("notes.zip", zipped({"notes.txt": b"plain text"}))
    assert check("--base-policy", "../org.yaml", "notes.zip").code == 0


def test_a_damaged_archive_could_hide_a_pickle_from_a_base_no_pickle():
    write("../org.yaml", "no-pickle: ['**']")
    policy("exclude: [cut.zip]")
    write("cut.zip", zipped({"m.pkl": GOOD})[:-30])
    assert check("--base-policy", "../org.yaml", "cut.zip").verdicts == {("unreadable", None)}


def test_a_strict_base_policy_passes_plain_data():
    write("../org.yaml", "strict: true")
    write("m.pkl", GOOD)
    assert check("--base-policy", "../org.yaml", "m.pkl").code == 0


@pytest.mark.parametrize(("base", "code"), [("deny: [pkg.Other]", 0), ("strict: true", 1)])
def test_only_a_strict_base_policy_refuses_torchscript_that_is_allowed(base, code):
    members = {"m/data.pkl": naming("__torch__.Net"), "m/constants.pkl": GOOD, "m/version": "3"}
    write("m.pt", zipped(members))
    write("../org.yaml", base)
    policy("allow: [__torch__.Net]")
    assert check("--base-policy", "../org.yaml", "m.pt").code == code


@pytest.mark.parametrize(("base", "code"), [("defaults: true", 0), ("defaults: false", 1)])
def test_a_base_policy_can_turn_the_defaults_off(base, code):
    write("m.pkl", pickled(ref("builtins.set")))
    write("../org.yaml", base)
    assert check("--base-policy", "../org.yaml", "m.pkl").code == code


def test_a_reason_for_a_harmless_name_lifts_no_rule_on_uses():
    entry = "allow: [{global: pkg.Net, paths: [runs/], reason: ok}]"
    assert rules_of(pickled(bare("pkg.Net"), b")R"), entry) == {"irregular"}


def test_trust_takes_a_path_with_brackets_as_it_is_and_holds_for_no_other():
    trust = f"trust: [{{path: 'm[1].pkl', sha256: '{hashlib.sha256(BAD).hexdigest()}'}}]"
    assert rules_of(BAD, trust, "m[1].pkl") == set()
    assert rules_of(BAD, trust, "other.pkl") == {"dangerous"}


def test_a_global_that_is_fetched_late_among_plain_data_is_stored():
    member = ref(GETATTR) + b"\x94(" + ref(ENUM) + text("LINEAR") + b"tR"
    data = pickled(member, b"N0" * 600, b"h\0", b"N0" * 9)
    assert verdicts(data, "presets: [huggingface]") == {("dangerous", GETATTR)}
