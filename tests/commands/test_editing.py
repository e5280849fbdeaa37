import hashlib
import os
from datetime import date, timedelta
from pathlib import Path

import pytest

from tests.support import (
    BAD,
    GOOD,
    check,
    commit,
    git,
    naming,
    paste,
    picklegate,
    policy,
    posix_only,
    sample,
    shell,
    stage,
    write,
)

FILE = Path(".picklegate.yaml")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("", "allow:\n  - a.B\n"),
        ("# ours", "# ours\nallow:\n  - a.B\n"),
        ("allow:  # none yet\ndeny: []\n", "allow:  # none yet\n  - a.B\ndeny: []\n"),
        (
            "allow:\n- x.Y  # why\n\n# next\ndeny:\n",
            "allow:\n- x.Y  # why\n- a.B\n\n# next\ndeny:\n",
        ),
        ("deny:\r\n    -   x.Y\r\n", "deny:\r\n    -   x.Y\r\nallow:\r\n    -   a.B\r\n"),
        ("allow: [x.Y]  # why\n", "allow: [x.Y, a.B]  # why\n"),
        ("allow: [\n  x.Y,  # why\n]\n", "allow: [\n  x.Y, a.B,  # why\n]\n"),
        ("allow: []\n", "allow: [a.B]\n"),
        ("allow: ~\n", "allow: [a.B]\n"),
        ("allow: x.Y # why\n", "allow: [x.Y, a.B] # why\n"),
        ("{version: 1}", "{version: 1, allow: [a.B]}"),
        ("---\nversion: 1\n...\n", "---\nversion: 1\nallow:\n  - a.B\n...\n"),
        (
            "allow:\n  global: x.Y\n  reason: r\n",
            "allow:\n  - global: x.Y\n    reason: r\n  - a.B\n",
        ),
        (
            "allow:\n  - global: x.Y\n    reason: |\n      long\nversion: 1\n",
            "allow:\n  - global: x.Y\n    reason: |\n      long\n  - a.B\nversion: 1\n",
        ),
    ],
)
def test_allow_keeps_the_users_style_and_is_idempotent(before, after):
    policy(before)
    assert "added to allow: a.B" in picklegate("allow", "a.B").out
    assert FILE.read_bytes().decode() == after
    assert "nothing to change" in picklegate("allow", "a.B").out
    assert FILE.read_bytes().decode() == after


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_the_encoding_is_kept(encoding, mark):
    policy(f"{mark}# é\r\n".encode(encoding))
    picklegate("allow", "--preset", "sklearn")
    assert FILE.read_bytes() == f"{mark}# é\r\npresets:\r\n  - sklearn\r\n".encode(encoding)


def test_allow_updates_an_entry_in_place():
    policy(
        "allow:\n  - global: a.B  # ours\n    paths: [m.pkl]\n    expires: 2001-01-01\n  - c.D\n"
    )
    picklegate("allow", "a.B", "--path", "m.pkl", "--reason", "yes: still\nneeded")
    assert FILE.read_text() == (
        'allow:\n  - global: a.B  # ours\n    paths: [m.pkl]\n    reason: "yes: still\\x0aneeded"\n'
        "  - c.D\n"
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a.B", "os.system"], "picklegate trust"),
        (["subprocess.*"], "picklegate trust"),
        (["builtins.getattr"], "picklegate trust"),
        (["x.Y"], "denied by .picklegate.yaml:1"),
        (["*"], "bare `*`"),
        (["--preset", "huggingfase"], "did you mean `huggingface`"),
        (["a.B", "--expires", "2001-01-01"], "in the past"),
        (["--preset", "sklearn", "--path", "a"], "applies everywhere"),
        ([], "give a name"),
    ],
)
def test_allow_refuses_and_writes_nothing(arguments, message):
    policy("deny: [x.*]")
    outcome = picklegate("allow", *arguments)
    assert (outcome.code, FILE.read_text(), os.listdir()) == (2, "deny: [x.*]", [FILE.name])
    assert message in outcome.err


def test_an_edit_that_would_change_an_alias_too_is_refused():
    policy("allow: &names [x.Y]\ndeny: *names\n")
    assert "by hand" in picklegate("allow", "a.B").err
    assert FILE.read_text() == "allow: &names [x.Y]\ndeny: *names\n"


