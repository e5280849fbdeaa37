"""How text is laid out for one reader: how much of it, how wide, and whether in colour."""

import re
from typing import NamedTuple

from picklegate.escape import printable

# The terminal's escape codes, by the role that a piece of text plays.
_COLOURS = {"error": "1;31", "warning": "1;33", "note": "1;36", "command": "1", "quiet": "2"}
# Spaces between backquotes do not end a word, so that code is never split over two lines.
_WORD = r"(?:`[^`]*`|\S)+"


class Style(NamedTuple):
    is_complete: bool = True  # every finding is shown, as in CI; otherwise it is cut to a screen
    width: int = 100
    has_colour: bool = False
    is_verbose: bool = False  # byte offsets and skipped files are shown too

    def paint(self, text: str, role: str | None = None) -> str:
        """Make untrusted text safe to print, and colour it. All of a report comes by here."""
        safe = printable(text)
        if role and self.has_colour:
            return f"\x1b[{_COLOURS[role]}m{safe}\x1b[0m"
        return safe

    def prose(
        self, text: str, *, indent: int = 0, hang: int = 0, role: str | None = None
    ) -> list[str]:
        """Wrap a paragraph. Its lines after the first are indented by `hang` more."""
        words = re.findall(_WORD, printable(text))
        if not words:
            return []
        lines = [" " * indent + words[0]]
        for word in words[1:]:
            if len(lines[-1]) + len(word) < self.width:
                lines[-1] += " " + word
            else:
                lines.append(" " * (indent + hang) + word)
        return [self.paint(line, role) for line in lines]

    def labelled(self, level: str, kind: str, text: str) -> list[str]:
        """A paragraph that opens with a coloured label, such as `warning[expiring]:`."""
        label = f"{level}[{kind}]:"
        first, *rest = self.prose(f"{label} {text}", hang=4)
        return [self.paint(label, level) + first.removeprefix(label), *rest]


COMPLETE = Style()
