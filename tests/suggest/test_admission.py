"""Which names `fix` allows by itself, and what the report offers for the others."""

import shlex
import zlib
from datetime import date, timedelta
from pathlib import Path

import pytest
import yaml

from tests.support import (
    BAD,
    ROOT,
    bare,
    call,
    check,
    naming,
    pickled,
    picklegate,
    policy,
    ref,
    stage,
    text,
    write,
)

REPORTS = ROOT / "tests" / "data" / "cases" / "reports"
FROZEN = "scipy.stats._distn_infrastructure.rv_continuous_frozen"
RANDINT = "scipy.stats._discrete_distns.randint_gen"


def case(name):
    return (REPORTS / name).read_bytes()


def written():
    return yaml.safe_load(Path(".picklegate.yaml").read_text())


def printed_allow_commands(report):
    lines = (line.strip() for line in report.splitlines())
    return [shlex.split(line)[1:] for line in lines if line.startswith("picklegate allow ")]


def follow(report):
    (command,) = printed_allow_commands(report)
    outcome = picklegate(*command)
    assert outcome.code == 0, outcome
    return " ".join(outcome.out.split())


@pytest.mark.parametrize("name", ["xml.sax.make_parser", "torch._utils.try_import"])
def test_fix_leaves_a_librarys_called_function_to_a_person(name):
    write("m.pkl", pickled(call(name), bare("pkg.Net"), bare("pandas.core.frame.DataFrame")))
    outcome = picklegate("fix", "m.pkl")
    assert outcome.code == 1 and not Path(".picklegate.yaml").exists()
    follow(outcome.out)
    assert check("m.pkl").code == 0
    assert written()["presets"] == ["pandas"]


@pytest.mark.parametrize(
    "opcodes",
    [
        call("signal.Signals", b"K\x0f"),
        call("logging.getLogger", text("train")),
        call("ipaddress.IPv4Address", b"K\x01"),
    ],
    ids=["enum", "logger", "class"],
)
def test_fix_adds_plain_values_and_classes_that_are_called(opcodes):
    write("m.pkl", pickled(opcodes))
    assert check("m.pkl").code == 1
    assert picklegate("fix", "m.pkl").code == 0


@pytest.mark.parametrize("name", ["model_optim_rng.pt", "tfidf-split.joblib"])
def test_fix_clears_files_that_hold_pythons_plain_values(name):
    write(name, case(name))
    assert picklegate("fix", name).code == 0


def test_a_librarys_dangerous_class_gets_one_command_that_survives_retraining():
    write("runs/1/search.joblib", case("search.joblib"))
    report = picklegate("fix", "runs").out
    assert not Path(".picklegate.yaml").exists()
    assert report.index("--dangerous") < report.index("picklegate trust")
    assert "can then run code" in " ".join(report.split())

    assert "Any file at `runs/[0-9]*/search.joblib` may now use these names" in follow(report)
    assert check("runs").code == 0
    unpacked = zlib.decompress(case("search.joblib"))
    retrained = unpacked.replace(b"lbfgs", b"other")
    assert retrained != unpacked
    write("runs/2/search.joblib", retrained)
    assert check("runs").code == 0
    write("elsewhere.joblib", retrained)
    assert check("elsewhere.joblib").code == 1


def method(owner, name):
    """A bound method, as pickle writes one."""
    return call("builtins.getattr", bare(owner), text(name))


def test_a_discrete_distribution_with_its_vectorized_method_gets_that_command_too():
    write("m.pkl", pickled(bare("numpy.vectorize"), method(RANDINT, "_entropy")))
    assert picklegate("fix", "m.pkl").code == 1
    follow(picklegate("check", "m.pkl").out)
    assert check("m.pkl").code == 0
    allowed = {entry["global"] for entry in written()["allow"]}
    assert allowed == {"numpy.vectorize", RANDINT, f"{RANDINT}._entropy"}


def test_the_policy_fragment_for_a_dangerous_class_passes_the_file():
    write("search.joblib", case("search.joblib"))
    finding = next(each for each in check(".").findings if each["rule"] == "dangerous")
    assert [fix["kind"] for fix in finding["fixes"]] == ["allow", "remove", "trust"]
    policy(yaml.safe_dump(finding["fixes"][0]["policy"]))
    assert check(".").code == 0


