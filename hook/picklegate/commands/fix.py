"""`picklegate fix`: convert what can be converted, and add what the rest need to the policy."""

import argparse

from picklegate.commands import checking, editing, fix_undo, options
from picklegate.commands.parser import Parser, say
from picklegate.commands.progress import progress
from picklegate.convert.read.files import Files
from picklegate.core.errors import UserError
from picklegate.core.policy.match import Policies
from picklegate.gate import base_policy, policy_choice, scope
from picklegate.gate.check import check_by
from picklegate.gate.project import Project
from picklegate.gate.scope import Scope
from picklegate.policy_editing import render
from picklegate.report.style import COMPLETE
from picklegate.results import Options, Report
from picklegate.shell import Shell
from picklegate.sources.disk import is_inside
from picklegate.sources.git.repository import Repository
from picklegate.suggest.examiner import Examiner
from picklegate.suggest.fixer import Fixer
from picklegate.swap import attributes, recording, summary, swap, unstaged
from picklegate.swap.index import Index
from picklegate.swap.originals import Originals
from picklegate.swap.plan import Plan, Planner
from picklegate.swap.transaction import Transaction, transaction


def main(parser: Parser, arguments: list[str]) -> int:
    args = _parse(parser, arguments)
    with Project(args.policy) as project, editing.taking_turns(project):
        repository = project.repository
        if repository is None:
            if args.convert or args.undo is not None:
                raise UserError(
                    "`fix --convert` swaps files in git, and this is not a repository;"
                    " `picklegate convert FOLDER -o OUT` makes a converted copy"
                )
            return _Fixing(project, args).outside_git()
        _finish_stopped_run(repository, is_dry_run=args.dry_run)
        if args.undo is not None:
            return fix_undo.run(project, repository, args.undo, is_dry_run=args.dry_run)
        return _Fixing(project, args).in_git(repository)


def _parse(parser: Parser, arguments: list[str]) -> argparse.Namespace:
    parser.add_argument(
        "paths", nargs="*", metavar="PATH", help="default: what is staged, or else --all"
    )
    parser.add_argument("--all", action="store_true", help="every tracked file")
    parser.add_argument(
        "--convert", action="store_true", help="first replace the pickles that nothing needs"
    )
    parser.add_argument("--undo", metavar="RUN", help="put back what one `fix --convert` changed")
    parser.add_argument("--dry-run", action="store_true", help="say what it would do")
    parser.add_policy_option()
    options.add_base_policy(parser)
    options.add_fetch(parser)
    options.add_allow_missing(parser)
    options.add_verbose(parser)
    args = parser.parse(arguments)
    if args.paths and args.all:
        parser.error("paths cannot be combined with --all")
    if args.undo is not None and (args.paths or args.all or args.convert):
        parser.error("--undo cannot be combined with paths, --all or --convert")
    return args


def _finish_stopped_run(repository: Repository, *, is_dry_run: bool) -> None:
    with transaction(Index(repository)) as stopped:
        if is_dry_run and stopped.is_half_done:
            raise UserError("an earlier `fix` was stopped; run this without --dry-run to finish it")
        lines = stopped.finish_stopped_run()
    if lines:
        say(*lines, "")


