# FORWARD
from picklegate.commands.upkeep import presets as main

__all__ = ["main"]
