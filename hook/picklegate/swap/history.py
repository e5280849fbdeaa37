"""What earlier conversions have left in the repository, in whichever clone they were made."""

import posixpath
from collections.abc import Sequence
from functools import cached_property

from picklegate.convert.advice import earlier
from picklegate.convert.advice.offers import Offer
from picklegate.convert.read import naming
from picklegate.convert.read.files import Files
from picklegate.swap.index import Index


class History:
    """Reads it from the files themselves, since a fresh clone has no record of past runs."""

    def __init__(self, index: Index, files: Files) -> None:
        self._index = index
        self._files = files

    @cached_property
    def converted_pickles(self) -> dict[str, str]:
        """The pickles whose conversions are tracked, each with one of those.

        A sharded model goes by its name as a single file. The policy lists these pickles too,
        unless an earlier release converted them.
        """
        found = {}
        for path in self._index.entries:
            source = self._source_of(path)
            if source:
                found[source] = path
        return found

    def conversion_of(self, path: str) -> str | None:
        """A tracked file that was converted from an earlier version of this pickle or shard."""
        model = naming.find_index(path, self._files) or path
        return self.converted_pickles.get(naming.unsharded(model))

    def plain_copy_of(self, path: str) -> str | None:
        """The tracked `NAME.plain.pt` of a pickle. It bears no mark, so only its name tells."""
        plain_copy = naming.plain_file(path, None)
        return plain_copy if plain_copy in self._index.entries else None

    def outdated_by(self, offer: Offer) -> list[str]:
        """The files that a conversion overwrites, or that a loader could take in its place."""
        if offer.is_in_place:
            return []
        candidates = [*offer.outputs, *offer.in_the_way]
        if offer.is_pickle_free:
            candidates += self._other_layouts(offer)
            candidates += earlier.signed_outputs(offer.path, self._files)
            candidates += self._companions(candidates)
        # One that is deleted but still in the index would otherwise stay in the next commit.
        return [
            path
            for path in dict.fromkeys(candidates)
            if self._files.exists(path) or path in self._index.entries
        ]

    def unmarked(self, offer: Offer, outdated: Sequence[str]) -> list[str]:
        """Those of the files that do not say that they are conversions of this model."""
        if not outdated:
            return []
        signed = earlier.signed_outputs(offer.path, self._files)
        unsigned = [path for path in outdated if self._files.exists(path) and path not in signed]
        our_json = [path for path in unsigned if earlier.is_our_json(path, self._files)]
        # `picklegate convert` signs nothing, but its JSON vouches for the file of the same name.
        vouched_for = [path.removesuffix(".json") + ".safetensors" for path in our_json]
        return [path for path in unsigned if path not in (*our_json, *vouched_for)]

    def is_from_another_model(self, path: str, offer: Offer) -> bool:
        source = self._source_of(path)
        return source is not None and source != naming.unsharded(offer.path)

    def _source_of(self, path: str) -> str | None:
        """The pickle that a file says it was converted from."""
        if path.endswith(".safetensors"):
            return earlier.model_signed_in(path, self._files)
        is_arguments = posixpath.basename(path) == "training_args.json"
        if is_arguments and earlier.is_our_json(path, self._files):
            return naming.beside(path, "training_args.bin")
        return None

    def _other_layouts(self, offer: Offer) -> list[str]:
        """The same model as one file, and as shards. Retraining can change which it is."""
        single = naming.unsharded(offer.outputs[-1])
        if not single.endswith(".safetensors"):
            return []
        stem, variant = posixpath.splitext(single.removesuffix(".safetensors"))
        paths = [single]
        for index in (f"{single}.index.json", f"{stem}.safetensors.index{variant}.json"):
            paths += [index, *earlier.shards_of(index, self._files)]
        return paths

    def _companions(self, paths: list[str]) -> list[str]:
        """The JSON files that were written with these safetensors files."""
        tensor_files = [path for path in paths if path.endswith(".safetensors")]
        beside = [path.removesuffix(".safetensors") + ".json" for path in tensor_files]
        return [path for path in beside if earlier.is_our_json(path, self._files)]
