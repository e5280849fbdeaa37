# FORWARD
from picklegate.core.policy.danger import danger_of, depends_on_use

__all__ = ["danger_of", "depends_on_use"]
