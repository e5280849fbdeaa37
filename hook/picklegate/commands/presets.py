"""`picklegate presets`"""

from picklegate.commands.parser import Parser, checked, say
from picklegate.core.policy import catalog
from picklegate.core.policy.load import parse_preset


def main(parser: Parser, arguments: list[str]) -> int:
    parser.add_argument("name", nargs="?", metavar="NAME", type=checked(parse_preset))
    args = parser.parse(arguments)
    if args.name:
        rows = sorted(catalog.preset(args.name).globals.items())
        say(*(name + _explain(marks) for name, marks in rows))
        return 0
    for name in catalog.names():
        preset = catalog.preset(name)
        default = "on by default" if name in catalog.DEFAULTS else ""
        say(f"{name:21} {len(preset.globals):4} names  {default:13}  {preset.description}")
    return 0


def _explain(marks: str) -> str:
    words = ["state only" if word == "effects" else word for word in marks.split()]
    return f" ({', '.join(words)})" if words else ""
