# FORWARD
from picklegate.policy_editing.edit import Item, additions, as_data, block, flow

__all__ = ["Item", "additions", "as_data", "block", "flow"]
