"""`picklegate convert`"""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack

from picklegate.atomic import signals_as_interrupts
from picklegate.commands.parser import Parser, say
from picklegate.commands.progress import progress
from picklegate.convert.advice import libraries, summary
from picklegate.convert.advice.earlier import is_our_json
from picklegate.convert.advice.fit import fit_of
from picklegate.convert.conversion import Conversion, Settings, leaving_out
from picklegate.convert.inputs import Files, Source
from picklegate.convert.read import naming
from picklegate.convert.walk import Blocked
from picklegate.core.errors import Refused, UserError
from picklegate.gate.project import Project
from picklegate.gate.scope import Scope
from picklegate.results import Options
from picklegate.shell import Shell, git_line
from picklegate.sources import disk
from picklegate.sources.git.repository import Repository

_NOTHING_WRITTEN = "nothing was written"


def main(parser: Parser, arguments: list[str]) -> int:
    _add_arguments(parser)
    args = parser.parse(arguments)
    path = disk.as_typed(args.path)
    output = None
    if args.output:
        output = disk.as_typed(args.output)
    settings = Settings(
        to=args.to,
        output=output,
        key=args.key,
        drop=tuple(args.drop),
        share_tied=args.share_tied,
        force=args.force,
    )
    if not os.path.exists(path):
        raise UserError(f"{path}: no such file; name a checkpoint, a shard index or a folder")
    if settings.to == "torch" and naming.is_index(path):
        parser.error("--to torch takes one checkpoint; name a shard, not the index")
    has_only_an_output = settings.output and settings == Settings(output=settings.output)
    if os.path.isdir(path) and not has_only_an_output:
        parser.error(
            "a folder takes `-o OUT`, the new folder to write, and no other conversion option"
        )

    with Project(args.policy) as project, signals_as_interrupts():
        if settings.output and os.path.isdir(path):
            return _convert_folder(project, path, settings.output)
        return _convert_file(project, path, settings)


def _add_arguments(parser: Parser) -> None:
    parser.add_argument("path", metavar="PATH", help="a checkpoint, a shard index, or a folder")
    parser.add_argument("-o", "--output", metavar="OUT", help="the file, or a folder, to write")
    parser.add_argument(
        "--to",
        choices=("safetensors", "torch"),
        default="safetensors",
        help="safetensors and JSON (the default), or a torch file for weights_only=True",
    )
    parser.add_argument("--key", help="convert this branch alone, such as state_dict")
    parser.add_argument("--drop", action="append", default=[], metavar="KEY", help="leave this out")
    parser.add_argument("--share-tied", action="store_true", help="store tied weights once")
    parser.add_argument("--force", action="store_true", help="overwrite existing outputs")
    parser.add_policy_option()


def _convert_folder(project: Project, folder: str, output: str) -> int:
    from picklegate.convert.folder import Export, lines
    from picklegate.gate import base_policy
    from picklegate.gate.check import check
    from picklegate.report.wording import policy_in_force

    export = Export(folder, output, project.repository)
    # The gate's paths start from the project's root, and the export's from the folder.
    in_folder = {project.path_of(os.path.join(folder, path)): path for path in export.paths}
    scope = Scope(project.disk_view(), list(in_folder))
    report = check(project, scope, Options(base=base_policy.find(project)))
    findings = {
        in_folder[file.path]: file.findings for file in report.failed if file.path in in_folder
    }
    with progress("converting") as on_bytes:
        export.write(findings, on_bytes)

    def command(name: str, paths: Sequence[str]) -> str:
        operands = _operands(os.path.join(folder, path) for path in paths)
        return Shell(project).edit_policy(name, *operands)

    say(*lines(export, output, command))
    # The policy decides what is copied as it is, and a downloaded folder can bring its own.
    say("", f"picklegate: {policy_in_force(report)}")
    return 0 if export.loads_as_source else 1


