# FORWARD
from typing import NamedTuple

from picklegate.core.policy.model import Entry


class Fixer(NamedTuple):
    presets: list[str]
    entries: list[Entry]
    admitted: list[str]
    cautions: tuple[str, ...] = ()
