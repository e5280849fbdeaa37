# FORWARD
from picklegate.report.fixes import Failure, Fix, Fixes

NO_FIXES = Fixes()
__all__ = ["NO_FIXES", "Failure", "Fix", "Fixes"]
