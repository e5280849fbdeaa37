# FORWARD
from picklegate.suggest.local_fixes import suggest

__all__ = ["suggest"]
