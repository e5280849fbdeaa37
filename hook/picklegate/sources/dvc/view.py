# FORWARD
from picklegate.sources.dvc import DvcView as DvcView
