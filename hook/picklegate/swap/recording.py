"""Recording conversions in the policy, so that every clone refuses the next pickle.

A pickle that is replaced by files of other names is listed under `no-pickle`. One that is rewritten
under its own name is listed under `weights-only`.
"""

import re
from collections.abc import Iterator, Sequence

from picklegate.convert.read import naming
from picklegate.core.policy import patterns
from picklegate.core.policy.match import Policies
from picklegate.core.policy.model import Policy
from picklegate.gate import scope
from picklegate.gate.check import check_by
from picklegate.gate.project import Project
from picklegate.policy_editing.file import items_of, with_items
from picklegate.policy_editing.patterns import anchored, lasting_pattern, literal_pattern
from picklegate.results import Access
from picklegate.swap.plan import Plan

# The weights that transformers and diffusers save as one file or, once they are large, as shards.
_MAY_BE_SHARDED = re.compile(r"(.*pytorch_model(?:\.\w+)?)\.bin", re.DOTALL)
_SHARD_NUMBERS = re.compile(r"-\d+-of-\d+")


def patterns_to_add(project: Project, policy: Policy, plan: Plan) -> dict[str, list[str]]:
    """The new patterns under each key. None of them makes another tracked file fail."""
    replaced = list(plan.converted_before)
    rewritten: list[str] = []
    new_pickles: list[str] = []
    for swap in plan.swaps:
        if swap.offer.is_in_place:
            rewritten += swap.offer.inputs
        else:
            replaced += map(naming.unsharded, swap.offer.inputs)
        if not swap.offer.is_pickle_free:
            new_pickles += swap.offer.outputs
    chooser = _Chooser(project, policy, swapped=set(plan.paths()))
    chosen = {
        "no-pickle": chooser.choose("no-pickle", list(_with_shards(replaced)), sparing=new_pickles),
        "weights-only": chooser.choose("weights-only", rewritten),
    }
    return {key: found for key, found in chosen.items() if found}


def _with_shards(paths: Sequence[str]) -> Iterator[str]:
    """Each path, and what a shard would be called if the model were saved again as shards."""
    for path in paths:
        yield path
        weights = _MAY_BE_SHARDED.fullmatch(path)
        if weights:
            yield f"{weights[1]}-00001-of-00002.bin"


class _Chooser:
    """Chooses for each path the widest pattern that does no harm."""

    def __init__(self, project: Project, policy: Policy, swapped: set[str]) -> None:
        self._project = project
        self._policy = policy
        self._tracked = scope.tracked(project)
        self._others = [path for path in self._tracked.paths if path not in swapped]

    def choose(self, key: str, paths: Sequence[str], sparing: Sequence[str] = ()) -> list[str]:
        """No pattern matches the files in `sparing`: `epoch_*.pt` would `epoch_3.plain.pt`."""
        present = items_of(self._policy, key)
        unlisted = [path for path in paths if not patterns.matches(present, path)]
        candidates = {path: (lasting_pattern(path), _narrow_pattern(path)) for path in unlisted}
        all_candidates = tuple({pattern for pair in candidates.values() for pattern in pair})
        at_risk = [*sparing, *self._would_fail(key, all_candidates)]
        chosen = []
        for pair in candidates.values():
            harmless = [pattern for pattern in pair if not _matches_any(pattern, at_risk)]
            chosen += harmless[:1]
        return list(dict.fromkeys(chosen))

    def _would_fail(self, key: str, candidates: tuple[str, ...]) -> list[str]:
        """The other tracked files that fail, or cannot be read, under these patterns."""
        matched = [path for path in self._others if patterns.matches(candidates, path)]
        if not matched:
            return []
        trial = Policies(with_items(self._policy, key, candidates))
        report = check_by(self._project, self._tracked._replace(paths=matched), trial, Access())
        return [file.path for file in report.files if file.outcome in ("failed", "not_read")]


def _narrow_pattern(path: str) -> str:
    """A pattern for this one model, however many shards it has."""
    return anchored(_SHARD_NUMBERS.sub("-*-of-*", literal_pattern(path)))


def _matches_any(pattern: str, paths: Sequence[str]) -> bool:
    return any(patterns.matches((pattern,), path) for path in paths)