def test_prune_refuses_to_remove_an_alias(repo):
    before = "deny: [&name x.Y]\nallow:\n  - *name\n"
    policy(before)
    outcome = picklegate("prune")
    assert (outcome.code, FILE.read_text()) == (2, before)
    assert "by hand" in outcome.err


def test_prune_keeps_the_needed_entries_below_those_that_it_removes(repo):
    stage({"bad.pkl": BAD})
    digest = hashlib.sha256(BAD).hexdigest()
    kept = f"trust:\n  - {{path: bad.pkl, sha256: '{digest}'}}\ndeny:\n  - x.Y\n"
    policy(f"allow:\n  - a.Gone\n{kept}")
    assert picklegate("prune").code == 0
    assert FILE.read_text() == f"allow:\n{kept}"


def test_spaces_around_a_path_are_dropped_as_in_the_policy():
    assert picklegate("allow", "a.B", "--path", " runs/ ").code == 0
    assert " runs/ " not in FILE.read_text() and "runs/" in FILE.read_text()


def test_allow_renews_many_entries_at_once():
    names = [f"pkg.f{number}" for number in range(300)]
    picklegate("allow", *names, "--expires", "2098-01-01")
    outcome = picklegate("allow", *names, "--expires", "2099-01-01")
    assert outcome.out.count("replaced in allow") == 300
    assert FILE.read_text().count("2099-01-01") == 300 and "2098" not in FILE.read_text()


def test_trust_replaces_the_paths_old_hash(repo):
    for content in (BAD, BAD + b"\n"):
        write("old/agent.pkl", content)
        assert check(".").code == 1
        outcome = picklegate("trust", "old\\agent.pkl", "--reason", "ok", "--expires", "2099-01-01")
        assert "untracked" in outcome.out
        assert check(".").code == 0
    digest = hashlib.sha256(BAD + b"\n").hexdigest()
    assert FILE.read_text().count("sha256") == FILE.read_text().count(digest) == 1
    assert picklegate("trust", "absent.pkl", "--reason", "ok").code == 2


@pytest.mark.parametrize(
    ("base", "content", "counts"),
    [
        ("strict: true", BAD, False),
        ("deny: [os.*]", BAD, False),
        ("strict: true", naming("pkg.Net"), True),
        ("presets: [sklearn]", BAD, True),
    ],
)
def test_trust_warns_if_the_base_policy_overrides_the_entry(repo, base, content, counts):
    write("base.yaml", base)
    git("config", "picklegate.basePolicy", "base.yaml")
    write("m.pkl", content)
    outcome = picklegate("trust", "m.pkl", "--reason", "Reviewed.")
    assert outcome.code == 0 and ("does not count" not in outcome.out) == counts
    assert (check("m.pkl").code == 0) == counts


def test_trust_in_the_base_policy_itself_draws_no_warning(repo):
    write("base.yaml", "strict: true\n")
    git("config", "picklegate.basePolicy", "base.yaml")
    write("m.pkl", BAD)
    outcome = picklegate("trust", "m.pkl", "--reason", "Reviewed.", "--policy", "base.yaml")
    assert outcome.code == 0 and "does not count" not in outcome.out
    assert check("m.pkl").code == 0


def test_the_offered_trust_command_is_for_the_staged_bytes(repo):
    stage({"m.pkl": BAD})
    write("m.pkl", GOOD)
    assert shell(check("--staged").findings[0]["fixes"][-1]["command"]).code == 0
    git("add", FILE)
    assert check("--staged").code == 0


def test_trust_is_of_the_recorded_bytes_when_git_rewrites_line_ends(repo):
    commit({".gitattributes": "*.pkl text eol=crlf\n", "m.pkl": b"cos\nsystem\n."})
    os.unlink("m.pkl")
    git("checkout", "m.pkl")
    picklegate("trust", "m.pkl", "--reason", "ok")
    assert hashlib.sha256(b"cos\nsystem\n.").hexdigest() in FILE.read_text()
    assert check("m.pkl").code == 0


