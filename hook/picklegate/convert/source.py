# FORWARD
from picklegate.convert.inputs import Source as Source
from picklegate.convert.inputs import TooLong as TooLong
