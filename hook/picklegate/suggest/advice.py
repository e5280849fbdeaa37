# FORWARD
from picklegate.suggest.sentences import about_overridden_trust as about_overridden_trust
