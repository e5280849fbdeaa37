"""`picklegate convert`: one checkpoint beside itself, or a folder as a copy."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress

from picklegate.atomic import signals_as_interrupts
from picklegate.commands.parser import Parser, progress, say
from picklegate.convert import libraries, naming, remarks
from picklegate.convert.conversion import Conversion, Settings, way_round
from picklegate.convert.inputs import Files, Source
from picklegate.convert.offers import is_our_json
from picklegate.convert.walk import Blocked
from picklegate.core.errors import Refused, UserError
from picklegate.core.policy.paths import folded
from picklegate.gate.project import Project
from picklegate.shell import Shell
from picklegate.sources import disk, hub_cache


def convert(parser: Parser, arguments: list[str]) -> int:
    _add_arguments(parser)
    args = parser.parse(arguments)
    path = disk.as_typed(args.path)
    settings = Settings(
        to=args.to,
        output=disk.as_typed(args.output) if args.output else None,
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
        parser.error("a folder takes `-o OUT`, the new folder, and no other conversion option")

    with Project(args.policy, no_policy=args.no_policy) as project, signals_as_interrupts():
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
    parser.add_shared("--policy", "--no-policy")


def _convert_folder(project: Project, folder: str, output: str) -> int:
    from picklegate.convert.folder import Export
    from picklegate.gate.run import check
    from picklegate.gate.scope import Scope
    from picklegate.report.totals import policy_in_force
    from picklegate.report.wording import rank

    export = Export(folder, output, project.repository)
    # The gate's paths start from the project's root, and the export's from the folder.
    from_root = {path: project.path_of(os.path.join(folder, path)) for path in export.paths}
    report = check(project, Scope(project.disk_view(), list(from_root.values())))
    judged = {
        verdict.path: verdict._replace(findings=tuple(sorted(verdict.findings, key=rank)))
        for verdict in report.files
    }
    verdicts = {path: judged[from_root[path]] for path in export.paths}
    with progress("converting") as on_bytes:
        export.write(verdicts, on_bytes)

    def command(name: str, paths: Sequence[str]) -> str:
        shell = Shell(project)
        words = [_operand(os.path.join(folder, path)) for path in paths]
        for option, path in project.policy_options(edits=name == "fix"):
            words += [option, shell.argument(path)] if path else [option]
        return shell.picklegate(name, *words)

    say(*export.report(command, can_allow=not project.no_policy))
    say("", f"picklegate: {policy_in_force(report)}")
    return 0 if export.loads_as_source else 1


def _convert_file(project: Project, path: str, settings: Settings) -> int:
    with ExitStack() as resources:
        conversion = _plan(project, path, settings, resources)
        library = libraries.identify_in(conversion.source, conversion.source.paths[0])
        _require_outside_the_cache(conversion, project)
        _require_free(conversion)
        with progress("converting", conversion.byte_count) as on_bytes:
            conversion.write({output: output for output in conversion.outputs}, on_bytes)

    for output in conversion.outputs:
        say(f"Wrote {output} ({os.path.getsize(output):,} bytes)")
    say(*remarks.remarks(conversion, with_edits=True), "")
    say(*remarks.how_to_load(conversion, library))
    if conversion.is_in_place:
        return 0
    if remarks.replaces_inputs(conversion, library):
        say("", *_how_to_swap(conversion, project))
    else:
        say("", "The input is unchanged. Keep it: the result does not stand in for all of it.")
    return 0


def _plan(project: Project, path: str, settings: Settings, resources: ExitStack) -> Conversion:
    """Plan the conversion, or refuse it with the way round, if there is one."""
    try:
        source = Source(path, Files(project.repository), resources, alone=settings.to == "torch")
        return Conversion(source, settings)
    except Refused as refusal:
        ending = "nothing was written"
        if isinstance(refusal, Blocked) and (other := way_round(source, settings, refusal)):
            command = Shell(project).picklegate("convert", _operand(path), *other.arguments())
            ending += f"; for the nearest conversion that works, run: {command}"
        raise Refused(*refusal.args, ending) from None


def _require_outside_the_cache(conversion: Conversion, project: Project) -> None:
    if not hub_cache.repository_folder(os.path.dirname(conversion.first_output)):
        return
    folder = _operand(os.path.dirname(conversion.source.path) or ".")
    raise UserError(
        f"{conversion.first_output} would be in the Hub's cache, which stays untouched",
        "name another place with `-o`, or make a converted copy of the folder: "
        + Shell(project).picklegate("convert", folder, "-o", "converted"),
    )


def _require_free(conversion: Conversion) -> None:
    """Names that differ only in case count as one, so that every system gives the same answer."""
    existing: dict[str, list[str]] = {}
    with suppress(OSError):  # The folder may be new.
        for name in os.listdir(os.path.dirname(conversion.first_output) or "."):
            path = naming.beside(conversion.first_output, name)
            existing.setdefault(folded(path), []).append(path)
    # The JSON comes first: if that is someone's own file, `--force` must not be suggested at all.
    for output in reversed(conversion.outputs):
        for path in existing.get(folded(output), ()):
            problem = _why_not_overwritten(path, conversion)
            if problem:
                raise UserError(f"{path} {problem}")


def _why_not_overwritten(path: str, conversion: Conversion) -> str | None:
    source = conversion.source
    is_input = any(disk.is_same_file(path, each) for each in source.paths)
    if is_input and not conversion.is_equivalent:
        return "is an input, and the result does not stand in for it; choose another `-o`"
    if os.path.isdir(path):
        return "is a folder; choose another name with `-o`"
    # The JSON of a pair leaves it to its safetensors file to name their pickle.
    pair = (path, naming.tensors_file(path, path))
    made_from = next(filter(None, map(source.files.provenance_of, pair)), None)
    if made_from and conversion.has_provenance:
        names = map(os.path.basename, source.paths)
        if not any(map(made_from.is_about, names)):
            return f"is the conversion of {made_from.name}; choose another name with `-o`"
    if conversion.settings.force:
        return None
    if is_input:
        return "is the input; pass `--force` to rewrite it in place"
    if path.endswith(".json") and not source.index and not is_our_json(path, source.files):
        return "exists, and may be your own file; choose another name with `-o`"
    return "exists; choose another name with `-o`, or pass `--force`"


def _how_to_swap(conversion: Conversion, project: Project) -> Iterator[str]:
    """Nothing is offered for files that git ignores, since DVC may be what keeps them."""
    shell = Shell(project)
    inputs = conversion.source.paths
    paths = map(project.path_of, [*inputs, *conversion.outputs])
    fix_makes_the_same = conversion.has_provenance and not conversion.settings.share_tied
    fix_can_run = not project.no_policy and not any(map(disk.is_link, inputs))
    if not all(map(shell.is_addable, paths)):
        yield "The input is unchanged."
    elif fix_makes_the_same and fix_can_run:
        yield "The input is unchanged. To swap the files in git:"
        yield "    " + shell.edit_policy("fix", "--convert", _operand(inputs[0]))
    else:
        yield "The input is unchanged. Add the result to git, and move the input away."


def _operand(location: str) -> str:
    """A path for a command line, so spelled that it is not taken for an option."""
    location = location.replace(os.sep, "/")  # Git Bash would strip backslashes.
    return f"./{location}" if location.startswith("-") else location
