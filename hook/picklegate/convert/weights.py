# FORWARD
from picklegate.convert.walk import holds_weights as holds_weights
