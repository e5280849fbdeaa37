"""FORWARD"""

from picklegate.commands.parser import progress

__all__ = ["progress"]
