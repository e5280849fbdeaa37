# FORWARD
from picklegate.core.policy.judge import denying_names, wildcard_allows
from picklegate.core.policy.model import Entries, Policies, applies, wildcards_over

__all__ = ["Entries", "Policies", "applies", "denying_names", "wildcard_allows", "wildcards_over"]
