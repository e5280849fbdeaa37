"""`picklegate fix`: convert what can be converted, and add what the rest need to the policy.

In a repository, each run makes all of its changes to the files, the index and the policy as one
transaction. A run that replaces or moves a checkpoint keeps the original, and can be undone.
"""

import argparse
import glob
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from picklegate.commands.check import print_report
from picklegate.commands.editing import read_policy, taking_turns
from picklegate.commands.parser import Parser, access_from, progress, say
from picklegate.convert import naming
from picklegate.convert.inputs import Files
from picklegate.convert.offers import Adviser
from picklegate.core.errors import Refused, UserError
from picklegate.core.policy.model import Policies
from picklegate.gate import scope
from picklegate.gate.policies import settle
from picklegate.gate.project import Project
from picklegate.gate.run import check_by
from picklegate.gate.scope import Scope
from picklegate.policy_editing import edit
from picklegate.prose import counted, listed, shortened
from picklegate.report.text import COMPLETE
from picklegate.results import Report
from picklegate.shell import Shell
from picklegate.sources import disk
from picklegate.sources.git import SYMLINK
from picklegate.suggest.entries import Additions, additions
from picklegate.swap.drafts import draft_swaps
from picklegate.swap.index import ATTRIBUTES_FILE, Index
from picklegate.swap.originals import Originals
from picklegate.swap.plan import Plan, plan_swaps
from picklegate.swap.transaction import Transaction, transaction

_MOST_NAMED = 3
_MOST_REFUSED = 10


def fix(parser: Parser, arguments: list[str]) -> int:
    args = _parse(parser, arguments)
    with Project(args.policy, base_option=args.base_policy) as project, taking_turns(project):
        if project.repository is None:
            if args.convert or args.set_aside or args.undo is not None:
                raise UserError(
                    "that option of `fix` swaps files in git, and this is not a repository;"
                    " `picklegate convert FOLDER -o OUT` makes a converted copy"
                )
            return _Fixing(project, args).outside_git()

        with transaction(project.repository) as stopped:
            if args.dry_run and stopped.is_half_done:
                raise UserError("an earlier `fix` was stopped; finish it without --dry-run")
            if lines := stopped.finish_stopped_run():
                say(*lines, "")
        with transaction(project.repository) as pending:
            if args.undo is not None:
                return _undo(project, pending, args.undo, is_dry_run=args.dry_run)
            if args.set_aside:
                return _set_aside(project, pending, args.paths, is_dry_run=args.dry_run)
            fixing = _Fixing(project, args)
            fixing.in_git(pending)
        return fixing.conclude()


def _parse(parser: Parser, arguments: list[str]) -> argparse.Namespace:
    parser.add_argument(
        "paths", nargs="*", metavar="PATH", help="default: what is staged, or else --all"
    )
    parser.add_argument("--all", action="store_true", help="every tracked file")
    action = parser.add_mutually_exclusive_group()
    action.add_argument(
        "--convert", action="store_true", help="first replace the pickles that nothing needs"
    )
    action.add_argument(
        "--set-aside", action="store_true", help="only move these pickles into safe keeping"
    )
    action.add_argument("--undo", metavar="RUN", help="put back what one of those two changed")
    parser.add_argument("--dry-run", action="store_true", help="say what it would do")
    parser.add_shared("--policy", "--base-policy")
    parser.add_shared("--fetch", "--fetch-all", "--allow-missing", "--verbose")
    args = parser.parse(arguments)
    if args.paths and args.all:
        parser.error("paths cannot be combined with --all")
    if args.undo is not None and (args.paths or args.all):
        parser.error("--undo cannot be combined with paths or --all")
    if args.set_aside and not args.paths:
        parser.error("--set-aside needs the path of each pickle")
    return args


