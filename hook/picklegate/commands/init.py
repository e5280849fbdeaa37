"""`picklegate init`"""

import sys
from datetime import date, timedelta

from picklegate import __version__
from picklegate.commands import Parser, check, say
from picklegate.core.errors import UserError
from picklegate.core.policy import catalog, load
from picklegate.core.policy.match import Policies
from picklegate.core.policy.model import Policy, Trust
from picklegate.editing import render
from picklegate.editing.file import PolicyFile
from picklegate.editing.patterns import literal_pattern
from picklegate.fixes import Examiner
from picklegate.fixes.fixer import Fixer
from picklegate.fixes.shell import Shell
from picklegate.gate import scope
from picklegate.gate.check import check_by
from picklegate.gate.project import Project
from picklegate.report import text
from picklegate.results import Options

_BASELINE_DAYS = 90
_SNIPPETS = f"""\
To check each commit, add this to .pre-commit-config.yaml and run `pre-commit install`:

repos:
  - repo: https://github.com/OWNER/picklegate  # where you got picklegate
    rev: v{__version__}
    hooks:
      - id: picklegate

To check each pull request, add this step after actions/checkout:

      - uses: OWNER/picklegate@v{__version__}
"""


def main(parser: Parser, arguments: list[str]) -> int:
    parser.add_argument(
        "--baseline",
        action="store_true",
        help=f"trust the dangerous and unreadable files as they are, for {_BASELINE_DAYS} days",
    )
    parser.add_policy_option()
    check.add_fetch_options(parser)
    args = parser.parse(arguments)
    with Project(args.policy) as project:
        if existing := project.policy_path(project.disk_view()):
            raise UserError(f"{existing} exists and was left alone; `picklegate allow` adds to it")
        path, files = project.policy_names[0], scope.working_files(project)
        policies, examiner = Policies(Policy(path)), Examiner()
        report = check_by(project, files, policies, check.access(args), examiner.on_read)
        fixer = Fixer(project, policies, files.view, examiner.evidence)
        failed = [fixer.fix(result) for result in report.failed]
        expires = date.today() + timedelta(_BASELINE_DAYS)
        trusts = [
            Trust(literal_pattern(name), evidence.sha256, "Baseline; not reviewed.", expires)
            for name, evidence in examiner.evidence.items()
            if args.baseline and evidence.sha256
        ]
        content = _first_policy(fixer, trusts)
        file = PolicyFile(project.location(path), path)
        file.policy = load.parse(content, path)
        file.save()
        say(f"Wrote {path}. Review it: each entry lets loading import that name.", "")
        say(*content.splitlines(), "")

        again = files._replace(paths=[result.path for result in failed])
        remaining = check.check_with_fixes(project, again, Options(access=check.access(args)))
        if remaining.failed:
            later = "" if args.baseline else " (`init --baseline` would accept them for now)"
            say(f"These still fail{later}:", "")
            sys.stdout.write(text.render(remaining._replace(notices=())) + "\n")
        if stage := Shell(project).git("add", path=path):
            say(f"Stage the policy, so that it counts in a commit: {stage}", "")
        say(*_SNIPPETS.splitlines())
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
