"""`picklegate convert`"""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack

from picklegate.commands.parser import Parser, say
from picklegate.commands.progress import progress
from picklegate.convert.advice import libraries as loaders
from picklegate.convert.advice import offers, summary
from picklegate.convert.conversion import Conversion, Settings, Source, is_our_json, leaving_out
from picklegate.convert.read import naming
from picklegate.convert.read.files import Files
from picklegate.convert.safetensors.write import signals_as_interrupts
from picklegate.convert.walk import Blocked
from picklegate.core.errors import Refused, UserError
from picklegate.fixes.shell import Shell, git_line
from picklegate.gate.project import Project
from picklegate.gate.scope import Scope
from picklegate.results import Options
from picklegate.sources import disk


def main(parser: Parser, arguments: list[str]) -> int:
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
    args = parser.parse(arguments)
    path, output = disk.as_typed(args.path), disk.as_typed(args.output) if args.output else None
    settings = Settings(args.to, output, args.key, tuple(args.drop), args.share_tied, args.force)
    if not os.path.exists(path):
        raise UserError(f"{path}: no such file; name a checkpoint, a shard index or a folder")
    if settings.to == "torch" and naming.is_index(path):
        parser.error("--to torch takes one checkpoint; name a shard, not the index")
    if os.path.isdir(path) and (output is None or settings != Settings(output=output)):
        parser.error(
            "a folder takes `-o OUT`, the new folder to write, and no other conversion option"
        )

    with Project(args.policy) as project, signals_as_interrupts():
        if output and os.path.isdir(path):
            return _convert_folder(project, path, output)
        return _convert_file(project, path, settings)


def _convert_folder(project: Project, folder: str, output: str) -> int:
    from picklegate.convert.folder import Export
    from picklegate.gate.check import check

    export = Export(folder, output, project.repository)
    paths = {project.path_of(os.path.join(folder, path)): path for path in export.paths}
    report = check(project, Scope(project.disk_view(), list(paths)), Options())
    findings = {paths[file.path]: file.findings for file in report.failed if file.path in paths}
    with progress("converting") as on_bytes:
        export.write(findings, on_bytes)
    say(*export.report(output))
    return 1 if export.left_out else 0


def _convert_file(project: Project, path: str, settings: Settings) -> int:
    with ExitStack() as resources:
        try:
            source = Source(
                path, Files(project.repository), resources, alone=settings.to == "torch"
            )
            conversion = Conversion(source, settings)
        except Blocked as blocked:
            raise Refused(
                *blocked.args, _way_round(project, path, source, settings, blocked)
            ) from None
        except Refused as refusal:
            raise Refused(*refusal.args, "nothing was written") from None
        loader = offers.identify(source, source.paths[0])
        _require_free(conversion)
        with progress("converting", conversion.byte_count) as on_bytes:
            conversion.write({each: each for each in conversion.outputs}, on_bytes)
    say(*(f"Wrote {each} ({os.path.getsize(each):,} bytes)" for each in conversion.outputs))
    say(*summary.remarks(conversion), "", *summary.how_to_load(conversion, loader))
    if set(source.paths).isdisjoint(conversion.outputs):
        say("", *_how_to_swap(conversion, project, loaders.stands_in(loader, conversion)))
    return 0


def _way_round(
    project: Project, path: str, source: Source, settings: Settings, blocked: Blocked
) -> str:
    trimmed = leaving_out(source, settings, blocked)
    if trimmed is None:
        return "nothing was written"
    line = Shell(project).picklegate("convert", *_operands([path]), *trimmed.settings.arguments())
    return f"nothing was written; to leave those keys out, run: {line}"


def _require_free(conversion: Conversion) -> None:
    source, force = conversion.source, conversion.settings.force
    # The JSON first: if that is someone's own file, `--force` must not be suggested at all.
    for path in filter(os.path.lexists, reversed(conversion.outputs)):
        is_input = os.path.exists(path) and any(os.path.samefile(path, p) for p in source.paths)
        if is_input and conversion.is_equivalent:
            problem = None if force else "is the input; pass `--force` to rewrite it in place"
        elif is_input:
            problem = "is an input, and the result does not stand in for it; choose another `-o`"
        elif os.path.isdir(path):
            problem = "is a folder; choose another name with `-o`"
        elif force:
            problem = None
        elif path.endswith(".json") and not source.index and not is_our_json(path, source.files):
            problem = "exists, and is no earlier conversion; choose another name with `-o`"
        else:
            problem = "exists; choose another name with `-o`, or pass `--force`"
        if problem:
            raise UserError(f"{path} {problem}")


def _operands(locations: Iterable[str]) -> list[str]:
    return [os.path.join(".", each) if each[0] == "-" else each for each in locations]


def _how_to_swap(conversion: Conversion, project: Project, replaces_input: bool) -> Iterator[str]:
    inputs, repository = conversion.source.paths, project.repository
    if not replaces_input:
        yield "The input is unchanged. Keep it: the result does not stand in for all of it."
        return
    paths = [project.path_of(each) for each in (*inputs, *conversion.outputs)]
    if repository is None or not all(map(disk.is_inside, paths)):
        yield "The input is unchanged."
        return
    yield "The input is unchanged. Move it away afterwards, or `git add -A` brings it back."
    yield "To swap the files in git:"
    if "filter: lfs" in (repository.ask("check-attr", "filter", "--", paths[0]) or ""):
        for suffix in (".safetensors", ".plain.pt"):
            if any(each.endswith(suffix) for each in conversion.outputs):
                yield f"    git lfs track '*{suffix}'"
                yield "    git add .gitattributes"
    yield "    " + git_line(["rm", "--cached", "-f", "--ignore-unmatch"], _operands(inputs))
    is_ignored = repository.ask(
        "ls-files", "-oi", "--exclude-standard", "--", *paths[len(inputs) :]
    )
    yield "    " + git_line(["add", "-f"] if is_ignored else ["add"], _operands(conversion.outputs))
