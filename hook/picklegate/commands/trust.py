# FORWARD
from picklegate.commands.allow import trust as main

__all__ = ["main"]
