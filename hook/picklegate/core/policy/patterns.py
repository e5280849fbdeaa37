# FORWARD
from picklegate.core.policy.paths import _fault as fault
from picklegate.core.policy.paths import as_text as composed
from picklegate.core.policy.paths import leads_through
from picklegate.core.policy.paths import permits as matches

__all__ = ["composed", "fault", "leads_through", "matches"]
