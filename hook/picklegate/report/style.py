# FORWARD
from picklegate.report.text import COMPLETE as COMPLETE
from picklegate.report.text import Style as Style
