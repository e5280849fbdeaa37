"""Coverage-guided fuzzing of the readers and the conversion planner. Needs atheris.

usage: python tools/fuzz.py CORPUS_FOLDER [-max_total_time=600]

The folder is seeded with the small sample files. Keep each input that it reports as a test.
"""

import shutil
import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["picklegate"]):
    from picklegate.convert.plan import would_convert_to
    from picklegate.core.blobs import BytesBlob
    from picklegate.core.formats import (
        npy,  # noqa: F401
        read_contents,
        sb3,  # noqa: F401
        tars,  # noqa: F401
    )
    from picklegate.core.opcodes import (
        machine,
        skim,  # noqa: F401
    )
    from picklegate.core.records import Limits
    from picklegate.explain.weights_only import ask

LIMITS = Limits(bytes=1 << 24)


def read_every_way(data: bytes) -> None:
    blob = BytesBlob(data)
    machine.BATCH = 4000
    exact = read_contents(blob, LIMITS, exact=True)
    would_convert_to(blob, exact)
    ask(blob, exact)
    machine.BATCH = 7
    fast = read_contents(blob, LIMITS)
    missed = {each.dotted for each in exact.sightings} - {each.dotted for each in fast.sightings}
    assert fast.problems or not missed, f"the fast path missed {missed}"


if __name__ == "__main__":
    corpus = Path(sys.argv[1])
    corpus.mkdir(parents=True, exist_ok=True)
    samples = (Path(__file__).parent.parent / "tests" / "data").glob("*/files/**/*")
    for number, path in enumerate(sorted(samples)):
        if path.is_file() and path.stat().st_size < 12_000:
            shutil.copyfile(path, corpus / f"seed-{number}")
    atheris.Setup([*sys.argv, "-timeout=20"], read_every_way)
    atheris.Fuzz()
