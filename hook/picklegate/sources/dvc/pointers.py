# FORWARD
from picklegate.sources.dvc import Unresolved as Unresolved
from picklegate.sources.dvc import pipeline_of as pipeline_of
from picklegate.sources.dvc import pointer_of as pointer_of
