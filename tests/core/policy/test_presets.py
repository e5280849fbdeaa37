import re
from collections import defaultdict

import pytest

from picklegate.core.names import LOAD_FROM_BYTES, LOAD_TYPE, canonical, is_listable
from picklegate.core.policy import catalog
from picklegate.core.policy.danger import known_danger
from tests.support import ROOT, call, check, pickled, picklegate, policy, sample, text, write

JUDGED_BY_USE = {LOAD_FROM_BYTES, LOAD_TYPE}
LIBRARY_MARKS = re.compile(r"(called( takes=[\d,]+)?( calls=[\d,]+)?( sealed)?|sealed|effects)?")


@pytest.mark.parametrize("preset", catalog.names())
def test_presets_hold_only_exact_and_harmless_names(preset):
    listed = catalog.preset(preset).globals
    assert {name for name in listed if known_danger(name)} <= JUDGED_BY_USE
    assert all(is_listable(name) and canonical(name) == name for name in listed)
    if preset not in catalog.DEFAULTS:
        assert all(map(LIBRARY_MARKS.fullmatch, listed.values()))


def test_a_name_has_the_same_marks_in_every_preset():
    spellings = defaultdict(set)
    for preset in catalog.names():
        for name, marks in catalog.preset(preset).globals.items():
            spellings[name].add(marks)
    assert {name for name, found in spellings.items() if len(found) > 1} == set()


@pytest.mark.parametrize("name", ["numpy.ndarray", "numpy.recarray", "numpy.matrix"])
def test_array_classes_are_never_called(name):
    assert not catalog.marks(name).called


@pytest.mark.parametrize(
    "name",
    [
        "torch.jit._pickle.restore_type_tag",
        "torch.jit._pickle.build_intlist",
        "numpy._core.multiarray.scalar",
    ],
)
def test_a_helper_that_returns_its_argument_takes_no_global_and_gives_no_state(name):
    marks = catalog.marks(name)
    assert not (marks.state or marks.items or marks.attributes or marks.takes or marks.calls)


@pytest.mark.parametrize(
    "name",
    [
        "statsmodels.base.data.ModelData",
        "statsmodels.base.data.PandasData",
        "flair.embeddings.token.TransformerWordEmbeddings",
        "torch_geometric.data.batch.DynamicInheritanceGetter",
        "torchmetrics.text.bert.BERTScore",
        "mmengine.config.lazy.LazyObject",
        "stable_baselines3.common.vec_env.base_vec_env.CloudpickleWrapper",
        "sphinx.locale._TranslationProxy",
        "transformers.generation.configuration_utils.BaseWatermarkingConfig",
        "transformers.generation.configuration_utils.WatermarkingConfig",
    ],
)
def test_a_class_that_acts_on_its_state_is_in_no_preset(name):
    assert catalog.presets_with(name) == []


def test_a_real_agent_passes_on_its_preset():
    write("agent.zip", sample("archives/sb3_ppo.zip"))
    assert check("agent.zip").code == 1
    policy("presets: [stable-baselines3]")
    assert check("agent.zip").code == 0


@pytest.mark.parametrize(("kind", "code"), [("set", 0), ("FunctionType", 1)])
def test_ultralytics_admits_dills_plain_types_only(kind, code):
    write("best.pkl", pickled(call(LOAD_TYPE, text(kind))))
    policy("presets: [ultralytics]")
    assert check("best.pkl").code == code


def test_the_listing_gives_each_name_with_its_marks():
    lines = picklegate("presets", "python").out.splitlines()
    assert [line.split()[0] for line in lines] == sorted(catalog.preset("python").globals)
    assert "collections.defaultdict (called, takes=0, items)" in lines


def test_sentence_transformers_samplers_are_called_as_enums_are():
    sampler = call("sentence_transformers.training_args.BatchSamplers", text("batch_sampler"))
    write("training_args.bin", pickled(sampler))
    policy("presets: [sentence-transformers]")
    assert check("training_args.bin").code == 0


def test_a_frame_from_pandas_1_3_passes_on_its_preset():
    write("frame.pkl", (ROOT / "tests/data/cases/reports/frame-pandas13.pkl").read_bytes())
    policy("presets: [pandas]")
    assert check("frame.pkl").code == 0
