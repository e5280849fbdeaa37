"""How text is laid out for one reader."""

import re
from typing import NamedTuple

from picklegate.escape import printable

_CODES = {"error": "1;31", "warning": "1;33", "note": "1;36", "command": "1", "quiet": "2"}


class Style(NamedTuple):
    is_complete: bool = True  # otherwise it is cut to a screen
    width: int = 100
    has_colour: bool = False
    is_verbose: bool = False  # `--verbose` was given, which a CI log's completeness does not imply

    def paint(self, text: str, role: str = "") -> str:
        """Untrusted text, made safe. Every line of a report is made of such parts."""
        safe = printable(text)
        return f"\x1b[{_CODES[role]}m{safe}\x1b[0m" if role and self.has_colour else safe

    def prose(self, text: str, indent: int = 0, hang: int = 0, role: str = "") -> list[str]:
        """Wrapped between words, and never inside backquotes."""
        lines = [" " * indent]
        for word in re.findall(r"(?:`[^`]*`|\S)+", printable(text)):
            if not lines[-1].strip():
                lines[-1] += word
            elif len(lines[-1]) + len(word) < self.width:
                lines[-1] += " " + word
            else:
                lines.append(" " * (indent + hang) + word)
        return [self.paint(line, role) for line in lines]

    def labelled(self, level: str, kind: str, text: str) -> list[str]:
        label = f"{level}[{kind}]:"
        first, *rest = self.prose(f"{label} {text}", hang=4)
        return [self.paint(label, level) + first[len(label) :], *rest]


COMPLETE = Style()
