"""`picklegate presets`"""

from picklegate.commands import Parser, checked, say
from picklegate.core.policy import catalog
from picklegate.core.policy.load import parse_preset


def main(parser: Parser, arguments: list[str]) -> int:
    parser.add_argument("name", nargs="?", metavar="NAME", type=checked(parse_preset))
    args = parser.parse(arguments)
    if args.name:
        preset = catalog.presets()[args.name]
        say(
            *(
                name + " (state only)" * (name in preset.state_only)
                for name in sorted(preset.globals)
            )
        )
        return 0
    for name, preset in catalog.presets().items():
        default = "on by default" if name in catalog.DEFAULTS else ""
        say(f"{name:14} {len(preset.globals):4} names  {default:13}  {preset.description}")
    return 0
