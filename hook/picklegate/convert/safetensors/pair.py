# FORWARD
from picklegate.convert.restore import HEADER_KEY as HEADER_KEY
from picklegate.convert.restore import SIGNATURE_KEY as SIGNATURE_KEY
from picklegate.convert.restore import signature as signature