class _Fixing:
    """One run of `fix`. The policy is edited in memory, and written with everything else."""

    def __init__(self, project: Project, args: argparse.Namespace) -> None:
        self._project = project
        self._args = args
        self._shell = Shell(project)
        self._file = editing.read_policy(project)
        self._base = base_policy.find(project, args.base_policy)
        self._access = options.access(args, allow_missing=args.allow_missing)
        project.grant(self._access)
        # A staged change to the policy can widen the scope to every tracked file.
        gate_options = Options(base=self._base, access=self._access)
        _, self._scope, _ = policy_choice.settle(project, self._scope_asked_for(), gate_options)
        self._plan = Plan()
        self._remarks: list[str] = []
        self._patterns: dict[str, list[str]] = {}
        self._examiner = Examiner(project, self._scope.view)

    def outside_git(self) -> int:
        report = self._check(self._scope)
        fixer = self._admit(report)
        if self._file.changes and not self._args.dry_run:
            self._file.save()
        say(*self._summary(fixer, stages_policy=False))
        return self._conclude(report)

    def in_git(self, repository: Repository) -> int:
        """Convert, admit what is left, and apply both as one transaction."""
        index = Index(repository)
        policy_path = self._project.path_of(self._file.location)
        with transaction(index) as pending:
            pending.watch(policy_path)
            if self._args.convert:
                self._convert(pending, policy_path)
            report = self._check(self._scope._replace(paths=self._paths_not_swapped()))
            if self._args.convert:
                self._note_missed_conversions()
            fixer = self._admit(report)
            unstaged.refuse_unstaged_edits(
                index, self._shell, checkpoints=fixer.admitted, settings=[policy_path]
            )
            stages_policy = self._stages_policy(index, policy_path)
            writes_policy = stages_policy or bool(self._file.changes)
            if writes_policy:
                unstaged.refuse_hidden_edits(index, self._shell, [policy_path])

            lines = self._summary(fixer, stages_policy=stages_policy)
            lines += summary.warnings(self._plan, swap.dangling_links(self._plan, pending))
            if self._args.dry_run or not (writes_policy or self._plan.swaps):
                say(*lines)
            else:
                if writes_policy:
                    pending.write(policy_path, self._file.encoded())
                if self._plan.swaps:
                    lines += self._keep_originals(pending, policy_path)
                editing.apply_and_say(pending, lines, self._last_lines())
        return self._conclude(report)

    @property
    def _policies(self) -> Policies:
        return Policies(self._file.policy, self._base)

    def _scope_asked_for(self) -> Scope:
        if self._args.paths:
            return scope.named(self._project, self._args.paths)
        if not self._args.all:
            staged = scope.staged(self._project)
            if staged.changed:
                return staged
        return scope.tracked(self._project)

    def _convert(self, pending: Transaction, policy_path: str) -> None:
        """Plan the swaps, write their drafts, and record them in the policy."""
        index = pending.index
        files = Files(index.repository, self._project.root)
        planner = Planner(self._project, index, files, self._policies)
        self._plan = planner.plan(self._scope.paths, with_earlier=not self._args.paths)

        # Refuse now, and not after minutes of converting.
        changes_attributes = any(each.needs_lfs for each in self._plan.swaps)
        attributes_files = [attributes.FILE_NAME] if changes_attributes else []
        unstaged.refuse_hidden_edits(index, self._shell, attributes_files)
        unstaged.refuse_unstaged_edits(
            index,
            self._shell,
            checkpoints=self._plan.paths(),
            settings=[policy_path, *attributes_files],
        )
        if self._plan.swaps and not self._args.dry_run:
            with progress("converting") as on_bytes:
                self._remarks = swap.draft_swaps(self._plan, files, pending, on_bytes)
        self._patterns = recording.patterns_to_add(self._project, self._file.policy, self._plan)
        for key, patterns in self._patterns.items():
            self._file.add_all(key, patterns)

    def _note_missed_conversions(self) -> None:
        """The plan reads only the disk, but the check also reads git and, if asked, the server."""
        left_alone = self._plan.left_alone()
        for path, evidence in self._examiner.evidence.items():
            offer = evidence.advice.offer
            if offer and offer.is_automatic and path not in left_alone:
                self._plan.fail(
                    offer, "this version of it is not on disk; check it out or fetch it"
                )
                left_alone.update(offer.inputs)

    def _paths_not_swapped(self) -> list[str]:
        return sorted(set(self._scope.paths).difference(self._plan.paths()))

    def _check(self, files: Scope) -> Report:
        return check_by(self._project, files, self._policies, self._access, self._examiner.on_read)

    def _admit(self, report: Report) -> Fixer:
        """Add the presets and entries that the failing files need."""
        left_alone = self._plan.left_alone()
        files = tuple(file for file in report.files if file.path not in left_alone)
        fixer = self._examiner.fixer(report._replace(files=files))
        self._file.add_all("presets", fixer.presets)
        self._file.add_all("allow", fixer.entries)
        return fixer

    def _stages_policy(self, index: Index, path: str) -> bool:
        """An untracked policy is staged even if it has not changed, or it would not count."""
        if self._file.policy.text is None or not is_inside(path):
            return False
        if path in index.entries:
            return bool(self._file.changes)
        return not index.ignored([path])

    def _keep_originals(self, pending: Transaction, policy_path: str) -> list[str]:
        """Have the transaction keep what it replaces. Returns the lines that give the way back."""
        originals = Originals(pending.index.repository)
        run_name = originals.keep(pending, policy_path, self._patterns)
        folder = self._shell.argument(self._project.path_of(originals.folder))
        command = self._shell.picklegate("fix", "--undo", run_name)
        return summary.way_back(folder, originals.size(), command)

    def _summary(self, fixer: Fixer, *, stages_policy: bool) -> list[str]:
        is_dry_run = self._args.dry_run
        added = []
        for key, patterns in self._patterns.items():
            added += [f"{key}:", *render.block(patterns)]
        added += render.additions(fixer.presets, fixer.entries)
        lines = [
            *summary.conversions(self._plan, self._remarks, is_dry_run=is_dry_run),
            *summary.policy_additions(
                self._file.policy.source, added, is_staged=stages_policy, is_dry_run=is_dry_run
            ),
            *summary.about_retraining(self._plan, self._patterns),
        ]
        for caution in fixer.cautions:
            lines += COMPLETE.prose(caution)
        if not lines and not self._plan.left_alone():
            return ["There was nothing for `fix` to change."]
        return lines

    def _conclude(self, report: Report) -> int:
        """Print what `check` says now, and then what is left for the user to do."""
        say("")
        if self._args.dry_run and self._plan.swaps:
            say("Afterwards, the check would say of the other files:")
        elif self._args.dry_run:
            say("Afterwards, the check would say:")
        if self._file.changes or self._plan.swaps:
            files = self._scope_afterwards()
            self._examiner = Examiner(self._project, files.view)
            report = self._check(files)
        operands = checking.fix_operands(
            self._scope, paths=self._args.paths, base_policy=self._args.base_policy
        )
        report = self._examiner.with_fixes(report, operands)
        exit_code = checking.print_report(report, verbose=self._args.verbose)
        say(*self._last_lines())
        return 1 if self._plan.failures else exit_code

    def _scope_afterwards(self) -> Scope:
        """The same files, with the conversions in the place of their pickles."""
        paths = self._paths_not_swapped()
        if self._args.dry_run or not self._plan.swaps:
            return self._scope._replace(paths=paths)
        # A view remembers what git has told it, so the changed index needs a new one.
        view = self._scope.view
        if self._args.paths:
            view = self._project.disk_view()
        elif view.is_recorded:
            view = self._project.git_view()
        else:
            view = scope.tracked(self._project).view
        view.tracked()  # a view opens only the paths that it has listed
        outputs = [path for each in self._plan.swaps for path in each.offer.outputs]
        return self._scope._replace(view=view, paths=[*paths, *outputs])

    def _last_lines(self) -> list[str]:
        """What the user still has to do, which goes last so that it is seen."""
        lines = [*summary.failures(self._plan), *summary.code_changes(self._plan)]
        return ["", *lines] if lines else []