class _Fixing:
    """One run of `fix`, with or without `--convert`. The policy is edited in memory at first."""

    def __init__(self, project: Project, args: argparse.Namespace) -> None:
        self._project = project
        self._args = args
        self._shell = Shell(project)
        self._files = Files(project.repository, project.root)
        self._file = read_policy(project)
        self._access = access_from(args, allow_missing=args.allow_missing)
        self._named: set[str] = set()
        self._plan = Plan([], [], [])
        self._remarks: list[str] = []
        project.grant(self._access)
        project.refuse_unnamed_policy()
        self._scope = self._scope_asked_for()
        if project.repository:
            # A staged change to the policy can add tracked files to the scope.
            _, self._scope, _ = settle(project, self._scope, self._access)
        self._report = self._check(project, self._scope)

    def outside_git(self) -> int:
        added = self._add_to_policy()
        if self._file.changes and not self._args.dry_run:
            self._file.save()
        say(*self._summary(added, stages_policy=False))
        return self.conclude()

    def in_git(self, pending: Transaction) -> None:
        index = pending.index
        policy_path = self._project.path_of(self._file.location)
        pending.watch(policy_path)
        if self._args.convert:
            self._convert(pending, policy_path)
        added = self._add_to_policy()
        _refuse_unstaged_edits(index, self._shell, checkpoints=added.paths, settings=[policy_path])
        if self._file.policy.text is None or not disk.is_inside(policy_path):
            stages_policy = False
        elif policy_path in index.entries:
            stages_policy = bool(self._file.changes)
        else:  # An untracked policy is staged even if it has not changed, or it would not count.
            stages_policy = not index.ignored([policy_path])
        writes_policy = stages_policy or bool(self._file.changes)
        if writes_policy:
            _refuse_hidden_edits(index, self._shell, policy_path)

        lines = self._summary(added, stages_policy=stages_policy)
        lines += _warnings(self._plan, pending)
        if self._args.dry_run or not (writes_policy or self._plan.swaps):
            say(*lines)
            return
        if writes_policy:
            pending.write(policy_path, self._file.encoded())
        way_back = []
        if self._plan.swaps:
            way_back = _keep_originals(self._project, pending, policy_path)
        _apply(pending, lines, way_back, _left_to_do(self._plan))

    def conclude(self) -> int:
        """Print what `check` says now, and then what is left for the user to do."""
        say("")
        if self._args.dry_run and self._plan.swaps:
            say("Afterwards, the check would say of the other files:")
        elif self._args.dry_run:
            say("Afterwards, the check would say:")
        # A project remembers what git has told it, so the changed index needs a new one.
        with Project(self._args.policy, base_option=self._args.base_policy) as project:
            project.grant(self._access)
            files = self._scope_afterwards(project)
            report = self._report
            if self._file.changes or self._plan.swaps:
                report = self._check(project, files)
            if self._args.dry_run:
                swapped = {path for swap in self._plan.swaps for path in swap.paths}
                report = _without(report, swapped)
            exit_code = print_report(
                project, files, report, self._access, verbose=self._args.verbose
            )
        say(*_left_to_do(self._plan))
        return 1 if self._plan.obstacles else exit_code

    def _scope_asked_for(self) -> Scope:
        if self._args.paths:
            named = scope.named(self._project, self._args.paths)
            if not self._args.convert:
                return named
            self._named = set(_named_files(self._project, self._args.paths))
            # An index holds no pickle itself, and stands for its shards.
            for index in filter(naming.is_index, sorted(self._named)):
                self._named.update(filter(self._files.exists, _whole_model(index, self._files)))
            return named._replace(paths=sorted({*named.paths, *self._named}))
        if not self._args.all:
            staged = scope.staged(self._project)
            if staged.changed:
                return staged
        return scope.tracked(self._project)

    def _scope_afterwards(self, project: Project) -> Scope:
        """The same files, with the conversions in the place of their pickles."""
        if self._scope.view.is_recorded:
            files = self._scope._replace(view=project.git_view())
        else:
            files = self._scope._replace(view=project.disk_view(follow_links=self._scope.is_named))
        if not self._plan.swaps:
            return files
        if self._args.dry_run:
            return files._replace(arguments=None)
        outputs = {path for swap in self._plan.swaps for path in swap.offer.outputs}
        deleted = {path for swap in self._plan.swaps for path in swap.deleted}
        return files._replace(paths=sorted(outputs.union(files.paths) - deleted), arguments=None)

    def _check(self, project: Project, files: Scope) -> Report:
        return check_by(project, files, Policies(self._file.policy, project.base), self._access)

    def _convert(self, pending: Transaction, policy_path: str) -> None:
        """Plan the swaps for the files as they are on disk, and write their drafts."""
        report = self._report
        if self._scope.view.is_recorded:
            view = self._project.disk_view(follow_links=False)
            report = self._check(self._project, self._scope._replace(view=view))
        # The check also fails stale pickles that lie elsewhere, and nobody has chosen those.
        in_scope = set(self._scope.paths)
        verdicts = [verdict for verdict in report.files if verdict.path in in_scope]
        adviser = Adviser(self._files, is_thorough=True)
        self._plan = plan_swaps(self._project, verdicts, adviser, self._named)

        # Refuse now, and not after minutes of converting.
        settings = [policy_path]
        if any(swap.needs_lfs for swap in self._plan.swaps):
            _refuse_hidden_edits(pending.index, self._shell, ATTRIBUTES_FILE)
            settings.append(ATTRIBUTES_FILE)
        checkpoints = []
        for swap in self._plan.swaps:
            # As a way out of `stale-conversion` it must work as printed, so there it only warns.
            if not swap.outdated or self._named.isdisjoint(swap.offer.inputs):
                checkpoints += swap.paths
        _refuse_unstaged_edits(
            pending.index, self._shell, checkpoints=checkpoints, settings=settings
        )

        if self._plan.swaps and not self._args.dry_run:
            with progress("converting") as on_bytes:
                self._plan, self._remarks = draft_swaps(self._plan, self._files, pending, on_bytes)

    def _add_to_policy(self) -> Additions:
        """Add what the failing files need, unless they are converted or should have been."""
        plan = self._plan
        passed_over = {path for swap in plan.swaps if not swap.keeps_pickle for path in swap.paths}
        passed_over.update(path for obstacle in plan.obstacles for path in obstacle.inputs)
        passed_over.update(path for offer in plan.ignored for path in offer.inputs)
        added = additions(self._project, _without(self._report, passed_over))
        self._file.add_all("presets", added.presets)
        self._file.add_all("allow", added.entries)
        return added

    def _summary(self, added: Additions, *, stages_policy: bool) -> list[str]:
        is_dry_run = self._args.dry_run
        lines = []
        if self._plan.swaps:
            lines.append("Would convert and stage:" if is_dry_run else "Converted and staged:")
            kinds = Counter(swap.summary for swap in self._plan.swaps)
            lines += [f"    {kind} ({counted(count, 'file')})" for kind, count in kinds.items()]
            lines += _indented(dict.fromkeys(self._remarks))
        outdated = [path for swap in self._plan.swaps for path in swap.outdated]
        if outdated:
            lines.append(f"    in place of the earlier {listed(outdated, _MOST_NAMED)}")

        source = self._file.policy.source
        if self._file.changes:
            lines.append(f"Would add to {source}:" if is_dry_run else f"Added to {source}:")
            lines += _indented(edit.additions(added.presets, added.entries))
        if stages_policy:
            lines.append(f"Would stage {source}." if is_dry_run else f"Staged {source}.")

        if lines or self._plan.obstacles or self._plan.ignored:
            return lines
        lines.append("There was nothing for `fix` to change.")
        may_come_from_a_job = self._args.paths or self._args.all
        if may_come_from_a_job and not self._report.failed and self._project.base is None:
            lines += COMPLETE.prose(
                "These files pass here, where no base policy is in force. If a job refused them"
                " under one, give `--base-policy` the path of your copy."
            )
        return lines


