"""What to tell someone who wants to load a file with `torch.load(weights_only=True)`.

`core.weights_only` finds what torch objects to. This adds whether an allowlist would help.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from picklegate.core.blobs import Blob
from picklegate.core.errors import Irregular
from picklegate.core.names import GETATTR, LOAD_FROM_BYTES, LOAD_TYPE, PARTIALS
from picklegate.core.records import Contents, Limits
from picklegate.core.sightings import Sighting
from picklegate.core.uses import danger_of
from picklegate.core.weights_only.allowlist import BLOCKED_MODULES
from picklegate.core.weights_only.assess import Assessment, assess
from picklegate.core.weights_only.layout import is_torch_file
from picklegate.inspect import snippet

# These pass the gate because it follows what they fetch, load or call. Torch would not.
_UNBOUNDED = (GETATTR, LOAD_TYPE, LOAD_FROM_BYTES, *PARTIALS)


class Answer(NamedTuple):
    """Whether torch takes a file, and what it would need to."""

    verdict: Literal["loads", "needs-allowlist", "blocked"]
    reason: str
    objections: tuple[str, ...] = ()  # as the `weights-only` rule words them
    needs: snippet.Needs | None = None  # only with "needs-allowlist"

    @property
    def snippet(self) -> str | None:
        if self.needs is None:
            return None
        return snippet.render(self.needs)


def ask(blob: Blob, contents: Contents, path: str, limits: Limits) -> Answer | None:
    """The answer for a file, or None if nobody would hand it to `torch.load`."""
    if _is_dumped_tensors(contents):
        return _blocked("`pickle.dump` wrote it, and `torch.load` is for `torch.save`")
    if not is_torch_file(contents):
        return None
    assessment = assess(blob, contents, path, limits)
    if not assessment.objections:
        return Answer("loads", "It names only what torch allows by default.")
    objections = tuple(each.clause for each in assessment.objections)
    return _answer_to_refusal(assessment)._replace(objections=objections)


def _is_dumped_tensors(contents: Contents) -> bool:
    names_torch = any(each.module.startswith("torch.") for each in contents.sightings)
    return contents.format == "pickle" and names_torch


def _answer_to_refusal(assessment: Assessment) -> Answer:
    for cause in _blockers(assessment):
        return _blocked(cause)
    names = {each.canonical for each in assessment.unlisted}
    if "pathlib.WindowsPath" in names:
        reason = (
            "No allowlist helps on systems other than Windows: it holds a `WindowsPath`, which"
            " only Windows can create. Convert it, or save each path as `str(path)`."
        )
        return Answer("blocked", reason)
    try:
        needs = snippet.needs_of(assessment.unlisted, assessment.value)
    except Irregular as oddity:
        return _blocked(f"{oddity}; save it again")
    reason = "It loads once these are allowed. Running the snippet imports them, so read it first."
    if "pathlib.PosixPath" in names:
        reason += " Its `PosixPath` does not load on Windows, whatever the allowlist."
    return Answer("needs-allowlist", reason, needs=needs)


def _blockers(assessment: Assessment) -> Iterator[str]:
    """The reasons why no allowlist helps, or only one that would undo the protection."""
    for sighting in assessment.unlisted:
        if not _is_fit_to_allow(sighting):
            yield (
                f"it needs {sighting.dotted}, and allowing that could run any code;"
                " save it again as tensors and plain values"
            )
    for objection in assessment.objections:
        if not objection.allowlist_helps:
            yield f"{objection.clause}; {objection.remedy}"


def _is_fit_to_allow(sighting: Sighting) -> bool:
    if sighting.canonical in _UNBOUNDED or sighting.module in BLOCKED_MODULES:
        return False
    return snippet.can_import(sighting) and not danger_of(sighting)


def _blocked(cause: str) -> Answer:
    return Answer("blocked", f"No allowlist helps: {cause}.")
