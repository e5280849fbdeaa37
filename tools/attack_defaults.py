"""Attack the default presets' promise for a while: `python -m tools.attack_defaults FOLDER`.

It needs the interop tier's requirements. Each pickle that breaks the promise, or crashes a loader,
is saved in FOLDER under its seed. The exit code is 1 if the promise was broken.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

from tests.interop.watching import attack


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--first-seed", type=int, default=0)
    args = parser.parse_args()

    outcome = attack(range(args.first_seed, sys.maxsize), args.seconds)
    print(f"{outcome.attempts:,} attempts")
    print(f"{outcome.loaded:,} pickles passed and were loaded")
    print(f"{outcome.files:,} files passed and were given to the four loaders")
    args.folder.mkdir(parents=True, exist_ok=True)
    for label, found in (("breach", outcome.breaches), ("crash", outcome.crashes)):
        for each in found:
            (args.folder / f"{label}-{each.seed}.pkl").write_bytes(each.data)
        first_seeds = {each.what: each.seed for each in reversed(found)}
        for what, count in Counter(each.what for each in found).most_common():
            print(f"{label}: {what} ({count} times, first with seed {first_seeds[what]})")
    if outcome.breaches:
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
