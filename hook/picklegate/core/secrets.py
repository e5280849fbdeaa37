"""Hugging Face tokens. `check` fails training arguments that hold one, and `convert` masks it.

`Trainer` pickles its arguments whole, `hub_token` among them, and secret scanners skip binary
files.
"""

import re
from collections.abc import Iterable

from picklegate.core.blobs import Blob
from picklegate.core.records import Sighting

# It may stand anywhere in a text, as in `https://me%3Ahf_...@huggingface.co`. An organisation's
# token used to start with `api_org_`.
TOKEN_IN_TEXT = r"(?:hf|api_org)_[A-Za-z0-9]{30,}"

_LARGEST_PICKLE = 1 << 24  # training arguments take a few kilobytes


def are_training_arguments(sightings: Iterable[Sighting], top: str | None, file_name: str) -> bool:
    """Whether a pickle is, or holds, a run's settings. `top` is what made its top-level object."""
    if "training_args" in file_name or (top or "").endswith("Config"):
        return True
    # A subclass can have any name, such as trl's `SFTConfig`, but it keeps this enum.
    return any(each.name.endswith(("Arguments", "HubStrategy")) for each in sightings)


def has_token(blob: Blob, start: int, end: int) -> bool:
    """Whether the pickle that lies from `start` to `end` holds a token."""
    pickle = blob.read_at(start, min(end - start, _LARGEST_PICKLE))
    return re.search(TOKEN_IN_TEXT.encode(), pickle) is not None
