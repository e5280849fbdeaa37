# FORWARD
from picklegate.convert.inputs import Files as Files
