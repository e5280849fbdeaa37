# FORWARD
from picklegate.convert.restore import load_pair as load_pair
