"""Which files `fix --convert` wrote before, and so may replace.

A model is known by its unsharded name, since retraining can shard it or join its shards.
"""

import json
import os
import posixpath
from collections.abc import Iterable
from contextlib import suppress

from picklegate.convert.read import naming
from picklegate.convert.read.files import Files
from picklegate.convert.safetensors import pair
from picklegate.core.errors import Refused
from picklegate.fixes.apply.transaction import Transaction
from picklegate.sources.disk_view import DiskView
from picklegate.sources.view import NOT_OPENED

_LARGEST_HEADER = 100_000_000  # safetensors' own limit


class Earlier:
    def __init__(self, git_dir: str, files: Files, disk: DiskView) -> None:
        self._files, self._disk = files, disk
        self._location = os.path.join(git_dir, "picklegate", "outputs.json")
        # By model and output, every hash that it was written with: each branch has its own.
        self._hashes: dict[str, dict[str, list[str]]] = Files(None).read_json(self._location)

    def saved_again(self) -> list[str]:
        """The pickles, or their indexes, that were swapped before and are back."""
        one_in_each_folder = {posixpath.dirname(model): model for model in self._hashes}.values()
        found = (path for model in one_in_each_folder for path in self._neighbours(model))
        return [path for path in found if self.outputs(path)]

    def outputs(self, source: str) -> dict[str, list[str]]:
        return self._hashes.get(naming.unsharded(source), {})

    def unchanged(self, source: str) -> list[str]:
        """Its outputs that are just as this clone wrote them."""
        written = self.outputs(source)
        return [path for path in written if self._disk.sha256(path) in written[path]]

    def signed(self, source: str) -> list[str]:
        """Its outputs that say so themselves, as they must in another clone, and their index."""
        beside, signature = self._neighbours(source), pair.signature(naming.unsharded(source))
        signed = [p for p in beside if p.endswith(".safetensors") and self._signer(p) == signature]
        indexes = ((path, set(self.shards(path))) for path in beside if naming.is_index(path))
        return signed + [path for path, shards in indexes if shards and shards <= set(signed)]

    def shards(self, index: str) -> list[str]:
        with suppress(Refused):
            return naming.read_index(index, self._files).shards
        return []

    def add(self, source: str, outputs: Iterable[str]) -> None:
        for path in outputs:
            hashes = self._hashes.setdefault(naming.unsharded(source), {}).setdefault(path, [])
            hashes[:] = dict.fromkeys([*hashes, self._disk.sha256(path) or ""])

    def save(self, change: Transaction) -> None:
        change.will_edit(self._location)
        with open(self._location, "w", encoding="utf-8") as file:
            json.dump(self._hashes, file)

    def _neighbours(self, path: str) -> list[str]:
        with suppress(OSError):
            names = os.listdir(self._files.location(posixpath.dirname(path)))
            return [naming.beside(path, name) for name in sorted(names)]
        return []

    def _signer(self, path: str) -> object:
        malformed = (ValueError, LookupError, TypeError, RecursionError)
        with suppress(*NOT_OPENED, *malformed), self._files.open(path) as blob:
            size = min(int.from_bytes(blob.read_at(0, 8), "little"), _LARGEST_HEADER)
            return json.loads(blob.read_at(8, size))["__metadata__"][pair.SIGNATURE_KEY]
        return None