def _without(report: Report, paths: set[str]) -> Report:
    return report._replace(files=tuple(each for each in report.files if each.path not in paths))


def _warnings(plan: Plan, pending: Transaction) -> Iterator[str]:
    if plan.ignored:
        paths = listed([offer.path for offer in plan.ignored], _MOST_NAMED)
        yield f"warning: not converted, being outside the repository or ignored by git: {paths}"
    for swap in plan.swaps:
        for path in filter(pending.index.has_two_versions, swap.offer.inputs):
            yield f"warning: the {path} on disk is converted, not the staged one; both are kept"

    deleted = [path for swap in plan.swaps for path in swap.deleted]
    by_target = {os.path.realpath(pending.location(path)): path for path in deleted}
    links = [path for path, entry in pending.index.entries.items() if entry.mode == SYMLINK]
    for link in links:
        target = by_target.get(os.path.realpath(pending.location(link)))
        if target:
            yield f"warning: the link {link} leads to {target}, which is replaced; update the link"


def _left_to_do(plan: Plan) -> list[str]:
    """What the user still has to do, which is printed last so that it is seen."""
    lines = [f"error: {each.path} was not converted: {each.cause}" for each in plan.obstacles]
    paths_by_changes: dict[tuple[str, ...], list[str]] = {}
    for swap in plan.swaps:
        if swap.offer.code_changes and not swap.keeps_pickle:
            paths_by_changes.setdefault(swap.offer.code_changes, []).append(swap.offer.path)
    if paths_by_changes:
        lines.append("Change the code that loads these files:")
    for changes, paths in paths_by_changes.items():
        lines += _indented([*paths, *_indented(changes)])
    return ["", *lines] if lines else []


