"""`picklegate init`: write a first policy from what the repository holds."""

import json
import re
from datetime import date, timedelta
from importlib.metadata import PackageNotFoundError, distribution

from picklegate.commands import editing
from picklegate.commands.check import print_report
from picklegate.commands.parser import Parser, access_from, say
from picklegate.core.errors import UserError
from picklegate.core.policy import catalog, load
from picklegate.core.policy.model import Policies, Trust
from picklegate.escape import shell_line
from picklegate.gate import scope
from picklegate.gate.project import Project
from picklegate.gate.run import check_by
from picklegate.policy_editing import edit
from picklegate.policy_editing.patterns import literal_pattern
from picklegate.results import Report
from picklegate.shell import Shell
from picklegate.suggest import entries

_BASELINE_DAYS = 90
_WEIGHTS_ONLY_OFFER = (
    "# Every torch file here loads with `torch.load(weights_only=True)`.",
    "# To keep it so, uncomment the next line.",
    '# weights-only: ["**"]',
)
_SNIPPETS = """\
To check each commit, add this to .pre-commit-config.yaml and run {setup}:

repos:
  - repo: {url}
    rev: {rev}
    hooks:
      - id: picklegate

To check each pull request, add this step after actions/checkout:

      - uses: {action}@{rev}
"""
_PLACEHOLDER = "OWNER/picklegate"
_ABOUT_PLACEHOLDER = "\nFor OWNER, write whoever hosts your copy of picklegate on GitHub.\n"
_GITHUB_URL = r"\w+://(?:git@)?github\.com/([\w.-]+/[\w.-]+?)(?:\.git)?/?"


def init(parser: Parser, arguments: list[str]) -> int:
    parser.add_argument(
        "--baseline",
        action="store_true",
        help=f"trust the dangerous and unreadable files as they are, for {_BASELINE_DAYS} days",
    )
    parser.add_shared("--policy", "--base-policy", "--fetch", "--fetch-all")
    args = parser.parse(arguments)
    access = access_from(args)
    with (
        Project(args.policy, base_option=args.base_policy) as project,
        editing.open_policy(project) as file,
    ):
        path = file.policy.source
        if file.policy.text is not None:
            raise UserError(f"{path} exists and was left alone; `picklegate fix` adds to it")
        files = scope.working_files(project)
        report = check_by(project, files, Policies(file.policy, project.base), access)

        lines = _first_policy(project, report, with_baseline=args.baseline)
        # A file that could not be read may be a torch file that does not load that way.
        has_torch_file = any(each.contents.has_torch_file for each in report.files)
        if has_torch_file and not editing.unread_files(report):
            trial = Policies(file.policy._replace(weights_only=("**",)))
            refused = check_by(project, files, trial, access).failed
            rules = {finding.rule for each in refused for finding in each.findings}
            if "weights-only" not in rules:
                lines += ["", *_WEIGHTS_ONLY_OFFER]
        file.policy = load.parse("\n".join(lines) + "\n", path)
        file.save()
        say(f"Wrote {path}. Review it before you commit it:", "", *lines, "")

        remaining = check_by(project, files, Policies(file.policy, project.base), access)
        if remaining.failed:
            print_report(project, files, remaining._replace(notices=()), access)
            say("")
        shell = Shell(project)
        if staging := shell.git("add", path=path):
            say(f"Stage the policy, so that it counts in a commit: {staging}", "")
        elif project.repository is None:
            option = shell_line(["--policy", shell.argument(path)])
            say(f"Outside a git repository, name it in each command: {option}", "")
        say(*snippets().splitlines())
    return 0


def _first_policy(project: Project, report: Report, *, with_baseline: bool) -> list[str]:
    additions = entries.additions(project, report)
    trusts = []
    if with_baseline:
        expires = (date.today() + timedelta(days=_BASELINE_DAYS)).isoformat()
        for file in report.failed:
            if sha256 := entries.hash_to_trust(file):
                pattern = literal_pattern(file.path)
                trusts.append(Trust(pattern, sha256, "Baseline; not reviewed.", expires))
    lines = [
        "# Which names the pickles in this repository may import when they are loaded.",
        f"# The presets {', '.join(catalog.DEFAULTS)} are on by default; all else is denied.",
        "version: 1",
    ]
    for key, items, comment in (
        ("presets", additions.presets, "`picklegate presets NAME` lists what each allows."),
        ("allow", additions.entries, "Names that no preset has, and where they may occur."),
        ("trust", trusts, "Accepted as they were, unreviewed. Fix them before they expire."),
    ):
        if items:
            lines += ["", f"# {comment}", f"{key}:", *edit.block(items)]
    return lines


def snippets() -> str:
    """How to set up the hook and the Action, from the place that this copy was installed from."""
    setup = "`pre-commit install`"
    origin = _installed_from()
    if origin is None:
        origin = (f"https://github.com/{_PLACEHOLDER}", "main")
        # pre-commit wants a rev that stays put, and `autoupdate` turns a branch into one.
        setup = f"`pre-commit autoupdate`,\nthen {setup}"
    url, rev = origin
    on_github = re.fullmatch(_GITHUB_URL, url)
    action = on_github[1] if on_github else _PLACEHOLDER
    text = _SNIPPETS.format(setup=setup, url=url, rev=rev, action=action)
    if action == _PLACEHOLDER:
        text += _ABOUT_PLACEHOLDER
    return text


def _installed_from() -> tuple[str, str] | None:
    """The URL and commit that pip records for an install from git."""
    try:
        record = json.loads(distribution("picklegate").read_text("direct_url.json") or "")
        return _without_credentials(record["url"]), record["vcs_info"]["commit_id"]
    except (PackageNotFoundError, ValueError, LookupError):
        return None


def _without_credentials(url: str) -> str:
    """Over SSH the user's name is part of the address. Over HTTP it may be a token."""
    if url.startswith("ssh://"):
        url = re.sub(r"^(ssh://[^/:@]*):[^/]*@", r"\1@", url)
    else:
        url = re.sub(r"(?<=://)[^/]*@", "", url)
    return re.sub(r"[?#].*", "", url)
