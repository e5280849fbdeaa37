"""`picklegate init`: write a first policy from what the repository holds."""

from collections.abc import Sequence
from datetime import date, timedelta

from picklegate.commands import checking, editing, options
from picklegate.commands.installation import snippets
from picklegate.commands.parser import Parser, say
from picklegate.core.errors import UserError
from picklegate.core.exemption import Treatment
from picklegate.core.policy import catalog, load
from picklegate.core.policy.match import Policies
from picklegate.core.policy.model import Trust
from picklegate.core.records import Limits
from picklegate.core.weights_only import rule
from picklegate.core.weights_only.layout import is_torch_file
from picklegate.gate import base_policy, scope
from picklegate.gate.check import check_by
from picklegate.gate.project import Project
from picklegate.gate.runner import Opened
from picklegate.policy_editing import render
from picklegate.policy_editing.patterns import literal_pattern
from picklegate.report.style import COMPLETE
from picklegate.results import Options, Report
from picklegate.shell import Shell
from picklegate.suggest.examiner import Examiner
from picklegate.suggest.fixer import Fixer

_BASELINE_DAYS = 90
_WEIGHTS_ONLY_OFFER = (
    "# Every torch file here loads with `torch.load(weights_only=True)`.",
    "# To keep it so, uncomment the next line.",
    '# weights-only: ["**"]',
)


def main(parser: Parser, arguments: list[str]) -> int:
    parser.add_argument(
        "--baseline",
        action="store_true",
        help=f"trust the dangerous and unreadable files as they are, for {_BASELINE_DAYS} days",
    )
    parser.add_policy_option()
    options.add_base_policy(parser)
    options.add_fetch(parser)
    args = parser.parse(arguments)
    access = options.access(args)
    with Project(args.policy) as project, editing.open_policy(project) as file:
        path = file.policy.source
        if file.policy.text is not None:
            raise UserError(f"{path} exists and was left alone; `picklegate fix` adds to it")
        base = base_policy.find(project, args.base_policy)
        files = scope.working_files(project)
        policies = Policies(file.policy, base)
        survey = _Survey(Examiner(project, files.view), policies.limits)
        report = check_by(project, files, policies, access, survey.on_read)

        fixer = survey.examiner.fixer(report)
        trusts = _baseline(survey.examiner) if args.baseline else []
        lines = _first_policy(fixer, trusts)
        if survey.all_meet_weights_only(report):
            lines += ["", *_WEIGHTS_ONLY_OFFER]
        file.policy = load.parse("\n".join(lines) + "\n", path)
        file.save()
        say(f"Wrote {path}. Review it before you commit it:", "", *lines, "")
        for caution in fixer.cautions:
            say(*COMPLETE.prose(caution), "")

        operands = checking.fix_operands(files, paths=["."], base_policy=args.base_policy)
        gate_options = Options(base=base, access=access)
        remaining = checking.check_with_fixes(project, files, gate_options, operands)
        if remaining.failed:
            checking.print_report(remaining._replace(notices=()))
            say("")
        staging = Shell(project).git("add", path=path)
        if staging:
            say(f"Stage the policy, so that it counts in a commit: {staging}", "")
        say(*snippets().splitlines())
    return 0


class _Survey:
    """Looks at each file while it is open: what would fix it, and whether torch would load it."""

    def __init__(self, examiner: Examiner, limits: Limits) -> None:
        self.examiner = examiner
        self._limits = limits
        self._has_torch_file = False
        self._has_objection = False

    def on_read(self, opened: Opened) -> None:
        self.examiner.on_read(opened)
        self._has_torch_file |= is_torch_file(opened.contents)
        if not self._has_objection:
            under_the_key = Treatment("nothing", "weights-only")
            findings = rule.findings(
                opened.blob, opened.contents, opened.result.path, under_the_key, self._limits
            )
            self._has_objection |= bool(findings)

    def all_meet_weights_only(self, report: Report) -> bool:
        """A file that could not be read may be a torch file that does not."""
        has_unread = bool(editing.unread_files(report))
        return self._has_torch_file and not self._has_objection and not has_unread


def _baseline(examiner: Examiner) -> list[Trust]:
    """A `trust` entry for each file that nothing else can admit. Only those have been hashed."""
    expires = date.today() + timedelta(days=_BASELINE_DAYS)
    return [
        Trust(literal_pattern(path), evidence.sha256, "Baseline; not reviewed.", expires)
        for path, evidence in examiner.evidence.items()
        if evidence.sha256
    ]


def _first_policy(fixer: Fixer, trusts: list[Trust]) -> list[str]:
    return [
        "# Which names the pickles in this repository may import when they are loaded.",
        f"# The presets {', '.join(catalog.DEFAULTS)} are on by default; all else is denied.",
        "version: 1",
        *_section(
            "presets", sorted(fixer.presets), "`picklegate presets NAME` lists what each allows."
        ),
        *_section("allow", fixer.entries, "Names that no preset has, and where they may occur."),
        *_section(
            "trust", trusts, "Accepted as they were, unreviewed. Fix them before they expire."
        ),
    ]


def _section(key: str, items: Sequence[render.Item], comment: str) -> list[str]:
    if not items:
        return []
    return ["", f"# {comment}", f"{key}:", *render.block(items)]
