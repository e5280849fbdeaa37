# FORWARD
from picklegate.convert.walk import mask as mask
