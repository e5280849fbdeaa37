# FORWARD
from picklegate.convert.strided import OnBytes as OnBytes
