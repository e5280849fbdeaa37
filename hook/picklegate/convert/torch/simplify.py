# FORWARD
from picklegate.convert.to_torch import Change as Change