def test_prune_removes_what_is_unused_or_expired(repo):
    stage({"m.pkl": naming("a.Used"), "bad.pkl": BAD})
    write("new.pkl", naming("a.Untracked"))
    write(".gitignore", "new.pkl")
    digest = hashlib.sha256(BAD).hexdigest()
    kept = f"  - {{path: bad.pkl, sha256: '{digest}'}}\n"
    policy(
        "# ours\nallow: [a.Gone, a.Used, a.Untracked, a.Gone2]\n"
        "deny:\n  - x.Y\n  - global: x.Z\n    expires: 2001-01-01\n"
        f"trust:\n  - {{path: gone.pkl, sha256: '{digest}'}}\n{kept}"
    )
    assert picklegate("prune").out.count("removed from") == 4
    assert (
        FILE.read_text() == f"# ours\nallow: [a.Used, a.Untracked]\ndeny:\n  - x.Y\ntrust:\n{kept}"
    )
    assert check(".").code == 0


@pytest.mark.parametrize("name", ["torch/cut_short.pt", "nopickle/lfs_pointer.bin"])
def test_prune_removes_nothing_if_a_file_could_not_be_read(repo, name):
    stage({"m.bin": sample(name)})
    policy("allow: [a.Unused]")
    outcome = picklegate("prune")
    assert (outcome.code, FILE.read_text()) == (1, "allow: [a.Unused]")
    assert "m.bin" in outcome.err


def test_init_admits_the_ordinary_and_lists_the_rest(repo):
    stage({"run-1/training_args.bin": sample("hub/custom-args/training_args.bin"), "bad.pkl": BAD})
    outcome = picklegate("init")
    for expected in (
        "- huggingface",
        "run-[0-9]*/training_args.bin",
        "trust bad.pkl",
        "- id: picklegate",
        "uses:",
    ):
        assert expected in outcome.out
    assert check().failed == ["bad.pkl"]
    written = FILE.read_text()
    assert (picklegate("init", "--baseline").code, FILE.read_text()) == (2, written)


def test_a_baseline_trusts_the_rest_for_a_while(repo):
    stage({"bad.pkl": BAD, "cut.pt": sample("torch/cut_short.pt")})
    picklegate("init", "--baseline")
    assert check().code == 0
    assert FILE.read_text().count(f"expires: {date.today() + timedelta(90)}") == 2


@pytest.mark.parametrize(
    "before",
    [
        "",
        "presets:\n- pandas\nallow:\n- x.Y\n",
        "allow:\n      - x.Y\n",
        "presets: pandas\nallow: [\n  x.Y]\nversion: 1",
        "{allow: [x.Y]}",
        "allow:\npresets:\n",
        "---\nversion: 1\n...\n",
    ],
)
def test_the_printed_yaml_works_as_pasted(before):
    policy(before)
    write("run/checkpoint-500/training_args.bin", sample("hub/custom-args/training_args.bin"))
    paste(picklegate("check", "--verbose", ".").out)
    write("run/checkpoint-1000/training_args.bin", sample("hub/custom-args/training_args.bin"))
    assert check(".").code == 0


@posix_only
@pytest.mark.parametrize(
    "name", ["a b'$(touch x)`;.pkl", "-n.pkl", "a\nb.pkl", "[x]*.pkl", "##[e]\udcff"]
)
def test_commands_run_as_printed_from_a_subfolder(repo, monkeypatch, name):
    stage({f"sub/{name}": BAD, f"sub/ok/{name}": naming("a.B"), "sub/x1.pkl": GOOD})
    monkeypatch.chdir("sub")
    for finding in check().findings:
        for fix in finding["fixes"]:
            assert fix["kind"] == "convert" or shell(fix["command"]).code == 0
    assert check(".").code == 0
    assert "x1.pkl" in git("ls-files") and not os.path.exists("x")


def test_presets_lists_them_and_their_names():
    assert "huggingface" in picklegate("presets").out
    assert "accelerate.state.PartialState (state only)" in picklegate("presets", "huggingface").out


@pytest.mark.parametrize("is_hidden", [False, True])
def test_prune_keeps_what_the_committed_version_of_an_edited_file_needs(repo, is_hidden):
    commit({"m.pkl": naming("a.Committed"), FILE.name: "allow: [a.Committed, a.Edited, a.Gone]\n"})
    if is_hidden:
        git("update-index", "--assume-unchanged", "m.pkl")
    write("m.pkl", naming("a.Edited"))
    assert picklegate("prune").code == 0
    assert FILE.read_text() == "allow: [a.Committed, a.Edited]\n"


