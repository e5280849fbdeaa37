"""`picklegate fix`"""

import argparse
import os
from collections import Counter
from collections.abc import Iterator, Sequence

from picklegate.commands import check, editing
from picklegate.commands.parser import Parser, say
from picklegate.commands.progress import progress
from picklegate.core.errors import Refused, UserError
from picklegate.core.policy.match import Policies
from picklegate.escape import shell_line
from picklegate.fixes.apply.swap import ATTRIBUTES, Swapper
from picklegate.fixes.apply.transaction import transaction
from picklegate.fixes.shell import Shell
from picklegate.fixes.suggest.examiner import Examiner
from picklegate.fixes.suggest.fixer import Fixer, describe_swap
from picklegate.gate import policy_choice, scope
from picklegate.gate.check import check_by
from picklegate.gate.project import Project
from picklegate.gate.scope import Scope
from picklegate.policy_editing import render
from picklegate.policy_editing.file import PolicyFile
from picklegate.report.wording import counted
from picklegate.results import Options
from picklegate.sources.disk import is_inside


def main(parser: Parser, arguments: list[str]) -> int:
    parser.add_argument(
        "paths", nargs="*", metavar="PATH", help="default: what is staged, or else --all"
    )
    parser.add_argument("--all", action="store_true", help="every tracked file")
    parser.add_argument(
        "--convert", action="store_true", help="first replace the pickles that nothing needs"
    )
    parser.add_argument("--dry-run", action="store_true", help="say what it would do")
    parser.add_policy_option()
    check.add_shared_options(parser)
    args = parser.parse(arguments)
    if args.paths and args.all:
        parser.error("paths cannot be combined with --all")
    with Project(args.policy) as project, editing.open_policy(project) as file:
        if args.convert and project.repository is None:
            raise UserError(
                "`fix --convert` swaps files in git, and this is not a repository;"
                " `picklegate convert FOLDER -o OUT` makes a converted copy"
            )
        return _fix(project, file, args)


def _fix(project: Project, file: PolicyFile, args: argparse.Namespace) -> int:
    options = Options(base_policy=args.base_policy, access=check.access(args))
    project.grant(options.access)
    settled, chosen, _ = policy_choice.settle(project, _scope(project, args), options)
    policies = Policies(file.policy, settled.base)
    swapper = Swapper(project) if args.convert else None
    if swapper:
        swapper.plan(
            [*chosen.paths, *(() if args.paths else swapper.earlier.saved_again())], policies
        )
    swapped = swapper.paths() if swapper else []
    rest = chosen._replace(paths=sorted(set(chosen.paths).difference(swapped)))

    examiner = Examiner(project, chosen.view)
    report = check_by(project, rest, policies, options.access, examiner.on_read)
    fixer = examiner.fixer(report)
    file.add_all("presets", fixer.presets)
    file.add_all("allow", fixer.entries)
    source = file.policy.source
    stages_policy = bool(project.repository) and is_inside(source) and file.policy.text is not None
    stages_policy &= bool(file.changes) or project.is_untracked(source)
    _refuse_unstaged_edits(project, [*swapped, *fixer.admitted], source)

    remarks: list[str] = []
    if not args.dry_run and project.repository and (swapped or stages_policy):
        with transaction(project.repository) as change, progress("converting") as on_bytes:
            remarks += swapper.apply(change, on_bytes) if swapper and swapped else ()
            if file.changes:
                change.will_edit(project.location(source))
                file.save()
            change.stage([*swapped, *[source] * stages_policy])
    elif not args.dry_run and file.changes:
        file.save()

    say(*_swaps_made(project, swapper, args.dry_run, remarks))
    has_more = bool(swapped or (swapper and swapper.passed_over))
    say(*_additions(fixer, source, stages_policy, args.dry_run, has_more))
    if not args.dry_run and swapped:
        rest = rest._replace(paths=[*rest.paths, *_found(rest, swapped)])
    if args.dry_run:
        say(f"Afterwards, the check would say{' of the other files' if swapped else ''}:")
    after = Policies(file.policy, settled.base)
    report = check_by(project, rest, after, options.access, examiner.on_read)
    return check.show(examiner.with_fixes(report, check.operands(project, chosen, args)), args)


def _scope(project: Project, args: argparse.Namespace) -> Scope:
    if args.paths:
        return scope.named(project, args.paths)
    staged = None if args.all else scope.staged(project)
    return staged if staged and staged.changed else scope.tracked(project)


def _found(chosen: Scope, paths: Sequence[str]) -> list[str]:
    """In batches that a command line can hold."""
    batches = (paths[start : start + 100] for start in range(0, len(paths), 100))
    return [path for batch in batches for path in chosen.view.find(batch)]


def _refuse_unstaged_edits(project: Project, paths: Sequence[str], policy: str) -> None:
    """What is staged is what will be committed, and what is on disk is what would be changed."""
    if project.repository is None:
        return
    # Unlike `git diff`, this does not write to the index.
    status = project.repository.run("--no-optional-locks", "status", "-z", "-uno", "--no-renames")
    edited = {row[3:]: row[0] != " " for row in status.split("\0") if row[1:2].strip()}
    # After a refused `commit -a` a checkpoint is edited, and has no staged change to be lost.
    differing = [
        path
        for path in dict.fromkeys((*paths, policy))
        if path in edited and (edited[path] or path in (policy, ATTRIBUTES))
    ]
    if differing:
        command = Shell(project).git("add", path=differing[0])
        raise Refused(
            *(f"{path}: its staged and working copies differ" for path in differing[:10]),
            f"nothing was changed; undo the edits, or stage them: {command}",
        )


def _swaps_made(
    project: Project, swapper: Swapper | None, is_dry: bool, remarks: list[str]
) -> Iterator[str]:
    if swapper is None:
        return
    yield from (f"warning: {each}" for each in swapper.passed_over)
    if swapper.swaps:
        yield "Would convert and stage:" if is_dry else "Converted and staged:"
    for what, count in Counter(describe_swap(swap.offer) for swap in swapper.swaps).items():
        yield f"    {what} ({counted(count, 'file')})"
    yield from (f"    {remark}" for remark in dict.fromkeys(remarks))
    if swapper.originals:
        yield "Run this again whenever they are saved anew, or the conversions go stale."
        shell = Shell(project)
        folder = shell.argument(project.path_of(swapper.originals))
        yield "The originals were moved into the git directory. To get them back:"
        yield "    " + shell_line(["cp", "-R", os.path.join(folder, "."), shell.argument(".")])


def _additions(
    fixer: Fixer, source: str, is_staged: bool, is_dry: bool, has_more: bool
) -> Iterator[str]:
    if lines := render.additions(fixer.presets, fixer.entries):
        then = (", and stage it" if is_dry else ", and staged it") if is_staged else ""
        yield f"{'Would add' if is_dry else 'Added'} to {source}{then}:"
        yield from (f"    {line}" for line in lines)
    elif is_staged:
        yield f"Would stage {source}." if is_dry else f"Staged {source}."
    elif not has_more:
        yield "There was nothing for `fix` to change."
    if fixer.called:
        yield "Loading calls these, with arguments from the file, so be sure of what they do:"
        yield from (f"    {name}" for name in sorted(fixer.called))
    if len(fixer.entries) > len(fixer.called):
        which = "the other names" if fixer.called else "these names"
        yield f"Loading only stores {which}, or creates them and fills in their data."
    yield ""
