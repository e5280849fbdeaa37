# FORWARD
from picklegate.commands.upkeep import prune as main

__all__ = ["main"]
