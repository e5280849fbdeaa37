"""Coverage-guided fuzzing: whatever passes is given to the real loaders, which must agree.

usage: python tools/fuzz.py CORPUS_FOLDER [-max_total_time=600]

Needs atheris and tests/interop/requirements.txt. The folder is seeded with the differential tests'
files. Keep each input that it reports as a test.
"""

import sys
from pathlib import Path
from random import Random

import atheris

sys.path.insert(0, str(Path(__file__).parent.parent))
with atheris.instrument_imports(include=["picklegate"]):
    # The reader imports these only when it needs them, which would be too late to instrument them.
    from picklegate.core.formats import compression, npy, streams, tars, zips  # noqa: F401
    from picklegate.core.opcodes import dtypes, fast, joblib, machine  # noqa: F401
    from tests.interop import oracle, test_differential

SUFFIXES = list(oracle.LOADERS)
USUAL_BATCH = machine.BATCH
SHORT_BATCH = 5
SEEDS_OF_EACH_KIND = 30


def compare(given: bytes) -> None:
    """The first byte chooses the loader, and whether the fast paths start at once."""
    if not given:
        return
    choice = given[0]
    data = given[1:]
    suffix = SUFFIXES[choice % len(SUFFIXES)]
    machine.BATCH = USUAL_BATCH if choice < 128 else SHORT_BATCH

    listed = oracle.verdict(data, suffix)
    # A file that lists no name may be text whose package cannot exist, which the oracle reports.
    if listed:
        unlisted = oracle.loaded_events(data, suffix) - listed
        assert not unlisted, f"{suffix}: {unlisted}"


def write_seeds(corpus: Path) -> None:
    corpus.mkdir(parents=True, exist_ok=True)
    random = Random(0)
    for mutate in test_differential.MUTATORS:
        for number in range(SEEDS_OF_EACH_KIND):
            data, suffix = mutate(random)
            choice = bytes([SUFFIXES.index(suffix)])
            (corpus / f"{mutate.__name__}-{number}").write_bytes(choice + data)


if __name__ == "__main__":
    write_seeds(Path(sys.argv[1]))
    atheris.Setup([*sys.argv, "-timeout=20"], compare)
    atheris.Fuzz()