@pytest.mark.parametrize(
    "content",
    [
        BAD,
        naming("subprocess.Popen"),
        naming(FROZEN, "os.system"),
        pickled(call("cloudpickle.cloudpickle._make_function")),
        pickled(call("numpy.vectorize", ref("os.system"))),
        pickled(method(RANDINT, "_entropy") + b")R"),
        pickled(method(RANDINT, "from_file")),
        pickled(method("subprocess.Popen", "wait")),
    ],
)
def test_programs_and_bytecode_get_no_entry(content):
    write("m.pkl", content)
    report = picklegate("check", "m.pkl").out
    assert not printed_allow_commands(report) and "picklegate trust" in report


def test_no_entry_is_offered_against_a_strict_base_policy():
    write("base.yaml", "strict: true")
    write("m.pkl", naming(FROZEN))
    report = picklegate("check", "m.pkl", "--base-policy", "base.yaml").out
    assert "error[dangerous]" in report and not printed_allow_commands(report)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([FROZEN, "--path", "m.pkl", "--reason", "Ours."], "--dangerous --path"),
        ([FROZEN, "--dangerous", "--reason", "Ours."], "needs both"),
        ([FROZEN, "--dangerous", "--path", "m.pkl", "--reason", " "], "needs both"),
        (["scipy.*", "--dangerous", "--path", "m.pkl", "--reason", "Ours."], "exact names"),
        (["--preset", "sklearn", "--dangerous"], "are for names"),
        (["os.system", "--dangerous", "--path", "m.pkl", "--reason", "Ours."], "is denied by"),
    ],
)
def test_allow_writes_a_dangerous_entry_only_when_it_is_exact_and_asked_for(arguments, message):
    policy("deny: [os.*]")
    outcome = picklegate("allow", *arguments)
    assert outcome.code == 2 and message in outcome.err
    assert written() == {"deny": ["os.*"]}


def paths_by_name():
    entries = written()["allow"]
    named = [{"global": each, "paths": None} if isinstance(each, str) else each for each in entries]
    return {entry["global"]: entry["paths"] for entry in named}


def test_only_a_class_of_the_repository_is_allowed_everywhere(repo):
    names = [bare("ours.Net"), call("ours.build"), bare("__main__.Job"), bare("theirs.Config")]
    stage({"ours.py": "class Net: ...\ndef build(): ...", "train.py": "class Job: ..."})
    stage({"run/m.pkl": pickled(b"(", *names, b"t")})
    assert picklegate("fix").code == 0
    assert paths_by_name() == {
        "ours.Net": None,
        "ours.build": ["run/m.pkl"],
        "__main__.Job": ["run/m.pkl"],
        "theirs.Config": ["run/m.pkl"],
    }
    write("another/name.pkl", naming("ours.Net"))
    assert check("another").code == 0


@pytest.mark.parametrize("opcodes", [call("vendor.boot.run"), ref("vendor.boot.run")])
@pytest.mark.parametrize(
    ("path", "source", "is_ours"),
    [
        ("vendor/boot.py", "def run(): ...", True),
        ("src/vendor/boot/__init__.py", "if True:\n    def run(): ...", True),
        ("vendor/boot.py", "def outer():\n    def run(): ...", False),
        ("vendor/boot.py", "class Outer:\n    def run(self): ...", False),
        ("tests/stubs/vendor/boot.py", "def run(): ...", False),
        ("boot.py", "def run(): ...", False),
        ("venv/site-packages/vendor/boot.py", "def run(): ...", False),
    ],
)
def test_fix_adds_a_function_only_if_the_repository_defines_it(
    repo, opcodes, path, source, is_ours
):
    stage({path: source, "m.pkl": pickled(opcodes)})
    outcome = picklegate("fix")
    assert outcome.code == (0 if is_ours else 1)
    assert Path(".picklegate.yaml").exists() == is_ours


def test_an_untracked_module_defines_nothing(repo):
    write("vendor.py", "def run(): ...")
    stage({"m.pkl": pickled(call("vendor.run"))})
    assert picklegate("fix").code == 1


def test_one_allow_command_takes_the_functions_of_all_files(repo):
    stage({"a.pkl": pickled(call("one.make")), "b/1.pkl": pickled(ref("statistics.median"))})
    stage({"c.pkl": naming("pkg.Net")})
    follow(picklegate("fix").out)
    assert check("--all").code == 0
    assert paths_by_name()["one.make"] == ["/a.pkl", "b/[0-9]*.pkl"]


def test_many_names_in_many_files_make_a_policy_short_enough_to_review(repo):
    content = naming(*(f"pkg.Net{number}" for number in range(29)))
    stage({f"models/{letter}/{letter}.pkl": content for letter in "abcdefghijklmnopqr"})
    assert picklegate("fix").code == 0
    assert {tuple(paths) for paths in paths_by_name().values()} == {("models/**/*.pkl",)}