def _convert_file(project: Project, path: str, settings: Settings) -> int:
    with ExitStack() as resources:
        conversion = _plan(project, path, settings, resources)
        source = conversion.source
        library = libraries.identify_in(source, source.paths[0])
        _require_free(conversion)
        with progress("converting", conversion.byte_count) as on_bytes:
            conversion.write({output: output for output in conversion.outputs}, on_bytes)

    for output in conversion.outputs:
        say(f"Wrote {output} ({os.path.getsize(output):,} bytes)")
    say(*summary.remarks(conversion, with_edits=True), "")
    say(*summary.how_to_load(conversion, library))
    if conversion.is_in_place:
        return 0
    if fit_of(conversion, library).replaces_inputs:
        say("", *_how_to_swap(conversion, project))
    else:
        say("", "The input is unchanged. Keep it: the result does not stand in for all of it.")
    return 0


def _plan(project: Project, path: str, settings: Settings, resources: ExitStack) -> Conversion:
    """Plan the conversion, or refuse it with the way round, if there is one."""
    try:
        source = Source(path, Files(project.repository), resources, alone=settings.to == "torch")
        return Conversion(source, settings)
    except Blocked as blocked:
        trimmed = leaving_out(source, settings, blocked)
        if trimmed is None:
            raise Refused(*blocked.args, _NOTHING_WRITTEN) from None
        words = ["convert", *_operands([path]), *trimmed.settings.arguments()]
        way_round = f"to leave those keys out, run: {Shell(project).picklegate(*words)}"
        raise Refused(*blocked.args, f"{_NOTHING_WRITTEN}; {way_round}") from None
    except Refused as refusal:
        raise Refused(*refusal.args, _NOTHING_WRITTEN) from None


def _require_free(conversion: Conversion) -> None:
    # The JSON comes first: if that is someone's own file, `--force` must not be suggested at all.
    for path in reversed(conversion.outputs):
        if not os.path.lexists(path):
            continue
        problem = _why_not_overwritten(path, conversion)
        if problem:
            raise UserError(f"{path} {problem}")


def _why_not_overwritten(path: str, conversion: Conversion) -> str | None:
    source = conversion.source
    is_input = os.path.exists(path) and any(os.path.samefile(path, each) for each in source.paths)
    if is_input and not conversion.is_equivalent:
        return "is an input, and the result does not stand in for it; choose another `-o`"
    if os.path.isdir(path):
        return "is a folder; choose another name with `-o`"
    if conversion.settings.force:
        return None
    if is_input:
        return "is the input; pass `--force` to rewrite it in place"
    if path.endswith(".json") and not source.index and not is_our_json(path, source.files):
        return "exists, and is no earlier conversion; choose another name with `-o`"
    return "exists; choose another name with `-o`, or pass `--force`"


def _how_to_swap(conversion: Conversion, project: Project) -> Iterator[str]:
    repository = project.repository
    inputs = [project.path_of(location) for location in conversion.source.paths]
    outputs = [project.path_of(location) for location in conversion.outputs]
    if repository is None or not all(map(disk.is_inside, inputs + outputs)):
        yield "The input is unchanged."
        return

    yield "The input is unchanged. Move it away afterwards, or `git add -A` brings it back."
    yield "To swap the files in git:"
    if _is_in_lfs(inputs[0], repository):
        for suffix in (".safetensors", ".plain.pt"):
            if any(path.endswith(suffix) for path in outputs):
                yield f"    git lfs track '*{suffix}'"
                yield "    git add .gitattributes"
    untrack = ["rm", "--cached", "-f", "--ignore-unmatch"]
    yield "    " + git_line(untrack, _operands(conversion.source.paths))
    add = ["add"]
    if repository.ask("ls-files", "--others", "--ignored", "--exclude-standard", "--", *outputs):
        add.append("-f")
    yield "    " + git_line(add, _operands(conversion.outputs))


def _is_in_lfs(path: str, repository: Repository) -> bool:
    return "filter: lfs" in (repository.ask("check-attr", "filter", "--", path) or "")


def _operands(locations: Iterable[str]) -> list[str]:
    """Paths for a command line, so spelled that none is taken for an option."""
    return [os.path.join(".", each) if each.startswith("-") else each for each in locations]
