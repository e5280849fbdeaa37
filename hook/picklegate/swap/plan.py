"""Decide which pickles `fix --convert` replaces, and what stops it from replacing the others.

A report's preview comes from `plan_swaps` too, so the command that it prints does what it showed.
Planning changes nothing.

Nothing here guesses which of two sets of weights is wanted. An earlier conversion is replaced only
if the user has chosen its pickle, by staging it or by naming it.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import chain, filterfalse
from typing import NamedTuple

from picklegate import provenance
from picklegate.convert import naming
from picklegate.convert.conversion import Settings
from picklegate.convert.inputs import Files
from picklegate.convert.offers import Adviser, Offer, fails_under, is_our_json, leaves_no_choice
from picklegate.core.errors import UserError
from picklegate.core.policy.paths import folded
from picklegate.gate.project import Project
from picklegate.results import Verdict
from picklegate.sources import disk, hub_cache
from picklegate.sources.view import NOT_OPENED
from picklegate.swap.index import Index


class Swap(NamedTuple):
    """One conversion, which takes the place of its pickle and of any earlier conversion."""

    offer: Offer
    outdated: tuple[str, ...] = ()  # the earlier files, which are replaced or deleted
    keeps_pickle: bool = False  # the pickle is still needed, so only its conversion is renewed
    needs_lfs: tuple[str, ...] = ()  # outputs to put in Git LFS, because the pickle is there

    @property
    def paths(self) -> list[str]:
        return list(dict.fromkeys([*self.offer.inputs, *self.offer.outputs, *self.outdated]))

    @property
    def deleted(self) -> list[str]:
        staying = set(self.offer.outputs)
        if self.keeps_pickle:
            staying.update(self.offer.inputs)
        return [path for path in self.paths if path not in staying]

    @property
    def summary(self) -> str:
        if self.keeps_pickle:
            return f"{self.offer.summary}, and the pickle stays"
        return self.offer.summary


class Obstacle(NamedTuple):
    """Why a conversion that is called for cannot be made."""

    path: str  # the pickle, or its shard index
    inputs: tuple[str, ...]
    cause: str


class Plan(NamedTuple):
    swaps: list[Swap]
    obstacles: list[Obstacle]
    ignored: list[Offer]  # not made, since the pickle is no business of git's


def plan_swaps(
    project: Project,
    verdicts: Iterable[Verdict],
    adviser: Adviser,
    named: Collection[str] | None = None,
) -> Plan:
    """What `fix --convert` does with these files, of which the user has `named` some, or all."""
    verdicts = [each for each in verdicts if each.outcome in ("passed", "failed")]
    if named is None:
        named = {each.path for each in verdicts}
    planner = _Planner(project, adviser, named)
    for verdict in verdicts:
        planner.consider(verdict)
    return planner.finish()


class _Planner:
    """First chooses a conversion for each model, and then asks git about all of them at once."""

    def __init__(self, project: Project, adviser: Adviser, named: Collection[str]) -> None:
        staged = project.git_view()
        self._adviser = adviser
        self._named = named
        self._index = Index(staged.repository)
        self._on_disk = Files(staged.repository, project.root)
        self._staged = Files(staged.repository, project.root, staged)
        self._swaps: list[Swap] = []
        self._obstacles: dict[str, Obstacle] = {}  # by path
        self._settled: set[str] = set()  # the inputs of the swaps
        self._forced: set[str] = set()  # the pickles that the policy leaves no other way to pass
        self._tracked_by_folder = defaultdict(list)
        for path in self._index.entries:
            self._tracked_by_folder[path.rpartition("/")[0]].append(path)
        # Each shard of a model asks the same questions.
        self._made_from = cache(
            lambda path: self._on_disk.provenance_of(path) or self._staged.provenance_of(path)
        )
        self._neighbours = cache(self._list_folder)

    def consider(self, verdict: Verdict) -> None:
        path = verdict.path
        if leaves_no_choice(verdict):
            self._forced.add(path)
        is_stale = fails_under(verdict, ["stale-conversion"])
        is_candidate = is_stale or (verdict.contents.has_pickle and not verdict.dvc_pointer)
        if path in self._settled or not is_candidate:
            return
        model = self._on_disk.find_index(path) or path
        if model in self._obstacles:
            obstacle = self._obstacles[model]
            self._obstacles[model] = obstacle._replace(inputs=(*obstacle.inputs, path))
            return
        try:
            swap = self._choose(verdict, is_stale=is_stale)
        except UserError as error:
            cause = str(error).removeprefix(f"{path}: ")
            self._obstacles[model] = Obstacle(model, (path,), cause)
            return
        if swap:
            self._swaps.append(swap._replace(outdated=self._outdated_by(swap.offer)))
            self._settled.update(swap.offer.inputs)

    def _choose(self, verdict: Verdict, *, is_stale: bool) -> Swap | None:
        """A pickle that was converted before is converted the same way, since code reads that."""
        offer = self._adviser.replacement(verdict)
        earlier = self._conversions_of(verdict.path)
        if verdict.path in self._forced and not is_stale:
            # Release 0.3.0 left a plain copy unmarked, and listed its pickle under `no-pickle`.
            is_in_place = offer is not None and offer.is_in_place
            plain_copy = naming.plain_file(verdict.path)
            has_plain_copy = plain_copy in self._index.entries and not is_in_place
            earlier = [plain_copy] if has_plain_copy else []
        elif verdict.path not in self._named and not is_stale:
            earlier = []
        if not earlier:
            return offer and Swap(offer)

        settings = Settings()
        if all(path.endswith(provenance.PLAIN_TORCH_SUFFIX) for path in earlier):
            settings = Settings("torch")
        again = self._adviser.attempt(verdict, settings)
        if again is None or again.settings.drop:
            raise UserError(
                f"{earlier[0]} cannot be made from it again; `picklegate convert` says why"
            )
        # Where both forms are committed and nothing speaks against the pickle, both are in use.
        has_both = offer is None and all(map(self._index.is_committed, [verdict.path, *earlier]))
        keeps_pickle = has_both or again.covers != "everything"
        if keeps_pickle and not is_stale:
            return None  # That would clear no finding.
        return Swap(again, keeps_pickle=keeps_pickle)

    # What earlier conversions have left, in whichever clone they were made

    def _outdated_by(self, offer: Offer) -> tuple[str, ...]:
        """The files that a conversion overwrites, or that a loader could take in its place."""
        if offer.is_in_place:
            return ()
        earlier = self._earlier_outputs(offer)
        taken = set(map(_as_one_file, [*offer.outputs, *earlier]))
        neighbours = self._neighbours(os.path.dirname(offer.path))
        return tuple(
            path for path in neighbours if _as_one_file(path) in taken and path not in offer.inputs
        )

    def _earlier_outputs(self, offer: Offer) -> set[str]:
        """A model's marked conversions, with the JSON files and the indexes that go with them."""
        marked = {path for pickle in offer.inputs for path in self._conversions_of(pickle)}
        beside = map(naming.json_file, marked)
        json_files = [path for path in beside if is_our_json(path, self._staged)]
        indexes = filter(None, map(self._staged.find_index, marked))
        return {*marked, *indexes, *json_files}

    def _conversions_of(self, pickle: str) -> list[str]:
        """The files that say they were converted from some version of this pickle."""
        folder, name = os.path.split(pickle)
        model = provenance.model_of(name)
        conversions = []
        for path, its_model in self._neighbours(folder).items():
            made_from = self._made_from(path) if its_model == model else None
            if made_from and made_from.is_about(name):
                conversions.append(path)
        return conversions

    def _list_folder(self, folder: str) -> dict[str, str]:
        """The files that could be conversions, with their models. Those in the index come first."""
        paths = list(self._tracked_by_folder[folder])
        with suppress(OSError):  # A sparse checkout leaves folders out.
            names = sorted(os.listdir(self._on_disk.location(folder)))
            paths += [f"{folder}/{name}" if folder else name for name in names]
        return {
            path: provenance.model_of(path)
            for path in paths
            if path.lower().endswith(provenance.SUFFIXES)
        }

    # Whether each conversion can be made here

    def finish(self) -> Plan:
        plan = Plan([], list(self._obstacles.values()), [])
        if not self._swaps:
            return plan
        inside = [path for swap in self._swaps for path in swap.paths if self._is_inside(path)]
        ignored = self._index.ignored(inside)
        swaps = []
        for swap in self._swaps:
            # However its pickle stands with git, a tracked conversion must be able to follow it.
            renews_tracked = any(path in self._index.entries for path in swap.outdated)
            is_ignored = not ignored.isdisjoint(swap.offer.inputs)
            if (is_ignored and not renews_tracked) or not self._is_inside(swap.offer.path):
                plan.ignored.append(swap.offer)
                continue
            if is_ignored and self._on_disk.exists(".dvc"):
                swap = swap._replace(keeps_pickle=True)  # It may be an output that DVC expects.
            swaps.append(_keeping_spellings(swap))

        attributes = self._index.attributes(inside, ["filter"])
        filters = {path: found["filter"] for path, found in attributes.items()}
        claims = Counter(name for swap in swaps for name in _claimed_by(swap.offer))
        for swap in swaps:
            offer = swap.offer
            if filters[offer.inputs[0]] == "lfs":
                # The outputs follow their pickle there, but JSON is better as text.
                binary = [path for path in offer.outputs if not path.endswith(".json")]
                outside = [path for path in binary if filters[path] != "lfs"]
                swap = swap._replace(needs_lfs=tuple(outside))
            objections = chain(
                self._objections_from_disk(swap, claims),
                self._objections_from_git(swap, ignored, filters),
                self._files_in_the_way(swap),
            )
            if cause := next(objections, None):
                plan.obstacles.append(Obstacle(offer.path, offer.inputs, cause))
            else:
                plan.swaps.append(swap)
        return plan

    def _is_inside(self, path: str) -> bool:
        """Whether a file is in the work tree, and not in a cache of the Hub's that lies there."""
        folder = os.path.dirname(self._on_disk.location(path))
        return self._index.can_hold(path) and not hub_cache.repository_folder(folder)

    def _objections_from_disk(self, swap: Swap, claims: Counter[str]) -> Iterator[str]:
        for path in reversed(swap.offer.outputs):
            if claims[_as_one_file(path)] > 1:
                shared = naming.as_one_file(path)
                yield f"another pickle would become {shared} too; delete or rename one of them"

        outputs = {folded(path): path for path in swap.offer.outputs}
        for path in swap.paths:
            location = self._on_disk.location(path)
            if disk.is_link(location):
                yield f"{path} is a link; convert the file that it leads to"
            if os.path.isdir(location):
                yield f"the folder {path} is in the way; move it first"
            output = outputs.get(folded(path), path)
            if output != path and disk.is_same_file(location, self._on_disk.location(output)):
                yield f"{path} and {output} are one file here; settle on one name with `git mv`"

        # Whoever follows a job's report has a clone of their own.
        if not os.environ.get("GITHUB_ACTIONS"):
            for path in filterfalse(self._has_content, swap.offer.inputs):
                yield f"the content of {path} is not on disk; check it out or fetch it"

    def _objections_from_git(
        self, swap: Swap, ignored: set[str], filters: dict[str, str]
    ) -> Iterator[str]:
        for path in swap.offer.outputs:
            if path in ignored:
                yield f"git would ignore {path}; change .gitignore, so that it can be committed"
        for path in filter(self._index.hides_changes, swap.paths):
            yield f"{path} is marked skip-worktree or assume-unchanged in git; clear the mark"
        for path in swap.needs_lfs:
            if filters[path] != "unspecified":
                yield f"it is in Git LFS, but a `filter` attribute keeps {path} out; remove that"

    def _files_in_the_way(self, swap: Swap) -> Iterator[str]:
        inputs = swap.offer.inputs
        present = [path for path in swap.outdated if self._on_disk.exists(path)]
        earlier = self._earlier_outputs(swap.offer)
        # A file that shows no mark gives way only to a new pickle, and only if the policy refuses
        # that pickle, or the mark may be in content that this clone has not fetched.
        is_forced = not self._forced.isdisjoint(inputs)
        is_fetched = all(map(self._has_content, present))
        for path in filterfalse(earlier.__contains__, present):
            if made_from := self._made_from(path):
                yield f"{path} is in the way, and was made from {made_from.name}; rename one"
            # `model.json` beside `model.pt` is often the model's own config.
            is_any_json = path.endswith(".json") and not path.endswith("training_args.json")
            if is_any_json and not naming.is_index(path) and not is_our_json(path, self._on_disk):
                yield f"{path} is in the way, and may be your own file; rename one of the two"
            if (is_fetched and not is_forced) or all(map(self._index.is_as_committed, inputs)):
                yield f"{path} is in the way; delete whichever of the two you do not want"

        is_named = any(path in self._named for path in inputs)
        if swap.outdated and not is_named and not any(map(self._index.has_staged_changes, inputs)):
            first = swap.outdated[0]
            yield f"that would replace {first}; if you want that, stage the pickle or name it"

    def _has_content(self, path: str) -> bool:
        try:
            with self._on_disk.open(path):
                return True
        except NOT_OPENED:
            return False


def _as_one_file(path: str) -> str:
    """What a model's shards, its index and its single file have in common, in any case."""
    name = os.path.basename(naming.as_one_file(path))
    return folded(naming.beside(path, provenance.unsharded(name)))


def _keeping_spellings(swap: Swap) -> Swap:
    """Write `Model.safetensors` again under that name, since some systems ignore its case.

    Shards keep their own names, which their index gives.
    """
    if len(swap.offer.inputs) > 1:
        return swap
    spellings = {folded(path): path for path in reversed(swap.outdated)}
    outputs = tuple(spellings.get(folded(path), path) for path in swap.offer.outputs)
    return swap._replace(offer=swap.offer._replace(outputs=outputs))


def _claimed_by(offer: Offer) -> set[str]:
    if offer.is_in_place:
        return set()
    return set(map(_as_one_file, offer.outputs))
