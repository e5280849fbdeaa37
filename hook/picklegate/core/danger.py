# FORWARD
from picklegate.core.policy.danger import (
    is_imported_danger,
    is_library_class,
    is_library_method,
    is_plain_value,
    known_danger,
    suspected_danger,
)

__all__ = [
    "is_imported_danger",
    "is_library_class",
    "is_library_method",
    "is_plain_value",
    "known_danger",
    "suspected_danger",
]
