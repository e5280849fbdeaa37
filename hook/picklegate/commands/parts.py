# FORWARD
from picklegate.commands.check import Part, check_parts, joined_fixes, joined_report

__all__ = ["Part", "check_parts", "joined_fixes", "joined_report"]
