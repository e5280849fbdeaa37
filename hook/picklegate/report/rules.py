# FORWARD
from picklegate.report.wording import RULES

WORDING = RULES
