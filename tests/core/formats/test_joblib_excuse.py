"""When it is held against a joblib file that plain `pickle.load` imports something else from it."""

import gzip
import zlib

import pytest

from tests.core.formats.test_npy import of_type
from tests.core.formats.test_streams import CASES, handing, legacy_file
from tests.core.opcodes.test_pickles import object_wrapper, wrapper
from tests.support import (
    bare,
    call,
    check,
    names_in,
    pickled,
    policy,
    read,
    ref,
    text,
    torch_zip,
    write,
    zipped,
)

INVENTED = "canary_pkg.dtype"


def opcodes(beside=b"N"):
    """To joblib the inner pickle names `numpy.dtype`. With the outer memo it names INVENTED."""
    inner = pickled(text("numpy"), b"\x940h\0", text("dtype"), b"\x930]")
    return text("canary_pkg") + b"\x940" + beside + b"0" + object_wrapper(b"\x89") + inner


ALONE = pickled(opcodes())


@pytest.mark.parametrize(
    "beside",
    [
        b"N",
        call("functools.partial", ref("collections.OrderedDict")),
        call("builtins.getattr", ref("collections.OrderedDict"), text("UPPER")),
    ],
    ids=["nothing", "partial", "member"],
)
def test_a_file_that_would_pass_on_the_defaults_has_no_excuse(beside):
    write("m.pkl", pickled(opcodes(beside)))
    outcome = check("m.pkl")
    assert ("not-allowed", INVENTED) in outcome.verdicts
    assert "suffix `.joblib`" in outcome.out


@pytest.mark.parametrize(
    ("name", "data", "is_excused"),
    [
        ("m.joblib", ALONE, True),
        ("m.joblib.gz", gzip.compress(ALONE), True),
        ("m.pkl", zlib.compress(ALONE), True),
        ("m.zip", zipped({"m.joblib": ALONE}), True),
        ("m", zlib.compress(ALONE), True),
        ("m.pkl", gzip.compress(ALONE), True),
        ("m", ALONE, False),
        ("m.pgz", gzip.compress(ALONE), False),
        ("m.pkl.gz", gzip.compress(ALONE), False),
        ("m.pkl.z", zlib.compress(ALONE), False),
        ("m.joblib", zipped({"m.pkl": ALONE}), False),
    ],
    ids=range(11),
)
def test_a_file_that_only_joblib_would_open_has_one(name, data, is_excused):
    write(name, data)
    assert (check(name).code == 0) == is_excused


def test_a_file_that_needs_a_preset_or_an_entry_has_one():
    policy("presets: [sklearn]\nallow: [made_up.Thing]")
    write("m.pkl", pickled(opcodes(bare("made_up.Thing"))))
    assert check("m.pkl", CASES / "reports/encoders.pkl").code == 0


def test_a_bound_method_is_no_more_dangerous_beside_an_array_of_objects():
    rules = {rule for rule, _ in check(CASES / "reports/bound-method.joblib").verdicts}
    assert rules == {"not-allowed"}


PLACES = {
    "torch-zip": lambda body: torch_zip(pickled(body)),
    "legacy": legacy_file,
    "npy": lambda body: of_type("'|O'") + pickled(body),
    "storage": lambda body: handing(pickled(body), "torch.storage._load_from_bytes"),
    "handed": lambda body: handing(pickled(body)),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_wrapper_has_no_place_where_another_loader_reads(place):
    of_numbers = read(PLACES[place](wrapper() + bytes(6)), path="m.joblib")
    assert any("joblib never writes" in problem.detail for problem in of_numbers.problems)
    of_objects = PLACES[place](opcodes(bare("made_up.Thing")))
    assert INVENTED in names_in(of_objects, path="m.joblib")


@pytest.mark.parametrize("name", ["m.pkl", "m.joblib"])
def test_what_follows_another_pickle_is_not_only_for_joblib(name):
    assert INVENTED in names_in(pickled(b"N") + zlib.compress(ALONE), path=name)
