import sys

import pytest
from fickling.fickle import UNSAFE_IMPORTS

from picklegate.core.policy.danger import (
    is_library_class,
    known_danger,
    suspected_danger,
    unsafe_modules,
)
from picklegate.core.policy.judge import judge
from picklegate.core.policy.model import Demands, Policies, Policy
from tests.support import check, naming, picklegate, policy, read, run, write


def test_our_copy_of_ficklings_list_is_current():
    assert unsafe_modules() == set(UNSAFE_IMPORTS)


def test_a_verdict_does_not_need_fickling():
    write("a.pkl", naming("glob.glob"))
    program = "import sys; sys.modules['fickling'] = None; import picklegate.cli as c; c.main()"
    outcome = run(sys.executable, "-c", program, "check", "--format", "json", "a.pkl")
    assert outcome.verdicts == {("dangerous", "glob.glob")}


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("os.system", "runs programs"),
        ("os.getcwd", "belongs to `os`, which"),
        ("inspect.getmodule", "belongs to `inspect`, which"),
        ("functools.partial", "can call whatever"),
        ("functools.cached_property", "belongs to `functools`, which"),
        ("urllib.request.Request", "belongs to `urllib`, which"),
        ("numpy.memmap.flush", "belongs to `numpy.memmap`, which"),
        ("pathlib.PosixPath.unlink", "belongs to `pathlib.PosixPath`, which"),
        ("builtins.setattr", "can change any object"),
        ("dill._dill._create_code", "rebuilds a function or class from bytecode"),
        ("dill._dill._load_type", "hands out the interpreter's own types"),
        ("dill._dill._create_array", "belongs to `dill`, which"),
        ("ray.cloudpickle.cloudpickle._make_function", "rebuilds a function or class"),
        ("cloudpickle.cloudpickle._make_cell", "belongs to `cloudpickle`, which"),
    ],
)
def test_a_reason_speaks_of_the_name_only_where_it_is_true_of_it(name, reason):
    assert known_danger(name).startswith(reason)


def test_plain_data_in_a_dangerous_module_is_only_suspected():
    assert known_danger("inspect.Parameter") is None
    assert "other names in `inspect`" in suspected_danger("inspect", "Parameter")


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("ultralytics.utils.downloads.safe_download", "dangerous"),
        ("ultralytics.yolo.utils.downloads.safe_download", "dangerous"),
        ("ultralytics.data.utils.download", "dangerous"),  # imported there
        ("ultralytics.nn.tasks.torch_safe_load", "dangerous"),
        ("torchvision.datasets.utils.download_url", "dangerous"),
        ("fastai.learner.load_learner", "dangerous"),
        ("nltk.data.load", "dangerous"),
        ("mine.utils.safe_download", "not-allowed"),
        ("mine.utils.download", None),
        ("ultralytics.nn.modules.block.MyBlock", None),
    ],
)
def test_no_wildcard_covers_a_librarys_downloaders_and_loaders(name, rule):
    write("a.pkl", naming(name))
    policy(f"allow: ['{name.partition('.')[0]}.*']")
    assert check("a.pkl").verdicts == ({(rule, name)} if rule else set())


@pytest.mark.parametrize(
    "name",
    [
        "import_module",
        "system",
        "Popen",
        "check_output",
        "loads",
        "urlopen",
        "rmtree",
        "run_path",
        "attrgetter",
        "eval",
        "os",
    ],
)
def test_no_wildcard_covers_a_dangerous_function_that_the_package_imported(name):
    write("a.pkl", naming(f"mine.utils.{name}"))
    policy("allow: ['mine.*']")
    assert check("a.pkl").verdicts == {("not-allowed", f"mine.utils.{name}")}
    policy(f"allow: ['mine.utils.{name}']")
    assert check("a.pkl").code == 0


@pytest.mark.parametrize("name", ["load", "run", "pipeline", "FileType", "MethodType", "Profile"])
def test_a_wildcard_covers_names_that_a_package_may_well_define(name):
    write("a.pkl", naming(f"mine.{name}"))
    policy("allow: ['mine.*']")
    assert check("a.pkl").code == 0


@pytest.mark.parametrize(
    "name",
    [
        "keras.src.models.sequential.Sequential._unpickle_model",
        "mine.models.Subclassed._unpickle_model",
        "keras.saving.pickle_utils.deserialize_model_from_bytecode",
        "tf_keras.src.saving.pickle_utils.deserialize_model_from_bytecode",
    ],
)
def test_a_pickled_keras_model_is_dangerous(name):
    assert "safe mode off" in known_danger(name)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("scipy.stats._continuous_distns", "reciprocal_gen"),
        ("scipy.stats._distn_infrastructure", "rv_continuous_frozen"),
        ("scipy.stats._distn_infrastructure", "rv_frozen"),
        ("joblib.memory", "Memory"),
        ("joblib.parallel", "Parallel"),
        ("torch.fx.graph", "Graph"),
    ],
)
def test_a_librarys_own_dangerous_class(module, name):
    assert is_library_class(module, name)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("os", "system"),
        ("subprocess", "Popen"),
        ("types", "CodeType"),
        ("dill._dill", "_create_code"),
        ("dill._dill", "Unpickler"),
        ("cloudpickle.cloudpickle", "CloudPickler"),
        ("plumbum.commands.base", "BoundCommand"),
        ("torch", "PyTorchFileWriter"),
        ("torch.serialization", "load"),
        ("torch.fx.graph_module", "reduce_graph_module"),
        ("scipy.stats._continuous_distns", "subprocess.Popen"),
        ("scipy.stats._continuous_distns", "Popen"),
        ("mine", "Harmless"),
    ],
)
def test_what_is_not_a_librarys_own_dangerous_class(module, name):
    assert not is_library_class(module, name)


@pytest.mark.parametrize("name", ["__dict__", "object.__subclasses__", "__loader__"])
def test_internals_of_a_doubtful_module_are_not_merely_unreviewed(name):
    assert "internals" in suspected_danger("builtins", name)


def test_only_a_name_that_is_in_doubt_for_its_module_has_the_cause_unreviewed():
    names = ["builtins.__dict__", "dill._dill._create_code", "difflib.Differ"]
    findings, _ = judge(read(naming(*names)), "m.pkl", Policies(Policy()), Demands())
    assert [each.name for each in findings if each.cause == "unreviewed"] == ["difflib.Differ"]
    assert [each.rule for each in findings] == ["dangerous"] * 3


def test_a_name_that_runs_code_is_shown_before_the_other_dangerous_ones():
    others = ["builtins.__dict__", "builtins.setattr", "builtins.type", "dill._dill._create_array"]
    others += ["dill._dill._create_cell", "argparse.FileType", "atexit.register"]
    write("a.pkl", naming(*others, "dill._dill._create_code"))
    report = picklegate("check", "a.pkl").out
    assert report.partition("a.pkl\n")[2].split()[0] == "dill._dill._create_code"
