from picklegate.core.records import Sighting as Sighting  # FORWARD
from picklegate.core.records import Use as Use  # FORWARD
