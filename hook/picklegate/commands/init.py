"""`picklegate init`"""

from datetime import date, timedelta

from picklegate.commands import check, editing
from picklegate.commands.installation import snippets
from picklegate.commands.parser import Parser, say
from picklegate.core.errors import UserError
from picklegate.core.policy import catalog, load
from picklegate.core.policy.match import Policies
from picklegate.core.policy.model import Trust
from picklegate.fixes.shell import Shell
from picklegate.fixes.suggest.examiner import Examiner
from picklegate.fixes.suggest.fixer import Fixer
from picklegate.gate import scope
from picklegate.gate.check import check_by
from picklegate.gate.project import Project
from picklegate.policy_editing import render
from picklegate.policy_editing.patterns import literal_pattern
from picklegate.results import Options

_BASELINE_DAYS = 90


def main(parser: Parser, arguments: list[str]) -> int:
    parser.add_argument(
        "--baseline",
        action="store_true",
        help=f"trust the dangerous and unreadable files as they are, for {_BASELINE_DAYS} days",
    )
    parser.add_policy_option()
    check.add_fetch_options(parser)
    args = parser.parse(arguments)
    with Project(args.policy) as project, editing.open_policy(project) as file:
        path, files = file.policy.source, scope.working_files(project)
        if file.policy.text is not None:
            raise UserError(f"{path} exists and was left alone; `picklegate fix` adds to it")
        examiner = Examiner(project, files.view)
        report = check_by(
            project, files, Policies(file.policy), check.access(args), examiner.on_read
        )
        expires = date.today() + timedelta(_BASELINE_DAYS)
        trusts = [
            Trust(literal_pattern(name), evidence.sha256, "Baseline; not reviewed.", expires)
            for name, evidence in examiner.evidence.items()
            if args.baseline and evidence.sha256
        ]
        content = _first_policy(examiner.fixer(report), trusts)
        file.policy = load.parse(content, path)
        file.save()
        say(f"Wrote {path}. Review it: each entry lets loading import that name.", "")
        say(*content.splitlines(), "")

        remaining = check.check_with_fixes(
            project, files, Options(access=check.access(args)), ["."]
        )
        if remaining.failed:
            check.show(remaining._replace(notices=()), args)
            say("")
        if stage := Shell(project).git("add", path=path):
            say(f"Stage the policy, so that it counts in a commit: {stage}", "")
        say(*snippets().splitlines())
    return 0


def _first_policy(fixer: Fixer, trusts: list[Trust]) -> str:
    lines = [
        "# Which names the pickles in this repository may import when they are loaded.",
        f"# The presets {', '.join(catalog.DEFAULTS)} are on by default; all else is denied.",
        "version: 1",
    ]
    sections = {
        "presets": ("`picklegate presets NAME` lists what each allows.", sorted(fixer.presets)),
        "allow": ("Names that no preset has, each only where it was found.", fixer.entries),
        "trust": ("Accepted as they were, unreviewed. Fix them before these expire.", trusts),
    }
    for key, (comment, items) in sections.items():
        if items:
            lines += ["", f"# {comment}", f"{key}:", *render.block(items)]  # type: ignore[arg-type]
    return "\n".join(lines) + "\n"
