"""`picklegate convert`"""

import os
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack

from picklegate.commands import Parser, say
from picklegate.commands.progress import progress
from picklegate.convert import naming
from picklegate.convert.job import Conversion, Settings
from picklegate.convert.loaders import is_resume_state
from picklegate.core.blobs import Blob
from picklegate.core.errors import UserError
from picklegate.fixes.shell import git_line
from picklegate.gate.project import Project
from picklegate.sources import disk, pointers


def main(parser: Parser, arguments: list[str]) -> int:
    parser.add_argument("path", metavar="PATH", help="a checkpoint, or a sharded model's index")
    parser.add_argument("-o", "--output", metavar="OUT", help="the file, or a folder, to write")
    parser.add_argument("--key", help="convert this branch alone, such as state_dict")
    parser.add_argument("--drop", action="append", default=[], metavar="KEY", help="leave this out")
    parser.add_argument("--share-tied", action="store_true", help="store tied weights once")
    parser.add_argument("--force", action="store_true", help="overwrite existing outputs")
    args = parser.parse(arguments)
    source, output = disk.as_typed(args.path), args.output and disk.as_typed(args.output)
    settings = Settings(output, args.key, args.drop, args.share_tied, args.force)

    with Project() as project, ExitStack() as resources:
        conversion = Conversion(source, settings, lambda path: _open(project, path), resources)
        conversion.on_bytes = resources.enter_context(progress("converting", conversion.byte_count))
        if threading.current_thread() is threading.main_thread():
            # Being terminated cleans up as Ctrl-C does.
            previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
            resources.callback(signal.signal, signal.SIGTERM, previous)
        conversion.write()
        resources.close()
        say(*_what_was_written(conversion, settings), "", *_how_to_load(conversion))
        say(*_how_to_swap(conversion, project))
    return 0


def _open(project: Project, location: str) -> Blob:
    if not os.path.exists(location) or os.path.isdir(location):
        raise UserError(f"{location}: no such file; name a checkpoint, or a sharded model's index")
    stored = disk.open_regular(location)
    return pointers.open_content(stored, project.path_of(location), project.repository)


def _what_was_written(conversion: Conversion, settings: Settings) -> Iterator[str]:
    for path in conversion.outputs:
        yield f"Wrote {path} ({os.path.getsize(path):,} bytes)"
    stored = "stored once" if settings.share_tied else "each has a copy; --share-tied stores one"
    for key, first in conversion.tied.items():
        yield f"tied: {key} is the same tensor as {first} ({stored})"
    for part, plan in conversion.plans.items():
        yield from (f"left out: {name}" for name in plan.dropped)
        yield from (f"masked, as it may be a secret: {name}" for name in plan.masked)
        if plan.masked:
            yield f"warning: {part.source} still holds it; if that was shared, revoke the secret"
        yield from (f"note: {note}" for note in plan.notes)
        if is_resume_state(part.source.replace(os.sep, "/")):
            yield "warning: a Trainer resumes only from the pickle, so keep that if you need it"


def _how_to_load(conversion: Conversion) -> Iterator[str]:
    yield "Load it with:"
    first, plan = next(iter(conversion.plans.items()))
    keeps_its_name = os.path.basename(first.tensors_file).startswith("model")
    if naming.is_transformers_weights(first.source) and keeps_its_name:
        folder = os.path.dirname(first.tensors_file) or "."
        yield f"    model = transformers.AutoModel.from_pretrained({folder!r})"
        return
    if first.tensors_file in conversion.outputs:
        library = "torch" if any(each.is_torch for each in plan.tensors.values()) else "numpy"
        yield f"    from safetensors.{library} import load_file"
        yield f"    tensors = load_file({first.tensors_file!r})"
    if first.json_file in conversion.outputs:
        yield "    import json"
        yield f"    values = json.load(open({first.json_file!r}))"


def _how_to_swap(conversion: Conversion, project: Project) -> Iterator[str]:
    def paths(locations: Iterable[str]) -> list[str]:
        return [os.path.join(".", each) if each[0] == "-" else each for each in locations]

    yield ""
    yield "The input is unchanged. To swap the files in git:"
    repository = project.repository
    if repository and "filter: lfs" in (
        repository.ask("check-attr", "filter", "--", project.path_of(conversion.inputs[0])) or ""
    ):
        yield "    git lfs track '*.safetensors'"
        yield "    git add .gitattributes"
    yield "    " + git_line(["rm", "--cached", "-f", "--ignore-unmatch"], paths(conversion.inputs))
    yield "    " + git_line(["add"], paths(conversion.outputs))
