"""The hash that a `trust` entry holds: of the bytes git records, or of a pointer's content."""

from picklegate.core.errors import ContentMissing, NotAFile, Unreadable
from picklegate.sources.disk import is_inside
from picklegate.sources.pointers import content_sha256
from picklegate.sources.views import DiskView, View


def stored_sha256(view: View, path: str) -> str | None:
    try:
        with view.open(path) as blob:
            return content_sha256(blob.read_at(0, 1024), blob.size()) or blob.sha256()
    except (OSError, Unreadable, NotAFile, ContentMissing):
        return None


def recorded_sha256(view: DiskView, path: str) -> str | None:
    """A checkout can differ from its blob, as when git rewrites a text pickle's line ends."""
    index = view.index
    if index and is_inside(path) and index.find([path]):
        converted = index.repository.ask("hash-object", "--", path)
        if converted == index.listing[path].id:
            return stored_sha256(index, path)
    return stored_sha256(view, path)