# `--set-aside`


def _set_aside(
    project: Project, pending: Transaction, arguments: Sequence[str], *, is_dry_run: bool
) -> int:
    files = Files(project.repository, project.root)
    for argument in arguments:
        if os.path.isdir(disk.as_typed(argument)):
            raise UserError(f"{argument} is a folder; name each pickle itself")
    paths: dict[str, None] = {}
    for path in _named_files(project, arguments):
        if not pending.index.can_hold(path):
            raise UserError(f"{path} is not in this repository's work tree; move it by hand")
        if disk.is_link(project.location(path)):
            raise UserError(f"{path} is a link; move it by hand")
        if path not in paths:
            paths |= dict.fromkeys(_whole_model(path, files))

    moved = [path for path in paths if files.exists(path) or path in pending.index.entries]
    heading = "Would move into safe keeping:" if is_dry_run else "Moved into safe keeping:"
    lines = [heading, *_indented(moved)]
    if is_dry_run:
        say(*lines)
        return 0
    for path in moved:
        pending.delete(path)
    _apply(pending, lines, _keep_originals(project, pending, project.policy_names[0]))
    return 0


def _named_files(project: Project, arguments: Sequence[str]) -> Sequence[str]:
    """The files that are named one by one or by a pattern. Naming a folder chooses none."""
    locations = []
    for argument in map(disk.as_typed, arguments):
        matches = glob.glob(argument, recursive=True) if disk.is_absent(argument) else []
        locations += matches or [argument]
    return scope.named(project, [each for each in locations if not os.path.isdir(each)]).paths


def _whole_model(path: str, files: Files) -> list[str]:
    """A shard or an index stands for all of its set. Any other file stands for itself."""
    index = files.find_index(path)
    try:
        shards = files.read_index(index).shards if index else []
    except Refused:
        shards = []
    if index and (path == index or path in shards):
        return [*shards, index]
    return [path]


# `--undo`


