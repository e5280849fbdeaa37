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
    from picklegate.core.formats.containers import npy, sb3, tars  # noqa: F401
    from picklegate.core.formats.streams import nested  # noqa: F401
    from picklegate.core.opcodes import machine, memory, quick, skim  # noqa: F401
    from tests.interop import oracle, test_differential

SUFFIXES = list(oracle.LOADERS)
USUAL_BATCH = machine.BATCH


def compare(given: bytes) -> None:
    """The first byte chooses the loader, and whether the fast paths start at once."""
    if given:
        data, suffix = given[1:], SUFFIXES[given[0] % len(SUFFIXES)]
        machine.BATCH = USUAL_BATCH if given[0] < 128 else 5
        listed = oracle.verdict(data, suffix)
        # docs/guarantees.md: text that names a module, and then breaks off, is no pickle.
        if listed:
            unlisted = oracle.loaded_events(data, suffix) - listed
            assert not unlisted, f"{suffix}: {unlisted}"


if __name__ == "__main__":
    corpus = Path(sys.argv[1])
    corpus.mkdir(parents=True, exist_ok=True)
    random = Random(0)
    makers = [each for name, each in vars(test_differential).items() if name.startswith("mutated_")]
    for number, (data, suffix) in enumerate(make(random) for make in makers * 30):
        (corpus / f"seed-{number}").write_bytes(bytes([SUFFIXES.index(suffix)]) + data)
    atheris.Setup([*sys.argv, "-timeout=20"], compare)
    atheris.Fuzz()