def test_a_preset_is_offered_for_a_name_that_its_library_keeps_in_another_package():
    write("m.pkl", naming("keras_preprocessing.text.Tokenizer"))
    assert check(".").findings[0]["fixes"][0]["policy"] == {"presets": ["keras-text"]}


@pytest.mark.parametrize(
    ("name", "entry"),
    [
        ("pkg.Net", "global: pkg.Net"),
        ("pkg.Net", "global: pkg.*, paths: [run/**, -old/**]"),
        ("pkg.Net", "global: pkg.Net, paths: [run/checkpoint-1/m.pkl]"),
        ("pandas.core.frame.DataFrame", "global: pandas.*"),
        (FROZEN, f"global: {FROZEN}, paths: [run/**], reason: Our search."),
    ],
)
def test_fix_does_not_replace_an_expired_entry(name, entry):
    before = f"allow:\n  - {{{entry}, expires: 2001-01-01}}\n"
    policy(before)
    write("run/checkpoint-2/m.pkl", naming(name))
    outcome = picklegate("fix", "run")
    assert outcome.code == 1 and Path(".picklegate.yaml").read_text() == before
    assert " ".join(outcome.out.split()).count("expired on 2001-01-01") == 1
    assert check("run").findings[0]["fixes"][0]["policy"]["allow"][0]["expires"]

    follow(outcome.out)
    assert check("run").code == 0
    assert written()["allow"][-1]["expires"] == date.today() + timedelta(90)


def test_an_entry_that_expired_for_unrelated_paths_does_not_hold_fix_back():
    policy("allow: [{global: pkg.Net, paths: [legacy/**], expires: 2001-01-01}]")
    write("run/m.pkl", naming("pkg.Net"))
    assert picklegate("fix", "run").code == 0


def test_torchscript_is_named_and_gets_one_entry():
    write("inpaint.pt", case("inpaint.pt"))
    report = picklegate("check", ".").out
    assert "TorchScript" in report and "`torch.jit.load`" in report and "mangle" not in report
    outcome = picklegate("fix", ".")
    assert outcome.code == 0
    assert written()["allow"] == [{"global": "__torch__.*", "paths": ["/inpaint.pt"]}]


def test_strict_is_named_as_why_allowed_torchscript_fails():
    write("inpaint.pt", case("inpaint.pt"))
    write("base.yaml", "strict: true")
    assert picklegate("fix", ".").code == 0
    outcome = picklegate("check", ".", "--base-policy", "base.yaml")
    assert outcome.code == 1 and "base.yaml is `strict`" in outcome.out


def test_a_plain_pickle_gets_no_torchscript_wildcard():
    write("m.pkl", naming("__torch__.Net"))
    picklegate("fix", "m.pkl")
    assert [entry["global"] for entry in written()["allow"]] == ["__torch__.Net"]


def test_torchs_oldest_format_is_not_called_damaged():
    write("backbone.pth", case("backbone.pth"))
    (finding,) = check(".").findings
    assert "oldest format" in finding["message"] and "to its end" not in finding["message"]
    assert "sound copy" not in picklegate("check", ".").out


def test_the_report_grows_in_step_with_the_number_of_called_functions():
    def report_size(count):
        write("m.pkl", pickled(*(call(f"xml.function{number}") for number in range(count))))
        return len(check("m.pkl").out)

    assert report_size(600) < 3 * report_size(300)


@pytest.mark.parametrize(
    "opcodes",
    [
        call("torch._tensor._rebuild_from_type_v2", ref("xml.sax.make_parser"), b"N)N"),
        call("pandas.core.indexes.base._new_Index", ref("xml.sax.make_parser"), b"}"),
    ],
    ids=["a default helper", "a library's helper"],
)
def test_a_function_counts_as_called_when_something_calls_it_for_the_file(opcodes):
    write("m.pkl", pickled(opcodes))
    outcome = picklegate("fix", "m.pkl")
    assert outcome.code == 1 and printed_allow_commands(outcome.out)


@pytest.mark.parametrize("name", ["import_module", "system", "eval"])
def test_fix_adds_no_call_of_a_dangerous_name_that_a_package_may_have_imported(repo, name):
    stage({"m.pkl": pickled(call(f"lab.util.{name}")), ".picklegate.yaml": "allow: ['lab.*']"})
    outcome = picklegate("fix")
    assert outcome.code == 1 and f"picklegate allow lab.util.{name}" in outcome.out
    assert name not in Path(".picklegate.yaml").read_text()
