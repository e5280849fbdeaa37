"""`picklegate presets`: list the presets, or the names in one."""

import textwrap

from picklegate.commands.parser import Parser, checked, say
from picklegate.core.policy import catalog
from picklegate.core.policy.load import parse_preset
from picklegate.report.wording import ABOUT_PRESETS


def main(parser: Parser, arguments: list[str]) -> int:
    parser.add_argument("name", nargs="?", metavar="NAME", type=checked(parse_preset))
    args = parser.parse(arguments)
    if args.name:
        _list_names(args.name)
    else:
        _list_presets()
    return 0


def _list_presets() -> None:
    for name in catalog.names():
        preset = catalog.preset(name)
        default = "on by default" if name in catalog.DEFAULTS else ""
        say(f"{name:21} {len(preset.globals):4} names  {default:13}  {preset.description}")
    say("", *textwrap.wrap(ABOUT_PRESETS, width=96))


def _list_names(preset: str) -> None:
    for name, marks in sorted(catalog.preset(preset).globals.items()):
        if marks == "effects":
            say(f"{name} (state only)")
        elif marks:
            say(f"{name} ({', '.join(marks.split())})")
        else:
            say(name)