def test_init_fix_and_prune_honour_the_configured_base_policy(repo):
    write("../base.yaml", "allow: [a.Shared]\ndeny: [a.Denied]\nexclude: [cut.pt]\n")
    git("config", "picklegate.basePolicy", str(repo.parent / "base.yaml"))
    stage({"shared.pkl": naming("a.Shared"), "denied.pkl": naming("a.Denied")})
    stage({"cut.pt": sample("torch/cut_short.pt")})
    assert "denied.pkl" in picklegate("init").out and picklegate("fix").code == 1
    assert "a." not in FILE.read_text()

    # A clone without the setting still needs the entry that repeats the base's.
    policy("allow: [a.Shared, a.Gone]\n")
    assert picklegate("prune").code == 0
    assert FILE.read_text() == "allow: [a.Shared]\n"


@pytest.mark.parametrize(
    ("samples", "is_offered"),
    [
        (["torch/state_dict.pt"], True),
        (["torch/state_dict.pt", "trainer/tf4_numpy1/checkpoint-2/rng_state.pth"], False),
        (["torch/state_dict.pt", "nopickle/lfs_pointer.bin"], False),
        ([], False),
    ],
)
def test_init_offers_weights_only_where_every_torch_file_meets_it(repo, samples, is_offered):
    stage({"other.pkl": GOOD, **{name: sample(name) for name in samples}})
    assert ("weights-only" in picklegate("init").out) == is_offered
    if is_offered:
        policy(FILE.read_text().replace("# weights-only:", "weights-only:"))
        assert check().code == 0
        stage({"rng_state.pth": sample("trainer/tf4_numpy1/checkpoint-2/rng_state.pth")})
        assert check().failed == ["rng_state.pth"]


def test_allowing_a_preset_says_only_what_changed():
    said = picklegate("allow", "--preset", "huggingface", "--policy", FILE).out
    assert said == ".picklegate.yaml: added to presets: huggingface\n"


def test_allow_takes_many_names_at_once():
    policy("allow: [{global: pkg.f7, paths: [/m.pkl]}]")
    names = [f"pkg.f{number}" for number in range(300)]
    assert picklegate("allow", *names, "pkg.f1", "--path", "./m.pkl").code == 0
    write("m.pkl", naming(*names))
    assert check("m.pkl").code == 0
    assert FILE.read_text().count("/m.pkl") == 300


def test_fix_mentions_an_expired_entry_and_does_not_replace_it(repo):
    expired = "allow: [{global: a.B, expires: 2001-01-01}]\n"
    stage({"m.pkl": naming("a.B"), FILE.name: expired})
    outcome = picklegate("fix")
    assert (outcome.code, FILE.read_text()) == (1, expired) and "2001-01-01" in outcome.out


EDITABLE = """\
# Ours.
allow:
  - global: x.Y  # why
    paths: [m.pkl]
    reason: >
      Reviewed
      twice.
  - unused.Name
presets: [
  sklearn,
]
trust:
  - path: /bad.pkl
    sha256: "0000000000000000000000000000000000000000000000000000000000000000"
"""


@pytest.mark.parametrize(
    "command",
    [
        ["allow", "a.B", "c.D", "--preset", "pandas", "--path", "./m.pkl"],
        ["allow", "x.Y", "--path", "m.pkl", "--reason", "Again.", "--expires", "2099-01-01"],
        ["trust", "bad.pkl", "--reason", "Reviewed."],
        ["prune"],
    ],
    ids=lambda command: " ".join(command[:2]),
)
def test_a_policy_with_windows_line_ends_gets_the_same_edit(repo, command):
    write("m.pkl", naming("x.Y"))
    write("bad.pkl", BAD)
    results = {}
    for line_end in (b"\n", b"\r\n"):
        write(FILE, EDITABLE.encode().replace(b"\n", line_end))
        assert picklegate(*command).code == 0
        results[line_end] = FILE.read_bytes()
    assert results[b"\n"] != EDITABLE.encode()
    assert results[b"\r\n"] == results[b"\n"].replace(b"\n", b"\r\n")


def test_a_path_from_dot_slash_is_tied_to_the_root():
    write("m.pkl", naming("a.B"))
    write("other/m.pkl", naming("a.B"))
    printed = picklegate("allow", "a.B", "--path", "./m.pkl").out
    assert "--policy .picklegate.yaml" in printed
    assert "/m.pkl" in FILE.read_text() and "./" not in FILE.read_text()
    assert check("m.pkl", "other").failed == ["other/m.pkl"]