def _undo(project: Project, pending: Transaction, run: str, *, is_dry_run: bool) -> int:
    originals = Originals(pending)
    files, edited_policy = originals.plan_undo(run)
    if not files and not edited_policy:
        say("Nothing had to change: the files are already as that run found them.")
        return 0
    # A file that is gone from the disk was moved out of the way, as a refusal may have asked.
    present = [each.path for each in files if os.path.lexists(project.location(each.path))]
    settings = [edited_policy.policy.source] if edited_policy else []
    _refuse_unstaged_edits(pending.index, Shell(project), checkpoints=present, settings=settings)

    lines = ["Would put back as they were:" if is_dry_run else "Put back as they were:"]
    for changed in sorted(files, key=lambda changed: changed.path):
        action = "deleted" if changed.sha256_before is None else "restored"
        lines.append(f"    {action:<9}{changed.path}")
    if edited_policy:
        lines.append(
            f"{edited_policy.policy.source} has been edited since, so only that run's patterns go."
        )
        lines += _indented(edited_policy.changes)
    if is_dry_run:
        say(*lines)
        return 0
    for changed in files:
        originals.restore(changed)
    if edited_policy:
        pending.write(edited_policy.policy.source, edited_policy.encoded())
    _apply(pending, lines)
    return 0


# What all three have in common


def _refuse_unstaged_edits(
    index: Index, shell: Shell, *, checkpoints: Iterable[str], settings: Iterable[str]
) -> None:
    """What is staged will be committed, but what is on disk would be changed and staged.

    `settings` are the policy and `.gitattributes`, where any unstaged edit would be staged unasked.
    A checkpoint is let through if it has no staged change to lose, as after a refused `commit -a`.
    """
    differing = [*filter(index.has_two_versions, checkpoints)]
    differing += filter(index.has_unstaged_changes, settings)
    if differing:
        causes = [f"{path}: its staged and working copies differ" for path in differing]
        command = shell.git("add", path=differing[0])
        raise Refused(
            *shortened(causes, _MOST_REFUSED),
            f"nothing was changed; undo the edits, or stage them: {command}",
        )


def _refuse_hidden_edits(index: Index, shell: Shell, path: str) -> None:
    """Git does not look at a file that is marked so, and any private edit would be staged.

    A file that a sparse checkout leaves out has the same mark, but can have no edits.
    """
    if index.hides_changes(path) and os.path.lexists(os.path.join(index.repository.root, path)):
        raise Refused(
            f"{path} is marked skip-worktree or assume-unchanged, so nothing was changed;"
            " clear both marks:",
            f"{shell.git('update-index', '--no-skip-worktree', path=path)}",
            f"{shell.git('update-index', '--no-assume-unchanged', path=path)}",
        )


def _keep_originals(project: Project, pending: Transaction, policy_path: str) -> list[str]:
    """Have the transaction keep what it replaces. Returns the lines that give the way back."""
    shell = Shell(project)
    originals = Originals(pending)
    run = originals.keep(policy_path)
    folder = shell.argument(project.path_of(originals.folder))
    kept = (
        f"The originals are kept in {folder}, which now holds {originals.size():,} bytes."
        " Delete that folder to free the space, once you no longer need them."
        " To put everything back as it was:"
    )
    return [*COMPLETE.prose(kept), f"    {shell.picklegate('fix', '--undo', run)}"]


def _apply(
    pending: Transaction,
    lines: Sequence[str],
    way_back: Sequence[str] = (),
    last_lines: Sequence[str] = (),
) -> None:
    """Make the changes, and say so. The caller prints `last_lines`, if it gets that far."""
    try:
        pending.apply([*lines, *way_back, *last_lines], way_back)
    except KeyboardInterrupt:
        if pending.is_applied:  # Ctrl-C had to wait, so the user must still hear what was done
            say(*lines, *way_back, *last_lines)
        raise
    say(*lines, *way_back)


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]
